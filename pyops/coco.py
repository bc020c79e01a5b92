"""A detector's outputs as COCO result records."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pyops._collector import collector_paused
from pyops.ops._arguments import describe
from pyops.ops.rle import encode_rle


def _plain(value: Any) -> Any:
    """A number or list that JSON can hold, from a tensor or array of them."""
    return value.tolist() if hasattr(value, "tolist") else value


def _category(label: int, category_ids: Any) -> Any:
    if category_ids is None:
        return label
    known = category_ids if isinstance(category_ids, Mapping) else range(len(category_ids))
    if label not in known:
        raise ValueError(
            f"to_coco: category_ids must have an entry for label {label}, and has none"
        )
    return _plain(category_ids[label])


def _columns(found: Mapping[str, Any], category_ids: Any) -> dict[str, list[Any]]:
    corners = found["boxes"].double()
    columns = {
        "category_id": [_category(label, category_ids) for label in found["labels"].tolist()],
        "bbox": torch.cat([corners[:, :2], corners[:, 2:] - corners[:, :2]], dim=1).tolist(),
        "score": found["scores"].tolist(),
    }
    if (masks := found.get("masks")) is not None:
        if isinstance(masks, Tensor):
            masks = encode_rle(masks > 0.5 if masks.is_floating_point() else masks)
        columns["segmentation"] = [
            {**mask, "counts": mask["counts"].decode()}
            if isinstance(mask["counts"], bytes)
            else mask
            for mask in masks
        ]
    if "keypoints" in found:
        columns["keypoints"] = found["keypoints"].flatten(1).tolist()
    return columns


@collector_paused()
def to_coco(
    outputs: Sequence[Mapping[str, Any]],
    image_ids: Sequence[Any] | Tensor,
    category_ids: Sequence[int] | Mapping[int, int] | None = None,
) -> list[dict[str, Any]]:
    """Turns a detector's outputs into COCO's result records.

    Args:
        outputs: One dict for each image, with `"boxes"`, `"scores"` and `"labels"`, as
            torchvision's detectors return them. It may also have `"keypoints"` and `"masks"`. Masks
            may be bool, a list of RLE, or probabilities, which are cut at 0.5.
        image_ids: Each image's id.
        category_ids: Each label's category id, as a list or a dict. By default the labels are the
            ids.

    Returns:
        One dict for each detection, ready for `json.dump` or pycocotools' `loadRes`. It has
        `"image_id"`, `"category_id"`, `"bbox"` and `"score"`, and `"segmentation"` and
        `"keypoints"` if the outputs have them.

    Raises:
        ValueError: If there is not one output for each image id, an output lacks a key or has
            entries of different lengths, or `category_ids` lacks a label.
    """
    if isinstance(outputs, Mapping) or len(outputs) != len(image_ids):
        raise ValueError(
            f"to_coco: outputs must be a list of {len(image_ids)} dicts, like image_ids, "
            f"got {describe(outputs)} of length {len(outputs)}"
        )
    category_ids = _plain(category_ids)
    records = []
    for index, (found, image_id) in enumerate(zip(outputs, image_ids, strict=True)):
        if not (isinstance(found, Mapping) and {"boxes", "scores", "labels"} <= set(found)):
            raise ValueError(
                f"to_coco: outputs[{index}] must be a dict with boxes, scores and labels, got "
                f"{list(found) if isinstance(found, Mapping) else describe(found)}"
            )
        columns = _columns(found, category_ids)
        if len(set(lengths := [len(column) for column in columns.values()])) > 1:
            raise ValueError(
                f"to_coco: outputs[{index}] must have entries of one length, got {lengths}"
            )
        identity = image_id.item() if hasattr(image_id, "item") else image_id
        records += [
            {"image_id": identity, **dict(zip(columns, row, strict=True))}
            for row in zip(*columns.values(), strict=True)
        ]
    return records
