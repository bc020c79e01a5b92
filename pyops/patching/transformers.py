"""Swaps for transformers' SegFormer, ViTPose, SAM and SAM 2."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyops._libraries import lacks_kernels
from pyops.ops.confusion_matrix import upsample_argmax
from pyops.ops.cross_entropy import upsample_cross_entropy
from pyops.ops.heatmaps import decode_heatmaps
from pyops.ops.keypoints import keypoints_to_image
from pyops.ops.resize_masks import resize_masks
from pyops.patching.swap import Method, Swap

_LARGEST_BLUR = 31
# ViTPose's processor gives a box's size in units of this many pixels.
_SCALE_UNIT = 200


def _integers(size: Any) -> list[int]:
    return torch.as_tensor(size).tolist()


def _segformer_forward(stock: Method) -> Method:
    def forward(
        self: Any, pixel_values: Tensor, labels: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        # One class has a sigmoid loss, and floating labels are probabilities.
        if labels is None or self.config.num_labels < 2 or labels.is_floating_point():
            return stock(self, pixel_values, labels, *args, **kwargs)
        output = stock(self, pixel_values, None, *args, **kwargs)
        loss = upsample_cross_entropy(
            output[0], labels, ignore_index=self.config.semantic_loss_ignore_index
        )
        return (loss, *output) if isinstance(output, tuple) else type(output)(loss=loss, **output)

    return forward


def _segformer_labels(stock: Method) -> Method:
    def post_process(
        self: Any, outputs: Any, target_sizes: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        logits = outputs.logits
        sizes = [logits.shape[2:]] * len(logits) if target_sizes is None else target_sizes
        # The further arguments ask for the resized scores themselves.
        is_plain = not any([*args, *kwargs.values()]) and len(sizes) == len(logits)
        if not is_plain or logits.shape[1] < 2 or lacks_kernels(logits):
            return stock(self, outputs, target_sizes, *args, **kwargs)
        return [
            upsample_argmax(image[None], _integers(size))[0]
            for image, size in zip(logits, sizes, strict=True)
        ]

    return post_process


def _vitpose_keypoints(stock: Method) -> Method:
    def decode(self: Any, heatmaps: Any, center: Any, scale: Any, kernel: int = 11) -> Any:
        if not 1 <= kernel <= _LARGEST_BLUR:
            return stock(self, heatmaps, center, scale, kernel)
        maps = torch.from_numpy(np.ascontiguousarray(heatmaps))
        xy, scores = decode_heatmaps(maps, refine="vitpose", blur_kernel=(kernel - 1) // 2 * 2 + 1)
        middle, half = torch.tensor(center), torch.tensor(scale) * (_SCALE_UNIT / 2)
        boxes = torch.cat([middle - half, middle + half], dim=1)
        points = keypoints_to_image(xy, boxes, maps.shape[2:], convention="udp")
        return points.float().numpy(), scores[..., None].to(maps.dtype).numpy()

    return decode


def _mask_logits(masks: Any, sizes: Any, threshold: Any) -> list[Tensor] | None:
    """Each image's logits, or None if `resize_masks` would not take them or the threshold."""
    if not (isinstance(threshold, int | float) and math.isfinite(threshold)):
        return None
    given = [masks[i] for i in range(len(sizes))]
    logits = [torch.from_numpy(own) if isinstance(own, np.ndarray) else own for own in given]
    are_taken = all(
        isinstance(own, Tensor)
        and own.dim() == 4
        and own.is_floating_point()
        and (own.is_cpu or own.is_cuda)
        for own in logits
    )
    return logits if are_taken else None


def _sam_masks(stock: Method) -> Method:
    def post_process(
        self: Any,
        masks: Any,
        original_sizes: Any,
        reshaped_input_sizes: Any,
        mask_threshold: Any = 0.0,
        binarize: bool = True,
        pad_size: Any = None,
    ) -> Any:
        logits = _mask_logits(masks, original_sizes, mask_threshold) if binarize else None
        if logits is None:
            sizes = original_sizes, reshaped_input_sizes
            return stock(self, masks, *sizes, mask_threshold, binarize, pad_size)
        padding = self.pad_size if pad_size is None else pad_size
        padded = padding["height"], padding["width"]
        return [
            resize_masks(
                own,
                _integers(original_sizes[i]),
                mask_threshold,
                padded_size=padded,
                # The library's crop is a slice, which stops at the edge.
                input_size=list(map(min, _integers(reshaped_input_sizes[i]), padded)),
            )
            for i, own in enumerate(logits)
        ]

    return post_process


def _sam2_masks(stock: Method) -> Method:
    def post_process(
        self: Any,
        masks: Any,
        original_sizes: Any,
        mask_threshold: Any = 0.0,
        binarize: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # The further arguments ask for holes, specks or overlaps to be removed.
        is_plain = binarize and not any([*args, *kwargs.values()])
        logits = _mask_logits(masks, original_sizes, mask_threshold) if is_plain else None
        if logits is None:
            return stock(self, masks, original_sizes, mask_threshold, binarize, *args, **kwargs)
        return [
            resize_masks(own, _integers(size), mask_threshold)
            for own, size in zip(logits, original_sizes, strict=True)
        ]

    return post_process


_SAM, _SAM2 = "transformers.models.sam", "transformers.models.sam2"
_SEGFORMER, _VITPOSE = "transformers.models.segformer", "transformers.models.vitpose"
# Most image processors come in two classes, for two ways of resizing.
_BACKENDS = [("", ""), ("_pil", "Pil")]

SWAPS = (
    Swap(
        "transformers:segformer_loss",
        "fused resize and loss",
        f"{_SEGFORMER}.modeling_segformer.SegformerForSemanticSegmentation.forward",
        _segformer_forward,
        obstacle=lambda place: (
            "one class has a sigmoid loss" if place.part.config.num_labels < 2 else None
        ),
    ),
    *[
        Swap(
            f"transformers:segformer_labels{file}",
            "fused resize and argmax",
            f"{_SEGFORMER}.image_processing{file}_segformer.SegformerImageProcessor{kind}"
            ".post_process_semantic_segmentation",
            _segformer_labels,
        )
        for file, kind in _BACKENDS
    ],
    *[
        Swap(
            f"transformers:vitpose_keypoints{file}",
            "heatmap decoding",
            f"{_VITPOSE}.image_processing{file}_vitpose.VitPoseImageProcessor{kind}.keypoints_from_heatmaps",
            _vitpose_keypoints,
        )
        for file, kind in _BACKENDS
    ],
    *[
        Swap(
            f"transformers:sam_masks{file}",
            "fused resize and threshold",
            f"{_SAM}.image_processing{file}_sam.SamImageProcessor{kind}.post_process_masks",
            _sam_masks,
        )
        for file, kind in _BACKENDS
    ],
    Swap(
        "transformers:sam2_masks",
        "fused resize and threshold",
        f"{_SAM2}.image_processing_sam2.Sam2ImageProcessor.post_process_masks",
        _sam2_masks,
    ),
)
