"""One small call of every op, on which test_rules.py checks what holds for them all."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

import pyops
from tests.helpers import LAYOUTS
from tests.ops.rotated_boxes import random_rotated


@dataclass(frozen=True)
class Sample:
    #: Takes the tensors, of which the first is floating and may be of any floating type.
    function: Callable
    make: Callable
    differentiable: bool = True
    #: Whether the size of its output depends on the values.
    synchronises: bool = False
    #: Whether it makes the op's arguments from the tensors, with torch's ops.
    prepares: bool = False

    def tensors(self, backend, dtype=torch.float32):
        torch.manual_seed(0)
        first, *rest = self.make()
        return [tensor.to(backend.device) for tensor in (first.to(dtype), *rest)]


def results(sample, tensors, function=None, layout=LAYOUTS["contiguous"]):
    """The outputs, followed by the gradient if there is one."""
    first = tensors[0].detach().requires_grad_(sample.differentiable)
    outputs = tree_leaves((function or sample.function)(first, *tensors[1:]))
    if sample.differentiable:
        steps = torch.arange(outputs[0].numel(), device=first.device) % 7 - 2.5
        upstream = layout(steps.view(outputs[0].shape).to(outputs[0].dtype))
        outputs += torch.autograd.grad(outputs[0], first, upstream)
    return [output.detach() for output in outputs]


def random_boxes(count, height, width, images=None):
    """Boxes of all sizes, some partly off the image; with a batch index if `images` is given."""
    size = torch.tensor([width, height])
    centre = torch.rand(count, 2) * size
    half = torch.rand(count, 2) ** 2 * size / 2 + 0.1
    boxes = torch.cat([centre - half, centre + half], dim=1)
    if images is None:
        return boxes
    return torch.cat([torch.randint(max(images, 1), (count, 1)), boxes], dim=1)


def _map_and_boxes(channels=24):
    return torch.randn(2, channels, 13, 18), random_boxes(6, 26, 36, images=2)


def _masks_and_boxes():
    return torch.rand(3, 6, 6), random_boxes(3, 21, 35)


def _logits_and_labels(size=(9, 20)):
    """More classes than one group or block holds, and labels at `size`."""
    labels = torch.randint(19, (2, *size))
    labels[0, 0, :3] = 255
    return 3 * torch.randn(2, 19, 9, 20), labels


def _weighted(size):
    return lambda: (*_logits_and_labels(size), torch.rand(19) + 0.5, torch.rand(2, *size))


def _loss(function, **options):
    return lambda input, target, weight=None, pixel_weight=None: function(
        input, target, weight, pixel_weight=pixel_weight, ignore_index=255, **options
    )


def _masks(channels, size=(9, 20)):
    """Logits, and soft masks at `size` of which some pixels are ignored."""
    masks = (torch.rand(2, channels, *size) * 2 - 0.5).clamp(0, 1)
    masks[0, 0, 0, :3] = 255
    return 3 * torch.randn(2, channels, 9, 20), masks


def _dice(**options):
    return lambda input, target, weight=None: pyops.dice_loss(
        input, target, weight=weight, ignore_index=255, **options
    )


def _heatmaps():
    return (torch.rand(2, 19, 10, 14) ** 4,)


def _attention(cells, channels, *points):
    """A value, locations of which some are off the map, and weights."""
    queries = 2, 7, 3, *points
    return (
        torch.randn(2, cells, 3, channels),
        torch.rand(*queries, 2) * 1.4 - 0.2,
        torch.rand(queries),
    )


def _constant(function, make, **options):
    return Sample(function, make, differentiable=False, **options)


def _counts(logits, target):
    return pyops.confusion_matrix(logits, target, 19, ignore_index=255)


_LETTERBOX = {"padded_size": 40, "input_size": (27, 38), "input_offset": (6, 1)}

SAMPLES = {
    "cross_entropy": Sample(_loss(pyops.cross_entropy), _logits_and_labels),
    "cross_entropy_unreduced": Sample(
        _loss(pyops.cross_entropy, reduction="none", label_smoothing=0.1), _weighted((9, 20))
    ),
    "cross_entropy_table": Sample(
        _loss(pyops.cross_entropy, reduction="none", label_smoothing=0.1),
        lambda: (3 * torch.randn(21, 150), torch.randint(150, (21,)), torch.rand(150)),
    ),
    "upsample_cross_entropy": Sample(
        _loss(pyops.upsample_cross_entropy, label_smoothing=0.1), _weighted((21, 47))
    ),
    "focal_loss": Sample(_loss(pyops.cross_entropy, gamma=1.5), _logits_and_labels),
    "binary_cross_entropy": Sample(
        lambda input, target, pos_weight, pixel_weight: pyops.binary_cross_entropy(
            input,
            target,
            pos_weight=pos_weight,
            pixel_weight=pixel_weight,
            ignore_index=255,
            gamma=2,
            reduction="none",
        ),
        lambda: (*_masks(6), torch.rand(6) + 0.5, torch.rand(2, 9, 20)),
    ),
    "dice_loss": Sample(_dice(cross_entropy=0.5), _logits_and_labels),
    "dice_loss_resized": Sample(
        _dice(per_image=True, smooth=1), lambda: (*_logits_and_labels((21, 47)), torch.rand(19))
    ),
    "dice_loss_of_one_channel": Sample(
        _dice(activation="sigmoid", cross_entropy=1), lambda: _masks(1, (21, 47))
    ),
    "upsample_argmax": _constant(
        lambda logits: pyops.upsample_argmax(logits, (21, 47)), lambda: _logits_and_labels()[:1]
    ),
    "confusion_matrix": _constant(_counts, _logits_and_labels),
    "confusion_matrix_resized": _constant(_counts, lambda: _logits_and_labels((21, 47))),
    "confusion_matrix_labels": _constant(
        lambda logits, target: _counts(logits.argmax(1), target), _logits_and_labels, prepares=True
    ),
    "decode_heatmaps": _constant(pyops.decode_heatmaps, _heatmaps),
    "soft_argmax": Sample(lambda maps: pyops.soft_argmax(maps, 0.25), _heatmaps),
    "heatmaps_to_keypoints": _constant(
        pyops.heatmaps_to_keypoints, lambda: (_heatmaps()[0][:, :3], random_boxes(2, 40, 40))
    ),
    "heatmap_peaks": _constant(lambda maps: pyops.heatmap_peaks(maps, 7), _heatmaps),
    "deformable_attention": Sample(
        lambda value, *points: pyops.deformable_attention(value, [(6, 9), (3, 4)], *points),
        lambda: _attention(66, 32, 2, 4),
    ),
    "deformable_attention_uneven": Sample(
        lambda value, locations, weights, sides: pyops.deformable_attention(
            value, sides.view(2, 2), locations, weights, points_per_level=[5, 2]
        ),
        lambda: (*_attention(15, 5, 7), torch.tensor([3, 4, 3, 1])),
        prepares=True,
    ),
    "roi_align": Sample(
        lambda input, boxes: pyops.roi_align(input, boxes, (3, 2), 0.5, 2), _map_and_boxes
    ),
    "multiscale_roi_align": Sample(
        lambda input, boxes: pyops.multiscale_roi_align(
            [input, input[:, :, ::2, ::2]], boxes, 2, [0.5, 0.25], canonical_scale=56
        ),
        _map_and_boxes,
        prepares=True,
    ),
    "roi_pool": Sample(
        lambda input, boxes: pyops.roi_pool(input, boxes, (3, 2), 0.5), _map_and_boxes
    ),
    "roi_align_of_a_photo": Sample(
        lambda input, boxes: pyops.roi_align(input, boxes, 5, 0.5), lambda: _map_and_boxes(3)
    ),
    "roi_pool_of_one_channel": Sample(
        lambda input, boxes: pyops.roi_pool(input, boxes, 2, 0.5), lambda: _map_and_boxes(1)
    ),
    "nms": Sample(
        lambda boxes, scores, classes: pyops.batched_nms(boxes, scores, classes, 0.2),
        lambda: (random_boxes(1001, 9, 9), torch.rand(1001), torch.randint(2, (1001,))),
        differentiable=False,
        synchronises=True,
    ),
    "nms_rotated": _constant(
        lambda boxes, scores, classes: pyops.nms_rotated(boxes, scores, 0.2, idxs=classes),
        lambda: (random_rotated(301), torch.rand(301), torch.randint(2, (301,))),
        synchronises=True,
    ),
    "box_iou_rotated": _constant(
        pyops.box_iou_rotated, lambda: (random_rotated(7, 9), random_rotated(37, 9))
    ),
    "masks_to_boxes": _constant(
        pyops.masks_to_boxes, lambda: ((torch.randn(3, 9, 70) - 2.5).relu(),)
    ),
    "mask_iou": _constant(
        lambda masks: pyops.mask_iou(masks > 0.5, masks > 0.2),
        lambda: (torch.rand(3, 5, 70),),
        prepares=True,
    ),
    "paste_masks": Sample(
        lambda masks, boxes: pyops.paste_masks(masks, boxes, (21, 35), convention="detectron2"),
        _masks_and_boxes,
        differentiable=False,
    ),
    "resize_masks": _constant(
        lambda masks: pyops.resize_masks(masks, (21, 35), padded_size=40, input_size=(27, 38)),
        lambda: (torch.randn(2, 3, 10, 18),),
    ),
    "resize_masks_in_boxes": _constant(
        lambda masks, boxes: pyops.resize_masks(masks, (21, 35), 0.5, boxes=boxes), _masks_and_boxes
    ),
    "mask_statistics": _constant(
        lambda masks: pyops.mask_statistics(masks, (21, 35), **_LETTERBOX),
        lambda: (torch.randn(2, 3, 10, 18),),
    ),
    "merge_masks": _constant(
        lambda masks, scores: pyops.merge_masks(masks, scores, (21, 35)),
        lambda: (torch.randn(2, 3, 10, 18), torch.rand(2, 3)),
    ),
    "paste_probabilities": Sample(
        lambda masks, boxes: pyops.paste_masks(
            masks, boxes, (21, 35), None, convention="torchvision"
        ),
        _masks_and_boxes,
    ),
}
