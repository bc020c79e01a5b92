"""SAM's masks for prompts."""

from typing import Any

import torch
from torchvision.ops import box_convert

import pyops
from pyops.io.images import Photo, read_photo, read_values
from pyops.io.source import require_map_fits
from pyops.models.common import crops, drawing
from pyops.models.common.dataset import OBJECT_OPTIONS
from pyops.models.common.task import Prediction, Prompts, Task, rows_of
from pyops.models.detection import task as detection
from pyops.models.detection.data import MaskData
from pyops.models.prompted.sam import SAM


def predict_masks(data: MaskData, model: SAM, photo: Photo, prompts: Prompts) -> Prediction:
    """Without prompts, SAM segments each object that its detector finds."""
    if prompts.boxes is None and prompts.points is None and prompts.mask is None:
        if not prompts.keep_all:  # Saves making masks that would be left out.
            model.min_score = max(model.min_score, prompts.min_score)
        return detection.predict(data, model, photo, prompts)
    image, given = read_photo(photo), dict[str, Any](boxes=prompts.boxes)
    if prompts.points is not None:
        given |= {"points": prompts.points[None, :, :2], "positive": prompts.points[None, :, 2]}
    earlier = None
    if prompts.mask is not None:
        require_map_fits(photo, prompts.mask)
        earlier = read_values(prompts.mask, use_exif=photo.use_exif) > 0
        given["masks"] = earlier[None]
    masks, scores, _ = model.segment(model.embed(image.to(model.device)), **given)
    records = rows_of(
        bbox=box_convert(crops.mask_boxes(masks), "xyxy", "xywh").tolist(),
        score=scores.tolist(),
        segmentation=[rle | {"counts": rle["counts"].decode()} for rle in pyops.encode_rle(masks)],
    )
    for record, category_id in zip(records, prompts.category_ids or (), strict=False):
        record["category_id"] = category_id
    overlay = drawing.prompts_on(drawing.objects_on(image, records), prompts, earlier)
    union = masks.any(dim=0).cpu().to(torch.uint8) * 255
    return Prediction(overlay, records, {"{}.mask.png": union})


_SAM_OPTIONS = (
    *OBJECT_OPTIONS,
    "min_score",
    "ids",
    "boxes",
    "box",
    "point",
    "negative_point",
    "mask",
)
PROMPTED_MASKS = Task(MaskData, detection.evaluate, predict_masks, _SAM_OPTIONS)
