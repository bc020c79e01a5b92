"""COCO's files: ground truth and results."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec

from pyops._collector import collector_paused
from pyops.io import checks, rle
from pyops.io.classes import Category, ClassTable, Id, by_id, clean_name, with_aliases
from pyops.io.dataset import Annotation, Dataset, Field, Image
from pyops.io.images import size_from
from pyops.io.keypoints import with_keypoint_counts
from pyops.io.text import read_json, validated

#: The field that each of COCO's kinds of score compares.
_FIELDS: dict[str, Field] = {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints"}


def field_of(iou_type: str) -> Field:
    if iou_type not in _FIELDS:
        raise ValueError(f"iou_type must be 'bbox', 'segm' or 'keypoints', got {iou_type!r}")
    return _FIELDS[iou_type]


class ListedImage(msgspec.Struct):
    id: Id
    file_name: Any = None
    height: Any = None
    width: Any = None


class ListedCategory(msgspec.Struct):
    id: Id
    name: str | int | float | None = None
    isthing: Any = None
    keypoints: Any = None
    skeleton: Any = None
    sigmas: Any = None


class _Skeleton(msgspec.Struct):
    keypoints: list[str | int] | None
    skeleton: list[tuple[int, int]] | None
    sigmas: list[Annotated[float, msgspec.Meta(gt=0, le=1e6)]] | None


class _Listing(msgspec.Struct):
    images: list[ListedImage]
    categories: list[ListedCategory] = []


class _Proposal(msgspec.Struct):
    file_name: str
    bbox: Any
    score: float = 0


class _GroundTruth(msgspec.Struct):
    images: list[ListedImage]
    categories: list[ListedCategory]
    annotations: list[Annotation]


def posix_name(name: Any) -> str:
    """Tools on Windows write backslashes."""
    return "" if name is None else str(name).replace("\\", "/")


def require_unique(ids: Sequence[Id], name: str, path: Path) -> None:
    first: dict[Id, int] = {}
    for index, key in enumerate(ids):
        if first.setdefault(key, index) != index:
            raise ValueError(
                f"{path}: {name}[{first[key]}] and {name}[{index}] have the same id, {key!r}"
            )


def parse_images(listed: list[ListedImage], path: Path) -> list[Image]:
    require_unique([image.id for image in listed], "images", path)
    return [
        Image(image.id, posix_name(image.file_name), size_from(image.height, image.width))
        for image in listed
    ]


def _skeleton(listed: ListedCategory, place: str) -> dict[str, Any]:
    fields = {name: getattr(listed, name) for name in _Skeleton.__struct_fields__}
    given = validated(fields, _Skeleton, place)
    names, bones = [clean_name(str(name)) for name in given.keypoints or ()], given.skeleton or []
    if given.sigmas and names and len(given.sigmas) != len(names):
        raise ValueError(f"{place}: it has {len(given.sigmas)} sigmas for {len(names)} keypoints")
    first = 0 if any(0 in bone for bone in bones) else 1  # COCO counts from 1, and some from 0.
    bones = [(a - first, b - first) for a, b in bones]
    skeleton = [bone for bone in bones if min(bone) >= 0 and max(bone) < len(names)]
    return {"keypoints": names, "skeleton": skeleton, "sigmas": given.sigmas or None}


def parse_categories(
    listed: list[ListedCategory], path: Path, *, keypoints: bool = False, panoptic: bool = False
) -> dict[Id, Category]:
    categories: dict[Id, Category] = {}
    for index, own in enumerate(listed):
        place = f"{path}: categories[{index}]"
        name = None if own.name is None else clean_name(str(own.name)) or None
        category = Category(own.id, name, **(_skeleton(own, place) if keypoints else {}))
        if panoptic:
            isthing = bool(validated(own.isthing, bool | int, f"{place}: isthing"))
            category = dataclasses.replace(category, isthing=isthing)
        if categories.setdefault(own.id, category) != category:
            raise ValueError(f"{place}: its id, {own.id!r}, is also another category's")
    return by_id(categories.values())


def not_listed(place: str, name: str, value: Id) -> ValueError:
    return ValueError(f"{place}: its {name}, {value!r}, is not listed")


def _first_annotation(content: Any) -> dict[str, Any]:
    annotations = content.get("annotations") if isinstance(content, dict) else None
    first = annotations[0] if isinstance(annotations, list) and annotations else None
    return first if isinstance(first, dict) else {}


def is_panoptic(content: Any) -> bool:
    return "segments_info" in _first_annotation(content)


def is_captions(content: Any) -> bool:
    first = _first_annotation(content)
    return "caption" in first and not first.keys() & {"bbox", "segmentation", "keypoints"}


def parse_coco(content: Any, path: Path, *, keypoints: bool = False) -> Dataset:
    """The images, categories and annotations in a file's content, for `checks.checked` to check.

    The categories' keypoints, skeletons and sigmas are read only with `keypoints`.
    """
    if isinstance(content, list):
        raise ValueError(
            f"{path} is a list, as COCO's results are. Ground truth has images, annotations and "
            "categories"
        )
    if is_panoptic(content):
        raise ValueError(f"{path} is in COCO's panoptic format, which is for panoptic scores")
    if is_captions(content):
        raise ValueError(f"{path} has captions and no objects. Only clip takes captions")
    file = validated(content, _GroundTruth, path)
    images = parse_images(file.images, path)
    categories = parse_categories(file.categories, path, keypoints=keypoints)
    known_images = with_aliases({image.id: image for image in images})
    known_categories = with_aliases(categories)
    for index, annotation in enumerate(file.annotations):
        image = known_images.get(annotation.image_id)
        category = known_categories.get(annotation.category_id)
        if image is None:
            raise not_listed(f"{path}: annotations[{index}]", "image_id", annotation.image_id)
        if category is None:
            place = f"{path}: annotations[{index}]"
            raise not_listed(place, "category_id", annotation.category_id)
        annotation.image_id, annotation.category_id = image.id, category.id
        annotation.position = index
        image.annotations.append(annotation)
    return Dataset(path, "COCO", images, categories)


def check_coco(content: Any, path: Path, fields: Collection[Field]) -> Dataset:
    """`read_coco`, for content that is in memory. `path` is for messages."""
    with collector_paused():
        dataset = parse_coco(content, path, keypoints="keypoints" in fields)
        if "keypoints" in fields:
            dataset = with_keypoint_counts(dataset)
        return checks.checked(dataset, fields)


def read_coco(path: Path, fields: Collection[Field]) -> Dataset:
    """Ground truth, with the `fields` that the job needs checked, and no others."""
    with collector_paused():
        return check_coco(read_json(path), path, fields)


def read_proposals(path: Path) -> dict[str, list[list[float]]]:
    """The boxes of each file_name, best first, from records such as `pyops predict` writes."""
    with collector_paused():
        records = validated(read_json(path), list[_Proposal], path)
    by_photo: dict[str, list[list[float]]] = {}
    for index, record in sorted(enumerate(records), key=lambda pair: -pair[1].score):
        try:
            checks.check_score(record.score)
            by_photo.setdefault(record.file_name, []).append(checks.check_box(record.bbox))
        except ValueError as error:
            raise ValueError(f"{path}: record {index}: {error}") from None
    return by_photo


def read_listing(path: Path) -> Dataset:
    """Only the images and any categories, as for the ids of results."""
    with collector_paused():
        file = validated(read_json(path), _Listing, path)
    return Dataset(
        path, "COCO", parse_images(file.images, path), parse_categories(file.categories, path)
    )


def _checked_result(
    result: Annotation, image: Image, field: Field, count: int | None
) -> Annotation:
    """A result's area is that of its mask if masks are scored, and otherwise that of its box."""
    checked = Annotation(result.category_id, image.id, score=checks.check_score(result.score))
    if field == "segmentation":
        mask = checks.check_mask(result.segmentation, image.size)
        checked.segmentation, checked.area = mask, rle.area(mask, checks.mask_size(mask, image))
        return checked
    if field == "keypoints":
        if result.keypoints is None:
            raise ValueError("it has no keypoints")
        points = checked.keypoints = checks.check_keypoints(result.keypoints, count)
        box = checks.check_box(result.bbox or rle.bbox_of_points(points[0::3], points[1::3]))
    elif result.bbox or checks.has_mask(result.segmentation):
        box = checks.box_of(result, image)
    else:
        raise ValueError("it has no bbox")
    checked.bbox, checked.area = box, box[2] * box[3]
    return checked


