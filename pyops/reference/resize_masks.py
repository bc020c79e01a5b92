"""SAM's mask resize step by step, as transformers' processors do it."""

from torch import Tensor

from pyops.reference.segmentation import upsample

Size = tuple[int, int]


def resized_logits(
    masks: Tensor,
    image_size: Size,
    *,
    padded_size: Size | None = None,
    input_size: Size | None = None,
) -> Tensor:
    logits = masks if masks.dim() == 4 else masks.flatten(0, -3)[:, None]
    if padded_size is not None and input_size is not None:
        logits = upsample(logits, padded_size)[..., : input_size[0], : input_size[1]]
    return upsample(logits, image_size).reshape(*masks.shape[:-2], *image_size)


def resize_masks(
    masks: Tensor, image_size: Size, threshold: float = 0.0, **sizes: Size | None
) -> Tensor:
    return resized_logits(masks, image_size, **sizes) > threshold
