"""Calls of every op as models make them, each at a small size and at a realistic one.

A workload takes `pick`, which chooses between a small value and a realistic one.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

import pyops
from pyops import reference
from pyops.bench.cases.deformable_attention import cell_centres
from pyops.ops._arguments import sum_dtype
from tests.ops.rotated_boxes import random_rotated
from tests.ops.samples import Sample, random_boxes

WORKLOADS = {}


@dataclass(frozen=True)
class Workload(Sample):
    #: The share of a discrete result that may differ, where a rounded value decides it.
    flips: float = 0
    #: How far positions may differ, where neighbouring pixels can tie to within rounding.
    pixels: float = 0


def workload(**variants):
    """Registers the function, once for each variant's options if it has any."""

    def register(function):
        for name, options in (variants or {"": {}}).items():
            WORKLOADS[f"{function.__name__}-{name}".rstrip("-")] = partial(function, **options)
        return function

    return register


def _constant(function, make, **options):
    return Workload(function, make, differentiable=False, **options)


def _clustered(count, objects):
    """Boxes round a few `objects`, as proposals are. They keep their object's batch index."""
    boxes = objects[torch.randint(len(objects), (count,))]
    sides = boxes[:, -2:] - boxes[:, -4:-2]
    boxes[:, -4:] += torch.randn(count, 4) * 0.08 * sides.repeat(1, 2)
    return boxes


def _regions(count, height, width, objects=None):
    if objects is None:
        return random_boxes(count, height, width, images=2)
    return _clustered(count, random_boxes(objects, height, width, images=2))