def check_results(
    records: Any, truth: Dataset, field: Field, source: Path | str = "the results"
) -> list[Annotation]:
    """Result records, each with its ids, score, `field` and area. `source` is for messages.

    A result that has the "name" of a category is of that category, whatever its id. It keeps a
    category that the ground truth lacks, so that the caller can count those.
    """
    if not isinstance(records, list):
        raise ValueError(f"{source} must be a list of COCO result records")
    images = with_aliases({image.id: image for image in truth.images})
    categories = with_aliases(truth.categories)
    listed = list(truth.categories.values())
    table = ClassTable(listed)

    @functools.cache
    def category_of(key: Id, name: str | None) -> Category | None:
        places = table.match([Category(key, clean_name(name))]) if name and table.has_names else {}
        return listed[places[key]] if places else categories.get(key)

    results = []
    with collector_paused():
        for index, record in enumerate(records):
            place = f"{source}: record {index}"
            result = validated(record, Annotation, place)
            if (image := images.get(result.image_id)) is None:
                raise ValueError(
                    f"{place}: its image_id, {result.image_id!r}, is not in {truth.path}"
                )
            name = result.name if isinstance(result.name, str) else None
            category = category_of(result.category_id, name)
            try:
                count = len(category.keypoints) if category else None
                result = _checked_result(result, image, field, count)
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
            result.category_id = category.id if category else result.category_id
            result.position = index
            results.append(result)
    checks.require_pixels(
        lambda: ((images[result.image_id], result) for result in results),
        lambda image, result: f"{source}: record {result.position}",
        may_be_corners=isinstance(source, Path),
    )
    return results
