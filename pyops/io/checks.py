"""The checks that annotations and results of every format go through."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable
from typing import Annotated, Any

import msgspec

from pyops._collector import collector_paused
from pyops.io import rle
from pyops.io.classes import Category
from pyops.io.dataset import Annotation, Dataset, Field, Image
from pyops.io.images import Size
from pyops.io.text import explain

#: Of an image, in pixels. COCO's tools count them in 32 bits.
MAX_PIXELS = 2**31 - 1
# The time and memory that filling a polygon takes follow the length of its outline. So no corner
# may be further from the origin than this many times the image's longer side.
_MAX_REACH = 4
# Coordinates that were divided by the image's size can stray a little past 1.
_MAX_FRACTION = 1.1

_Side = Annotated[int, msgspec.Meta(gt=0)]
#: An image and one of its annotations.
Placed = tuple[Image, Annotation]


class _Box(msgspec.Struct):
    bbox: Annotated[list[float], msgspec.Meta(min_length=4, max_length=4)]


class _Rle(msgspec.Struct):
    size: tuple[_Side, _Side]
    counts: str | list[int]


class _Mask(msgspec.Struct):
    segmentation: list[list[float]] | _Rle


class _Keypoints(msgspec.Struct):
    keypoints: list[float]


class _Crowd(msgspec.Struct):
    iscrowd: bool


class _Score(msgspec.Struct):
    score: float


def _convert(schema: Any, name: str, value: Any) -> Any:
    try:
        return getattr(msgspec.convert({name: value}, schema, strict=False), name)
    except msgspec.ValidationError as error:
        raise ValueError(explain(error)) from None


def _require_finite(name: str, numbers: list[float]) -> None:
    if not math.isfinite(sum(numbers)):
        worst = next((number for number in numbers if not math.isfinite(number)), max(numbers))
        raise ValueError(f"its {name} must be finite, and has {worst}")


def check_box(value: Any) -> list[float]:
    box = _convert(_Box, "bbox", value)
    _require_finite("bbox", box)
    if box[2] < 0 or box[3] < 0:
        raise ValueError(f"its bbox, {box}, has a negative width or height")
    return box


def check_crowd(value: Any) -> bool:
    if value in (0, 1, None, ""):
        return bool(value)
    return _convert(_Crowd, "iscrowd", value)


def check_score(value: Any) -> float:
    if value is None:
        raise ValueError("it has no score")
    score = _convert(_Score, "score", value)
    if math.isnan(score):
        raise ValueError("its score is NaN")
    return score


def check_keypoints(value: Any, count: int | None) -> list[float]:
    """The flat list. `count` is the number of keypoints, if that is known."""
    if isinstance(value, list) and all(isinstance(point, list) for point in value):
        value = [number for point in value for number in point]
    numbers = _convert(_Keypoints, "keypoints", value)
    if not numbers or len(numbers) % 3 or (count and len(numbers) != 3 * count):
        wanted = f"{3 * count} numbers, for {count} keypoints" if count else "three numbers each"
        raise ValueError(f"its keypoints must be {wanted}, and are {len(numbers)} numbers")
    _require_finite("keypoints", numbers)
    return numbers


def has_mask(segmentation: Any) -> bool:
    """Tools write "no outline" as null, [] or [[]]."""
    return bool(segmentation) and not (isinstance(segmentation, list) and not any(segmentation))


def _require_small(size: Size) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise ValueError(f"its mask of {size[1]} x {size[0]} has more than {MAX_PIXELS} pixels")


def check_mask(value: Any, size: Size | None) -> rle.Polygons | rle.Rle:
    """Polygons of at least three corners, or RLE, for an image of `size`."""
    if not has_mask(value):
        raise ValueError("it has no outline or mask: its segmentation is missing or empty")
    if isinstance(value, list) and not isinstance(value[0], list | dict):
        value = [value]  # One polygon, without the list round it.
    elif isinstance(value, dict) and isinstance(value.get("counts"), bytes):
        value = value | {"counts": value["counts"].decode("latin-1")}
    shape = _convert(_Mask, "segmentation", value)
    if isinstance(shape, list):
        return _check_polygons(shape, size)
    if size and shape.size != tuple(size):
        raise ValueError(f"its mask's size is {list(shape.size)}, and its image's {list(size)}")
    _require_small(shape.size)
    encoded = {"size": list(shape.size), "counts": shape.counts}
    rle.check_rle(encoded)
    return encoded


def _check_polygons(polygons: rle.Polygons, size: Size | None) -> rle.Polygons | rle.Rle:
    if size is None:
        raise ValueError("its image has no height and width, which an outline needs")
    _require_small(size)
    if len(polygons[0]) == 2 and all(len(corner) == 2 for corner in polygons):
        polygons = [[number for corner in polygons for number in corner]]
    reach, kept = _MAX_REACH * max(size), []
    for polygon in polygons:
        if len(polygon) % 2:
            raise ValueError(f"its segmentation has a polygon of {len(polygon)} numbers, not pairs")
        # The norm is quick to find. It is NaN if any number is, and no number is above it.
        if not math.hypot(*polygon) <= reach:
            _require_finite("segmentation", polygon)
            if max(polygon) > reach or min(polygon) < -reach:
                raise ValueError("its segmentation lies far outside the photo")
        if len(polygon) >= 6:
            kept.append(polygon)
    return kept or rle.empty_rle(size)


def mask_size(segmentation: Any, image: Image) -> Size:
    return image.size or tuple(segmentation["size"])


def _is_given(value: Any) -> bool:
    return value is not None and value != []


def box_of(annotation: Annotation, image: Image) -> list[float]:
    """Its own, or else the one round its mask or its labelled keypoints."""
    if _is_given(annotation.bbox):
        return check_box(annotation.bbox)
    if has_mask(annotation.segmentation):
        mask = check_mask(annotation.segmentation, image.size)
        return rle.bbox(mask, mask_size(mask, image))
    if _is_given(annotation.keypoints):
        numbers = check_keypoints(annotation.keypoints, None)
        labelled = [place for place in range(0, len(numbers), 3) if numbers[place + 2] > 0]
        xs, ys = [numbers[i] for i in labelled], [numbers[i + 1] for i in labelled]
        return rle.bbox_of_points(xs or [0], ys or [0])
    raise ValueError("it has no bbox")


def _squared(box: list[float]) -> list[float]:
    """Keypoints in a level or upright line have a flat box. This is the square about it."""
    x, y, width, height = box
    side = max(width, height)
    return [x + (width - side) / 2, y + (height - side) / 2, side, side]


def _given_area(value: Any) -> float | None:
    """Some tools write 0, -1 or null for an area that they have not measured."""
    try:
        return area if 0 < (area := float(value)) < math.inf else None
    except (TypeError, ValueError, OverflowError):
        return None


def _checked_annotation(
    annotation: Annotation,
    image: Image,
    category: Category,
    fields: Collection[Field],
    fill_boxes: bool,
) -> Annotation:
    is_crowd = check_crowd(annotation.iscrowd)
    box = mask = points = None
    if ("bbox" in fields or "keypoints" in fields) and category.isthing is not False:
        box = box_of(annotation, image)
    if "segmentation" in fields:
        mask = annotation.segmentation
        if (fill_boxes or is_crowd) and not has_mask(mask):
            mask = rle.box_outline(box_of(annotation, image))
        mask = check_mask(mask, image.size)
    if "keypoints" in fields:
        points = [0.0] * 3 * len(category.keypoints)
        if _is_given(annotation.keypoints):
            points = check_keypoints(annotation.keypoints, len(category.keypoints))
        if box and min(box[2:]) == 0:
            box = _squared(box)
    area = _given_area(annotation.area)
    if area is None and mask:
        area = rle.area(mask, mask_size(mask, image))
    elif area is None and box:
        area = box[2] * box[3]
    return Annotation(
        annotation.category_id,
        annotation.image_id,
        box,
        mask,
        points,
        area,
        is_crowd,
        segment_id=annotation.segment_id,
        position=annotation.position,
    )


def checked(dataset: Dataset, fields: Collection[Field], *, fill_boxes: bool = False) -> Dataset:
    """With `fields`, `area` and `iscrowd` checked and in one form, and the other fields None.

    A missing box or area is found from the rest of the annotation. Keypoints bring the box with
    them, and are all unlabelled if there are none. With `fill_boxes`, an object that has no outline
    fills its box; a crowd always does.
    """
    images = []
    with collector_paused():
        for image in dataset.images:
            annotations = []
            for own in image.annotations:
                category = dataset.categories[own.category_id]
                try:
                    annotations.append(
                        _checked_annotation(own, image, category, fields, fill_boxes)
                    )
                except ValueError as error:
                    raise ValueError(f"{dataset.locate(image, own)}: {error}") from None
            images.append(dataclasses.replace(image, annotations=annotations))
    require_pixels(
        lambda: ((image, own) for image in images for own in image.annotations), dataset.locate
    )
    return dataset.with_images(images)


def _coordinates(annotation: Annotation, name: Field) -> list[float]:
    value = getattr(annotation, name)
    if value is None or isinstance(value, dict):
        return []
    if name == "segmentation":
        return [number for polygon in value for number in polygon]
    return value if name == "bbox" else value[0::3] + value[1::3]


def _first_if_all_are_fractions(placed: Iterable[Placed], name: Field) -> Placed | None:
    first = None
    for image, annotation in placed:
        if not (numbers := _coordinates(annotation, name)):
            continue
        if max(numbers) > _MAX_FRACTION or (image.size and max(image.size) <= 4):
            return None
        if first is None and any(number % 1 for number in numbers):
            first = image, annotation
    return first


def _first_if_all_are_corners(placed: Iterable[Placed]) -> Placed | None:
    """All boxes fit their images as (x1, y1, x2, y2), and many stick far out as they are."""
    count, outside = 0, []
    for image, annotation in placed:
        if annotation.bbox is None or image.size is None:
            return None
        (x, y, right, bottom), (height, width) = annotation.bbox, image.size
        if not (x <= right <= width + 1 and y <= bottom <= height + 1):
            return None
        count += 1
        if x + right * 0.7 > width or y + bottom * 0.7 > height:
            outside.append((image, annotation))
    return outside[0] if len(outside) >= max(3, count / 10) else None


def require_pixels(
    placed: Callable[[], Iterable[Placed]],
    locate: Callable[[Image, Annotation], str],
    *,
    may_be_corners: bool = True,
) -> None:
    """Refuses a whole file in another convention, though each of its records could be right."""
    names: tuple[Field, ...] = "bbox", "segmentation", "keypoints"
    for name in names:
        if example := _first_if_all_are_fractions(placed(), name):
            raise ValueError(
                f"{locate(*example)}: its {name}, like every other, lies between 0 and 1. "
                "Coordinates must be in pixels, not fractions of the image"
            )
    if may_be_corners and (example := _first_if_all_are_corners(placed())):
        raise ValueError(
            f"{locate(*example)}: its bbox, {example[1].bbox}, lies far outside the image, and "
            "every bbox looks like [x1, y1, x2, y2]. They must be [x, y, width, height]"
        )
