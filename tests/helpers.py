"""Comparisons and tensor layouts that many tests share."""

import datetime
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

ROOT = Path(__file__).parents[1]
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGERS = tuple(
    getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
)
# A 16-bit result is a float32 one rounded once, so it is within half a unit in its last place.
_TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 6e-4, torch.bfloat16: 4e-3}

HAS_JIT_TRACE = hasattr(torch.jit, "trace")  # Torch 2.16 does not.
needs_jit_trace = pytest.mark.skipif(not HAS_JIT_TRACE, reason="needs torch.jit.trace")


def assert_matches(actual, expected, scale=1):
    """`actual` equals the float64 `expected` to the rounding of its type, times `scale`."""
    tolerance = _TOLERANCE[actual.dtype] * scale
    finite = expected[expected.isfinite()]
    largest = finite.abs().max().item() if finite.numel() else 0
    floor = min(tolerance, _TOLERANCE[torch.float32] * scale) * largest
    torch.testing.assert_close(
        actual.detach().cpu().double(),
        expected.detach().cpu().double(),
        rtol=tolerance,
        atol=floor + torch.finfo(actual.dtype).smallest_normal * torch.finfo(actual.dtype).eps,
        equal_nan=True,
    )


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def _spread(tensor):
    """Every stride doubled."""
    room = tensor.new_zeros([2 * size for size in tensor.shape])
    return room[(slice(None, None, 2),) * tensor.dim()].copy_(tensor)


def _in_order(tensor, order, offset=0):
    """Dense in the dimension order `order`, `offset` elements into its allocation."""
    permuted = tensor.permute(order)
    moved = tensor.new_zeros(tensor.numel() + offset)[offset:].view(permuted.shape).copy_(permuted)
    return moved.permute([order.index(dim) for dim in range(tensor.dim())])


def _channels_last(tensor):
    dims = list(range(tensor.dim()))
    return dims[:1] + dims[2:] + dims[1:2]


def _cropped(tensor):
    """Rows with a gap after each."""
    if tensor.dim() == 0:
        return tensor
    return tensor.new_zeros(*tensor.shape[:-1], tensor.shape[-1] + 3)[..., :-3].copy_(tensor)


#: Each gives a tensor's values under other strides.
LAYOUTS = {
    "contiguous": lambda t: t.contiguous(),
    "channels_last": lambda t: _in_order(t, _channels_last(t)),
    "unaligned": lambda t: _in_order(t, list(range(t.dim())), 1),
    "unaligned_channels_last": lambda t: _in_order(t, _channels_last(t), 1),
    "reversed": lambda t: _in_order(t, list(range(t.dim()))[::-1]),
    "cropped": _cropped,
    "spread": _spread,
}


def with_gradient(function, input, upstream=None):
    """`function(input)`, and its gradient for `upstream`, by default fixed 16-bit noise."""
    leaf = input.detach().requires_grad_()
    output = function(leaf)
    if upstream is None:
        noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        upstream = (noise * 8).round() / 8
    return output.detach(), torch.autograd.grad(output, leaf, upstream.to(output))[0]


def run_python(*arguments, **options):
    """Runs a fresh interpreter, which must succeed, and returns what it printed."""
    options.setdefault("cwd", ROOT)
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


def _rank(rank, function, folder):
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", (folder / "store").as_uri(), datetime.timedelta(seconds=90), 2, rank
    )
    torch.save(function(rank), folder / f"rank{rank}")
    torch.distributed.destroy_process_group()


def on_two_ranks(function, folder):
    """What `function(rank)` returns in each of two processes that form a gloo group."""
    torch.multiprocessing.spawn(_rank, (function, folder), nprocs=2)
    return [torch.load(folder / f"rank{rank}") for rank in range(2)]


class Recorder(TorchDispatchMode):
    """Lists the operators that return, with their arguments and results."""

    def __init__(self, namespace=None):
        super().__init__()
        self.namespace, self.calls, self.results = namespace, [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if self.namespace in (None, operator.namespace):
            self.calls.append((operator, args))
            self.results.append(result)
        return result


def export_to_onnx(model, arguments, axes, folder, dynamo=False):
    """The (domain, type) of each node, and a function that runs the file in ONNX Runtime.

    `axes` has the dynamic axes of each input by name.
    """
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    if dynamo:
        pytest.importorskip("onnxscript")
        shapes = [dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in axes.values()]
    options = {"dynamic_shapes": shapes} if dynamo else {"dynamic_axes": axes}
    path = folder / "model.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            arguments,
            path,
            input_names=list(axes),
            opset_version=18,
            dynamo=dynamo,
            **options,
        )
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*tensors):
        feed = {name: tensor.numpy() for name, tensor in zip(axes, tensors, strict=True)}
        return [torch.from_numpy(array) for array in session.run(None, feed)]

    return {(node.domain, node.op_type) for node in onnx.load(path).graph.node}, run


def code_blocks(page, language):
    """The fenced code of a Markdown file that is marked with `language`."""
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
