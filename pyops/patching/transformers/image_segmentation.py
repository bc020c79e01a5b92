"""The last step of the `image-segmentation` pipeline, which makes a picture of each segment."""

from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from pyops.patching.declaration import Function, Swap

# In the order in which the pipeline tries them.
_SUBTASKS = ("panoptic", "instance", "semantic")


def _picture(segmentation: Tensor, value: int) -> Image.Image:
    return Image.fromarray((segmentation.numpy() == value).view(np.uint8) * np.uint8(255))


def _annotations(
    postprocess: Function,
    self: Any,
    model_outputs: Any,
    subtask: str | None = None,
    threshold: Any = 0.9,
    mask_threshold: Any = 0.5,
    overlap_mask_area_threshold: Any = 0.5,
) -> Any:
    """The library makes each picture from two full-size int64 maps, and this from one of bytes."""
    methods = {
        name: getattr(self.image_processor, f"post_process_{name}_segmentation", None)
        for name in _SUBTASKS
    }
    subtask = subtask or next((name for name in _SUBTASKS if methods[name]), "")
    post_process = methods.get(subtask)
    if post_process is None:
        return NotImplemented

    names, sizes = self.model.config.id2label, model_outputs["target_size"]
    if subtask == "semantic":
        segmentation = post_process(model_outputs, target_sizes=sizes)[0]
        labels = segmentation.flatten().bincount().nonzero()[:, 0].tolist()
        found = [{"id": label, "label_id": label, "score": None} for label in labels]
    else:
        result = post_process(
            model_outputs,
            threshold=threshold,
            mask_threshold=mask_threshold,
            overlap_mask_area_threshold=overlap_mask_area_threshold,
            target_sizes=sizes,
        )[0]
        segmentation, found = result["segmentation"], result["segments_info"]
    return [
        {
            "score": segment["score"],
            "label": names[segment["label_id"]],
            "mask": _picture(segmentation, segment["id"]),
        }
        for segment in found
    ]


SWAPS = (
    Swap(
        "transformers:segment_pictures",
        "a picture of each segment, without int64 maps",
        "transformers.pipelines.image_segmentation.ImageSegmentationPipeline.postprocess",
        run=_annotations,
    ),
)
