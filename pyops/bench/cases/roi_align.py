"""RoIAlign on the finest level of an FPN, and on all four."""

import inspect
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Literal

import torch
import torchvision
from torch import Tensor

import pyops
from pyops import reference
from pyops.bench.case import (
    FASTEST,
    OURS,
    Call,
    Case,
    Workload,
    backward_only,
    compiled,
    forward_and_backward,
    small_case,
    within,
)
from pyops.bench.cases import _inputs

_BINS, _RATIO, _STRIDES = (7, 7), 2, (4, 8, 16, 32)
# Peers place their samples in float32 by other steps, and a map of noise is steep.
_COMPARE = within(5e-4)


def _onnx_runtime(input: Tensor, boxes: Tensor, scale: float) -> Call:
    import onnxruntime
    from onnx import helper

    feed = {
        "input": input.numpy(),
        "boxes": boxes[:, 1:].contiguous().numpy(),
        "indices": boxes[:, 0].long().numpy(),
    }
    node = helper.make_node(
        "RoiAlign",
        list(feed),
        ["output"],
        coordinate_transformation_mode="output_half_pixel",
        output_height=_BINS[0],
        output_width=_BINS[1],
        sampling_ratio=_RATIO,
        spatial_scale=scale,
    )
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in feed.items()
    ]
    graph = helper.make_graph(
        [node], "pool", inputs, [helper.make_empty_tensor_value_info("output")]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 16)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or its idle threads would spin through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return lambda: session.run(None, feed)


def _compiled_torchvision(input: Tensor, boxes: Tensor, scale: float) -> Call:
    """Torchvision's RoIAlign in tensor operations, which it compiles for deterministic mode."""
    function = inspect.unwrap(import_module("torchvision.ops.roi_align")._roi_align)
    return compiled(function, input, boxes, scale, *_BINS, _RATIO, False)


def one_level(
    device: torch.device,
    passes: Literal["forward", "backward", "both"],
    *,
    count: int = 1024,
    shape: tuple[int, int, int, int] = (2, 256, 200, 336),
    memory_format: torch.memory_format = torch.contiguous_format,
    every_peer: bool = False,
) -> Workload:
    scale = 1 / _STRIDES[0]
    input = torch.randn(shape, device=device).contiguous(memory_format=memory_format)
    input.requires_grad_(passes != "forward")
    size = shape[2] * _STRIDES[0], shape[3] * _STRIDES[0]
    boxes = _inputs.indexed_boxes(count, shape[0], size).to(device)
    upstream = torch.randn(count, shape[1], *_BINS, device=device)

    functions = {OURS: pyops.roi_align, "torchvision": torchvision.ops.roi_align}
    if every_peer:
        functions["plain torch"] = reference.roi_align
    calls: dict[str, Call] = {
        name: partial(function, input, boxes, _BINS, scale, _RATIO)
        for name, function in functions.items()
    }
    if passes != "forward":
        wrap = backward_only if passes == "backward" else forward_and_backward
        calls = {name: wrap(call, [input], upstream) for name, call in calls.items()}
    elif every_peer:
        calls["torch.compile"] = _compiled_torchvision(input, boxes, scale)
        if device.type == "cpu" and find_spec("onnxruntime") and find_spec("onnx"):
            calls["ONNX Runtime"] = _onnx_runtime(input, boxes, scale)
    moved = (input.nbytes + upstream.nbytes) * (2 if passes == "both" else 1)
    return Workload(calls.pop(OURS), calls, moved, _COMPARE)


def pyramid(
    device: torch.device,
    *,
    count: int = 1024,
    channels: int = 256,
    size: tuple[int, int] = (800, 1344),
) -> Workload:
    maps = {
        str(stride): torch.randn(
            2, channels, size[0] // stride, size[1] // stride, device=device, requires_grad=True
        )
        for stride in _STRIDES
    }
    features = list(maps.values())
    boxes = list(_inputs.indexed_boxes(count, 2, size)[:, 1:].to(device).chunk(2))
    upstream = torch.randn(count, channels, *_BINS, device=device)

    def call(module: type[torch.nn.Module]) -> Call:
        pooler = module(list(maps), _BINS, _RATIO)
        return forward_and_backward(lambda: pooler(maps, boxes, [size] * 2), features, upstream)

    # Forward need not read the pixels that no box covers, so it counts for its output alone.
    moved = sum(level.nbytes for level in features) + 2 * upstream.nbytes
    peers = {"torchvision": call(torchvision.ops.MultiScaleRoIAlign)}
    return Workload(call(pyops.nn.MultiScaleRoIAlign), peers, moved, _COMPARE)


_SMALL = partial(one_level, count=1, shape=(1, 16, 32, 32))

CASES = (
    Case(
        "roi_align",
        "2x256x200x336, 1024 boxes of 16 to 600 px at scale 1/4, 7x7, ratio 2",
        partial(one_level, passes="forward", every_peer=True),
        cpu={"torchvision": 12, FASTEST: 2},
        cuda={"torchvision": 3, FASTEST: 2},
    ),
    Case(
        "roi_align/channels_last",
        "the same from a channels-last map",
        partial(one_level, passes="forward", memory_format=torch.channels_last),
        cpu={"torchvision": 20},
        cuda={"torchvision": 3},
    ),
    Case(
        "roi_align/backward",
        "the backward pass alone",
        partial(one_level, passes="backward", every_peer=True),
        cpu={"torchvision": 30, FASTEST: 2},
        cuda={"torchvision": 3, FASTEST: 2},
    ),
    Case(
        "roi_align/four_levels",
        "MultiScaleRoIAlign on the same boxes, forward and backward",
        pyramid,
        cpu={"torchvision": 15},
        cuda={"torchvision": 5},
    ),
    small_case(
        "roi_align/one_box",
        "1x16x32x32",
        partial(_SMALL, passes="forward"),
        "torchvision",
    ),
    small_case(
        "roi_align/one_box_backward",
        "1x16x32x32, forward and backward",
        partial(_SMALL, passes="both"),
        "torchvision",
        backward=True,
    ),
)