def _blobs(count, height, width, cell=6):
    """Smooth logits, [count, 1, height, width]."""
    coarse = torch.randn(count, 1, height // cell + 2, width // cell + 2)
    return F.interpolate(coarse, (height, width), mode="bilinear")


@workload(
    box_head={"bins": 7, "ratio": 2},
    mask_head={"bins": 14, "ratio": 2, "objects": 3},
    adaptive={"bins": (5, 3), "ratio": 0, "aligned": True, "memory_format": torch.channels_last},
)
def roi_align(pick, bins, ratio, objects=None, **options):
    channels, height, width = pick((40, 19, 25), (256, 100, 152))
    count = pick(24, 256)
    return Workload(
        lambda input, boxes: pyops.roi_align(input, boxes, bins, 1 / 8, ratio, **options),
        lambda: (
            torch.randn(2, channels, height, width),
            _regions(count, 8 * height, 8 * width, objects),
        ),
    )


@workload()
def roi_align_of_masks(pick):
    height, width = pick((50, 70), (800, 1216))
    return _constant(
        lambda logits, boxes: pyops.roi_align(logits > 0, boxes, 28),
        lambda: (_blobs(2, height, width, 20), _regions(pick(4, 128), height, width, 4)),
    )


@workload(scattered={"bins": 7}, clustered={"bins": 14, "objects": 4})
def multiscale_roi_align(pick, bins, objects=None):
    channels, height, width = pick((8, 24, 32), (256, 104, 152))
    widths = [width >> level for level in range(4)]

    def pool(atlas, boxes):
        """The levels lie side by side in one tensor, so that its gradient holds all of theirs."""
        parts = enumerate(atlas.split(widths, dim=3))
        levels = [part[:, :, : height >> level].clone() for level, part in parts]
        scales = [1 / 8, 1 / 16, 1 / 32, 1 / 64]
        return pyops.multiscale_roi_align(levels, boxes, bins, scales, 2, canonical_scale=height)

    return Workload(
        pool,
        lambda: (
            torch.randn(2, channels, height, sum(widths)),
            _regions(pick(24, 256), 8 * height, 8 * width, objects),
        ),
    )


@workload(scattered={}, clustered={"objects": 3})
def roi_pool(pick, objects=None):
    channels, height, width = pick((36, 15, 21), (512, 38, 63))
    return Workload(
        lambda input, boxes: pyops.roi_pool(input, boxes, 7, 1 / 16),
        lambda: (
            torch.randn(2, channels, height, width),
            _regions(pick(20, 256), 16 * height, 16 * width, objects),
        ),
    )


@workload(
    encoder={},
    piled={"spread": 0.02},
    decoder={"queries": (9, 300), "spread": 1.2, "shapes_as_tensor": True},
    uneven={"queries": (9, 300), "spread": 1.2, "channels": 16, "counts": [3, 6, 3]},
)
def deformable_attention(
    pick, queries=None, spread=None, channels=32, counts=None, shapes_as_tensor=False
):
    """Points lie near their queries, or with `spread` in a square of that side."""
    height, width = pick((8, 12), (64, 96))
    shapes = [(height >> level, width >> level) for level in range(len(counts or range(4)))]
    cells, heads = sum(h * w for h, w in shapes), pick(2, 8)
    points = 2, pick(*queries) if queries else cells, heads, *([sum(counts)] if counts else [4, 4])
    sizes = [2 * cells * heads * channels, 2 * math.prod(points), math.prod(points)]

    def attend(joined, centres, shape_tensor):
        """The three inputs are parts of one tensor, so that its gradient holds all of theirs."""
        value, offsets, weights = joined.split(sizes)
        return pyops.deformable_attention(
            value.view(2, cells, heads, channels),
            shape_tensor if shapes_as_tensor else shapes,
            offsets.view(*points, 2).to(sum_dtype(joined)) / 16 + centres,
            weights.view(points),
            points_per_level=counts,
        )

    def make():
        if spread:
            centres = 0.5 + (torch.rand(*points, 2) - 0.5) * spread
        else:
            centres = cell_centres(shapes).view(cells, 1, 1, 1, 2)
        offsets = torch.randn(sizes[1]) * (0 if spread else 1)
        joined = torch.cat([torch.randn(sizes[0]), offsets, torch.rand(sizes[2])])
        return joined, centres, torch.tensor(shapes)

    return Workload(attend, make)


@workload(one_class={"classes": 1}, many_classes={"classes": 80})
def nms(pick, classes):
    count = pick(600, 20_000)
    return _constant(
        lambda scores, boxes, idxs: pyops.batched_nms(boxes, scores, idxs, 0.6),
        lambda: (
            torch.randn(count),
            _clustered(count, random_boxes(count // 50, 800, 1216)),
            torch.randint(classes, (count,)),
        ),
    )


@workload(exact={"overlap": "exact"}, probiou={"overlap": "probiou"})
def box_iou_rotated(pick, overlap):
    rows, columns, side = pick((40, 150, 60), (2000, 2001, 200))
    # Squared, ProbIoU's distance is as well conditioned as the exact overlap.
    return _constant(
        lambda a, b: (1 - pyops.box_iou_rotated(a, b, overlap=overlap)) ** 2,
        lambda: (random_rotated(rows, side), random_rotated(columns, side)),
    )


@workload(exact={"overlap": "exact"}, fast={"overlap": "probiou", "greedy": False})
def nms_rotated(pick, **options):
    count, side = pick((400, 40), (10_000, 200))

    def is_kept(scores, boxes):
        kept = pyops.nms_rotated(boxes, scores, 0.4, **options)
        return torch.zeros_like(scores, dtype=torch.bool).index_fill(0, kept, True)

    return _constant(
        is_kept, lambda: (torch.randn(count), random_rotated(count, side)), flips=pick(0, 3e-4)
    )


def _labels(classes, *shape):
    return torch.randint(classes, shape).where(torch.rand(shape) < 0.9, -100)


@workload(
    street={"classes": 19, "sizes": [(20, 36), (384, 768)]},
    scenes={"classes": 150, "sizes": [(9, 15), (171, 200)]},
    binary={"classes": 2, "sizes": [(32, 40), (1024, 1024)]},
    upsampled_street={"classes": 19, "sizes": [(7, 10), (128, 256)], "scale": 4},
    upsampled_scenes={"classes": 150, "sizes": [(3, 4), (64, 64)], "scale": 8},
    upsampled_oddly={"classes": 21, "sizes": [(5, 6), (65, 81)], "scale": 7.9},
)
def cross_entropy(pick, classes, sizes, scale=None):
    size = pick(*sizes)
    full_size = [int(side * (scale or 1)) for side in size]
    loss = pyops.upsample_cross_entropy if scale else pyops.cross_entropy
    # The gradient of a mean would vanish in float16.
    factor = full_size[0] * full_size[1]
    return Workload(
        lambda logits, target: loss(logits, target) * factor,
        lambda: (3 * torch.randn(2, classes, *size), _labels(classes, 2, *full_size)),
    )


@workload(full_size={"scale": 1}, upsampled={"scale": 4})
def weighted_cross_entropy(pick, scale):
    height, width = pick((6, 10), (128, 192))
    shape = 2, scale * height, scale * width
    options = {"align_corners": True, "reduction": "none", "label_smoothing": 0.1}
    return Workload(
        lambda logits, target, weight, pixel_weight: pyops.upsample_cross_entropy(
            logits, target, weight, pixel_weight=pixel_weight, **options
        ),
        lambda: (
            3 * torch.randn(2, 19, height, width),
            _labels(19, *shape).short(),
            torch.rand(19) + 0.5,
            torch.rand(shape),
        ),
    )


@workload(
    street={"classes": 19, "sizes": [(20, 36), (384, 768)]},
    upsampled={"classes": 19, "sizes": [(5, 9), (96, 192)], "scale": 4},
    binary={"classes": 1, "sizes": [(20, 36), (1024, 1024)], "activation": "sigmoid"},
    one_against_all={
        "classes": 7,
        "sizes": [(5, 9), (96, 128)],
        "activation": "sigmoid",
        "scale": 4,
    },
)
def dice_loss(pick, classes, sizes, scale=1, activation="softmax"):
    height, width = pick(*sizes)
    shape = 2, scale * height, scale * width
    options = {"activation": activation, "ignore_index": -100, "cross_entropy": 1, "gamma": 2}
    return Workload(
        lambda logits, target: pyops.dice_loss(logits, target, **options) * shape[1] * shape[2],
        lambda: (3 * torch.randn(2, classes, height, width), _labels(max(classes, 2), *shape)),
    )


@workload(anchors={"shapes": [(2, 31, 9), (2, 30000, 80)]})
def binary_cross_entropy(pick, shapes):
    shape = pick(*shapes)
    return Workload(
        partial(pyops.binary_cross_entropy, gamma=2, alpha=0.25, reduction="sum"),
        lambda: (torch.randn(shape) - 3, (torch.rand(shape) < 0.01).float()),
    )


@workload(imagenet={"shapes": [(9, 1000), (256, 1000)]}, wide={"shapes": [(3, 3136), (1024, 3136)]})
def cross_entropy_of_rows(pick, shapes):
    rows, classes = pick(*shapes)
    return Workload(
        partial(pyops.cross_entropy, reduction="sum"),
        lambda: (3 * torch.randn(rows, classes), _labels(classes, rows)),
    )


@workload(
    street={"classes": 19, "sizes": [(20, 36), (384, 768)]},
    upsampled_scenes={"classes": 150, "sizes": [(5, 6), (128, 128)], "scale": 4},
    labels={"classes": 847, "sizes": [(20, 36), (1024, 1024)], "of_labels": True},
)
def confusion_matrix(pick, classes, sizes, scale=1, of_labels=False):
    height, width = pick(*sizes)

    def count(logits, target):
        prediction = (logits[:, 0] * 8).long() % classes if of_labels else logits
        return pyops.confusion_matrix(prediction, target, classes, ignore_index=-100)

    # Multiples of 1/8 are resized by 4 without rounding, and often tie.
    return _constant(
        count,
        lambda: (
            torch.randint(-99, 99, (2, 1 if of_labels else classes, height, width)) / 8,
            _labels(classes, 2, scale * height, scale * width),
        ),
    )


@workload()
def upsample_argmax(pick):
    return _constant(
        lambda logits: pyops.upsample_argmax(logits, pick((29, 43), (683, 1025))),
        lambda: (torch.randn(2, 21, *pick((5, 7), (86, 129))),),
        flips=1e-4,
    )


@workload(
    torchvision={"convention": "torchvision"},
    detectron2={"convention": "detectron2"},
    probabilities={"convention": "torchvision", "threshold": None},
    rle={"convention": "detectron2", "as_rle": True},
)
def paste_masks(pick, convention, threshold=0.5, as_rle=False):
    count, size = pick((4, (45, 71)), (20, (600, 901)))

    def paste(masks, boxes):
        if as_rle:
            return reference.decode_rle(
                pyops.paste_masks_rle(masks, boxes, size, convention=convention)
            )
        return pyops.paste_masks(masks, boxes, size, threshold, convention=convention)

    return Workload(
        paste,
        lambda: ((3 * _blobs(count, 28, 28)).sigmoid(), random_boxes(count, *size)),
        differentiable=threshold is None,
        flips=1e-5,
    )


@workload(
    sam={"sizes": [(45, 60), (1200, 1600)], "padded_size": 1024, "input_size": (768, 1024)},
    sam2={"sizes": [(70, 131), (1080, 1920)]},
    down={"sizes": [(11, 17), (150, 200)]},
)
def resize_masks(pick, sizes, **options):
    side = pick(24, 256)
    return _constant(
        lambda masks: pyops.resize_masks(masks, pick(*sizes), **options),
        lambda: (_blobs(6, side, side).view(2, 3, side, side),),
        flips=1e-5,
    )


@workload(dense={"as_rle": False}, rle={"as_rle": True})
def resize_masks_in_boxes(pick, as_rle):
    count, side, size = pick((4, 16, (45, 140)), (20, 160, (1080, 1920)))
    letterbox = {"padded_size": 640, "input_size": (360, 640), "input_offset": (140, 0)}

    def resize(masks, boxes):
        if as_rle:
            return reference.decode_rle(
                pyops.resize_masks_rle(masks, size, boxes=boxes, **letterbox)
            )
        return pyops.resize_masks(masks, size, boxes=boxes, **letterbox)

    return _constant(
        resize, lambda: (_blobs(count, side, side)[:, 0], random_boxes(count, *size)), flips=1e-5
    )


# The count of masks, their side and the image's size. Integers resize exactly at these scales, so
# every device counts the same pixels.
_QUERIES = (5, 24, (48, 192)), (48, 256, (1024, 2048))


def _query_logits(count, side):
    return (8 * _blobs(count, side, side, cell=side // 4)[:, 0] - 4).round()


@workload()
def mask_statistics(pick):
    count, side, size = pick(*_QUERIES)
    return _constant(
        lambda masks: pyops.mask_statistics(masks, size), lambda: (_query_logits(count, side),)
    )


@workload()
def merge_masks(pick):
    count, side, size = pick(*_QUERIES)
    return _constant(
        lambda masks, scores: pyops.merge_masks(masks, scores, size)[:3],
        lambda: (_query_logits(count, side), torch.rand(count)),
        flips=1e-5,
    )


@workload(
    photos={"shapes": [(3, 45, 71), (20, 600, 901)]},
    one={"shapes": [(1, 150, 200), (1, 3000, 4000)]},
)
def encode_rle(pick, shapes):
    return _constant(
        lambda logits: reference.decode_rle(pyops.encode_rle(logits > 0)),
        lambda: (_blobs(*pick(*shapes), cell=40),),
    )


@workload()
def decode_rle(pick):
    return _constant(
        lambda logits: pyops.decode_rle(pyops.encode_rle(logits > 0), logits.device),
        lambda: (_blobs(*pick((2, 45, 530), (20, 600, 901)), cell=40),),
    )


@workload(floats={"as_bool": False}, bools={"as_bool": True})
def masks_to_boxes(pick, as_bool):
    return _constant(
        lambda masks: pyops.masks_to_boxes(masks > 0 if as_bool else masks),
        lambda: ((_blobs(*pick((3, 120, 171), (20, 600, 901)), cell=pick(40, 200)) - 1).relu(),),
    )


@workload()
def mask_iou(pick):
    return _constant(
        lambda logits: pyops.mask_iou(logits > 0, logits[:7] > 0.5),
        lambda: (_blobs(*pick((9, 31, 45), (40, 480, 641)), cell=20),),
    )


def _heatmaps(count, height, width):
    """A peak on noise for each of 17 joints."""
    xy = torch.rand(count, 17, 2) * torch.tensor([width - 9, height - 9]) + 4
    peaks, _ = pyops.render_heatmaps(xy, (height, width), 2.0)
    return peaks + 0.02 * torch.rand_like(peaks)


@workload(
    **{refine: {"refine": refine} for refine in ("gaussian", "quarter", "dark", "udp", "vitpose")},
    large={"refine": "gaussian", "shapes": [(1, 50, 70), (2, 256, 256)]},
)
def decode_heatmaps(pick, refine, shapes=((1, 16, 12), (64, 64, 48))):
    return _constant(
        partial(pyops.decode_heatmaps, refine=refine), lambda: (_heatmaps(*pick(*shapes)),)
    )


@workload()
def soft_argmax(pick):
    return Workload(
        lambda maps: pyops.soft_argmax(maps, 0.2),
        lambda: (_heatmaps(*pick((1, 16, 12), (64, 64, 48))),),
    )


@workload()
def heatmaps_to_keypoints(pick):
    count, side, photo = pick((2, 14, 40), (20, 56, 600))
    return _constant(
        pyops.heatmaps_to_keypoints,
        lambda: (_heatmaps(count, side, side), random_boxes(count, photo, photo)),
        pixels=1,
    )


@workload()
def heatmap_peaks(pick):
    shape = pick((2, 5, 24, 30), (4, 80, 128, 128))
    return _constant(lambda maps: pyops.heatmap_peaks(maps, 100), lambda: (torch.rand(shape) ** 8,))
