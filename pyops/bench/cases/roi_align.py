"""RoIAlign on the finest level of an FPN, and on all four."""

import inspect
from functools import partial
from importlib import import_module

import torch
import torchvision
from torch import Tensor

import pyops
from pyops import reference
from pyops.bench.case import COMPILED, OURS, PLAIN, Call, Case, Workload, within
from pyops.bench.cases import _inputs, _runtimes
from pyops.bench.style import TRAINING, USUAL, Function, Style

_TENSOR_ROI_ALIGN = inspect.unwrap(import_module("torchvision.ops.roi_align")._roi_align)
_STRIDES = (4, 8, 16, 32)
# Peers round their sample positions differently, and on a map of noise a small shift changes the
# value a lot.
_TOLERANCE = 5e-4
# For backward, the compiled peer keeps several tensors with a value for each sample.
_MAX_COMPILED_SAMPLES = 1e8


def _with_runtimes(
    input: Tensor, boxes: Tensor, bins: tuple[int, int], scale: float, ratio: int, aligned: bool
) -> dict[str, Call]:
    return _runtimes.peers(
        "RoiAlign",
        input,
        boxes[:, 1:].contiguous(),
        boxes[:, 0].long(),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=bins[0],
        output_width=bins[1],
        sampling_ratio=max(ratio, 0),
        spatial_scale=scale,
    )


def _in_tensor_operations(
    input: Tensor, boxes: Tensor, bins: tuple[int, int], scale: float, ratio: int, aligned: bool
) -> Tensor:
    """The RoIAlign that torchvision compiles for deterministic mode."""
    return _TENSOR_ROI_ALIGN(input, boxes, scale, *bins, ratio, aligned)


def map_and_boxes(
    device: torch.device,
    style: Style,
    count: int,
    shape: _inputs.Shape,
    stride: float,
    clustered: bool,
) -> tuple[Tensor, Tensor]:
    input = style.place(torch.randn(shape), device)
    size = int(shape[2] * stride), int(shape[3] * stride)
    return input, _inputs.beside(_inputs.indexed_boxes(count, shape[0], size, clustered), input)


def one_level(
    device: torch.device,
    style: Style = USUAL,
    *,
    count: int = 1024,
    shape: _inputs.Shape = (2, 256, 200, 336),
    stride: float = 4,
    bins: tuple[int, int] = (7, 7),
    ratio: int = 2,
    aligned: bool = False,
    clustered: bool = False,
    plain_peer: bool = False,
    objects: tuple[int, float] | None = None,
) -> Workload:
    """With `objects`, which is (count, side in pixels), the boxes cluster round such objects."""
    input, boxes = map_and_boxes(device, style, count, shape, stride, clustered)
    if objects:
        size = int(shape[2] * stride), int(shape[3] * stride)
        boxes[:, 1:] = _inputs.boxes_around_objects(count, size, *objects)
    options = bins, 1 / stride, ratio, aligned

    def bind(function: Function) -> Function:
        return lambda input, boxes: function(input, boxes, *options)

    theirs = style.either(bind(torchvision.ops.roi_align), torchvision.ops.RoIAlign(*options))
    functions = {
        OURS: style.either(bind(pyops.roi_align), pyops.nn.RoIAlign(*options)),
        "torchvision": style.widened(theirs),
    }
    if plain_peer:
        functions[PLAIN] = style.uncompiled(style.widened(bind(reference.roi_align)))
    # With adaptive sampling, that peer samples the whole map for every bin.
    samples = count * shape[1] * bins[0] * bins[1] * ratio**2
    if ratio > 0 and samples <= _MAX_COMPILED_SAMPLES:
        functions[COMPILED] = style.widened(bind(_in_tensor_operations))
    calls = style.calls(functions, input, boxes)
    if _runtimes.can_run(device, style):
        calls |= _with_runtimes(input, boxes, *options)
    pooled_bytes = count * shape[1] * bins[0] * bins[1] * style.dtype.itemsize
    bytes_moved = (input.nbytes + pooled_bytes) * (2 if style.passes == "both" else 1)
    # Float32 places a sample less exactly the further out it is.
    tolerance = _TOLERANCE * max(*shape[2:], 336) / 336
    return Workload.of(calls, bytes_moved, within(style.tolerance(tolerance)))


