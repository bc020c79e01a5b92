"""The keypoints of a dataset's categories, and matching them to a model's."""

import dataclasses
from collections.abc import Sequence

import msgspec

from pyops.io import checks
from pyops.io.classes import Category, has_keypoint_names, loose_name, numbered_keypoints
from pyops.io.dataset import Annotation, Dataset


def with_keypoint_counts(dataset: Dataset) -> Dataset:
    """A category that does not name its keypoints has as many as its first object that has any."""
    categories, has_any = dict(dataset.categories), False
    for image in dataset.images:
        for annotation in image.annotations:
            if not annotation.keypoints:
                continue
            category, has_any = categories[annotation.category_id], True
            if not category.keypoints:
                try:
                    count = len(checks.check_keypoints(annotation.keypoints, None)) // 3
                    if category.sigmas and len(category.sigmas) != count:
                        raise ValueError(
                            f"it has {count} keypoints, for {len(category.sigmas)} sigmas"
                        )
                except ValueError as error:
                    raise ValueError(f"{dataset.locate(image, annotation)}: {error}") from None
                names = numbered_keypoints(count)
                categories[category.id] = dataclasses.replace(category, keypoints=names)
    if not has_any and any(image.annotations for image in dataset.images):
        hint = ". For poses, data.yaml needs kpt_shape" if dataset.format == "YOLO" else ""
        raise ValueError(f"{dataset.path}: no annotation has keypoints{hint}")
    return dataclasses.replace(dataset, categories=categories)


def _order(category: Category, names: Sequence[str]) -> list[int] | None:
    """Where the category has each of `names`. If either side has no names, only counts matter."""
    own, wanted = [list(map(loose_name, listed)) for listed in (category.keypoints, names)]
    if len(own) != len(wanted):
        return None
    if own == wanted or not (category.names_keypoints and has_keypoint_names(names)):
        return list(range(len(own)))
    if set(own) != set(wanted) or len(set(own)) < len(own):
        return None
    return [own.index(name) for name in wanted]


def with_keypoint_order(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """A checked dataset, with the keypoints of every category in the order of a model's `names`."""
    orders, categories = {}, {}
    for key, category in dataset.categories.items():
        if (order := _order(category, names)) is None:
            raise ValueError(
                f"{dataset.path}: {category.label!r} has the keypoints {list(category.keypoints)}, "
                f"and the model {list(names)}"
            )
        orders[key] = order
        categories[key] = dataclasses.replace(
            category,
            keypoints=[category.keypoints[place] for place in order],
            skeleton=[(order.index(a), order.index(b)) for a, b in category.skeleton],
            sigmas=category.sigmas and [category.sigmas[place] for place in order],
        )

    def reordered(annotation: Annotation) -> Annotation:
        order, numbers = orders[annotation.category_id], annotation.keypoints
        keypoints = [number for place in order for number in numbers[3 * place : 3 * place + 3]]
        return msgspec.structs.replace(annotation, keypoints=keypoints)

    images = [
        dataclasses.replace(image, annotations=list(map(reordered, image.annotations)))
        for image in dataset.images
    ]
    return dataclasses.replace(dataset, images=images, categories=categories)