def pyramid(
    device: torch.device,
    style: Style = TRAINING,
    *,
    count: int = 1024,
    shape: _inputs.Shape = (2, 256, 800, 1344),
    bins: tuple[int, int] = (7, 7),
    ratio: int = 2,
    clustered: bool = False,
    objects: tuple[int, float] | None = None,
) -> Workload:
    """`shape` has the images' height and width. `objects` is for each image, as in `one_level`."""
    size = shape[2:]
    maps = {
        str(stride): style.place(torch.randn(*shape[:2], *[-(-s // stride) for s in size]), device)
        for stride in _STRIDES
    }
    if objects:
        boxes = [
            _inputs.boxes_around_objects(count // shape[0], size, *objects) for _ in range(shape[0])
        ]
    else:
        boxes = list(_inputs.scaled_boxes(count, size, clustered).tensor_split(shape[0]))
    ours, theirs = [
        partial(module.MultiScaleRoIAlign(list(maps), bins, ratio), image_shapes=[size] * shape[0])
        for module in (pyops.nn, torchvision.ops)
    ]

    def function(maps: dict[str, Tensor], boxes: list[Tensor]) -> Tensor:
        scales = [1 / stride for stride in _STRIDES]
        return pyops.multiscale_roi_align(list(maps.values()), boxes, bins, scales, ratio)

    functions = {
        OURS: style.either(function, ours),
        "torchvision": style.uncompiled(style.widened(theirs)),
    }
    calls = style.calls(
        functions, maps, [_inputs.beside(image_boxes, maps["4"]) for image_boxes in boxes]
    )
    # Forward need not read the pixels that no box covers, so only its output is counted.
    pooled_bytes = count * shape[1] * bins[0] * bins[1] * style.dtype.itemsize
    backward_bytes = pooled_bytes + sum(level.nbytes for level in maps.values())
    bytes_moved = {
        "forward": pooled_bytes,
        "backward": backward_bytes,
        "both": pooled_bytes + backward_bytes,
    }[style.passes]
    tolerance = _TOLERANCE * max(*size, 1344) / 1344
    return Workload.of(calls, bytes_moved, within(style.tolerance(tolerance)))


_HEAD_FORWARD = partial(
    pyramid, style=Style(interface="module"), count=100, shape=(1, 256, 800, 1344), clustered=True
)
_HEAD_BACKWARD = partial(pyramid, style=Style(passes="backward", interface="module"))
_SMALL = partial(one_level, count=1, shape=(1, 16, 32, 32))
_FINE_MAP = "2x256x200x336 at scale 1/4, 1,024 boxes, 7x7 bins"

CASES = (
    Case(
        "roi_align",
        f"forward: {_FINE_MAP}",
        partial(one_level, plain_peer=True),
    ),
    Case(
        "roi_align/channels_last",
        f"forward, channels-last: {_FINE_MAP}",
        partial(one_level, style=Style(layout="channels_last")),
    ),
    Case(
        "roi_align/backward",
        f"backward: {_FINE_MAP}",
        partial(one_level, style=Style(passes="backward"), plain_peer=True),
    ),
    Case(
        "roi_align/four_levels",
        "MultiScaleRoIAlign, forward and backward: 2 images of 800x1344, 1,024 boxes, 7x7 bins",
        partial(pyramid, style=Style(passes="both", interface="module")),
    ),
    Case(
        "roi_align/one_level",
        "forward: 1x256x50x84 at scale 1/16, 1,000 boxes on 12 objects of 300 px, 7x7 bins",
        partial(one_level, count=1000, shape=(1, 256, 50, 84), stride=16, objects=(12, 300)),
    ),
    Case(
        "roi_align/four_levels_forward",
        "MultiScaleRoIAlign, forward: 1 image of 800x1344, 100 clustered boxes, 7x7 bins",
        _HEAD_FORWARD,
    ),
    Case(
        "roi_align/mask_head",
        "MultiScaleRoIAlign, forward: 1 image of 800x1344, 100 clustered boxes, 14x14 bins",
        partial(_HEAD_FORWARD, bins=(14, 14)),
    ),
    Case(
        "roi_align/box_head_backward",
        "MultiScaleRoIAlign, backward: 2 images, 1,024 boxes on 4 objects of 150 px, 7x7 bins",
        partial(_HEAD_BACKWARD, objects=(2, 150)),
    ),
    Case(
        "roi_align/mask_head_backward",
        "MultiScaleRoIAlign, backward: 2 images, 256 boxes on 2 objects of 32 px, 14x14 bins",
        partial(_HEAD_BACKWARD, count=256, bins=(14, 14), objects=(1, 32)),
    ),
    Case(
        "roi_align/mask_head_backward_40",
        "MultiScaleRoIAlign, backward: 2 images, 40 boxes on 2 objects of 32 px, 14x14 bins",
        partial(_HEAD_BACKWARD, count=40, bins=(14, 14), objects=(1, 32)),
    ),
    Case(
        "roi_align/one_bin",
        "forward: 1x3x200x336 at scale 1/4, 20,000 boxes, 1 bin",
        partial(one_level, count=20_000, shape=(1, 3, 200, 336), bins=(1, 1), plain_peer=True),
    ),
    Case("roi_align/one_box", "forward: 1x16x32x32, 1 box", _SMALL, is_small=True),
    Case(
        "roi_align/one_box_backward",
        "forward and backward: 1x16x32x32, 1 box",
        partial(_SMALL, style=TRAINING),
        is_small=True,
    ),
)
