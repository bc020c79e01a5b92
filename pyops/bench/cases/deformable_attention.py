"""Deformable attention, as the encoders and decoders of the DETR family call it."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Literal

import torch
from torch import Tensor

import pyops
from pyops.bench.case import OURS, Case, Workload, within
from pyops.bench.cases import _inputs
from pyops.bench.style import TRAINING, USUAL, Function, Style
from pyops.ops._onnx_attention import attend_with_grid_sample

EXTENSION = "torch-ms-deform-attn"

Shapes = Sequence[tuple[int, int]]
#: Each query's points lie round its own cell or box, or all on the same few cells.
Placement = Literal["near", "piled"]

#: How many cells from its query a trained model's point typically lies.
_REACH = 2.5


def pyramid(size: tuple[int, int], levels: int) -> Shapes:
    """Each level has half the sides of the one before, rounded up."""
    return [(-(-size[0] // 2**level), -(-size[1] // 2**level)) for level in range(levels)]


def cell_centres(shapes: Shapes) -> Tensor:
    """[cells, 2] as (x, y) in [0, 1]."""
    axes = [[(torch.arange(side) + 0.5) / side for side in shape] for shape in shapes]
    return torch.cat([torch.cartesian_prod(*level).flip(1) for level in axes])


def _locations(
    shapes: Shapes, counts: Sequence[int], images: int, heads: int, centres: Tensor, reach: float
) -> Tensor:
    """[N, Q, heads, points, 2] round [Q, 2] centres."""
    sides = torch.tensor(shapes).flip(1).repeat_interleave(torch.tensor(counts), dim=0)
    # A head's points keep much the same offsets from query to query.
    offsets = torch.randn(images, len(centres), heads, sum(counts), 2).mul_(0.5)
    offsets += torch.randn(heads, sum(counts), 2)
    coordinates = offsets.mul_(reach).add_(centres[:, None, None] * sides - 0.5)
    # On a cell's centre the gradient of a location jumps, and peers round to either side.
    cells = coordinates.floor()
    return (cells + (coordinates - cells).clamp_(0.01, 0.99) + 0.5) / sides


def _extension(shapes: Tensor, device: torch.device) -> dict[str, Function]:
    """A packaging of the original extension, if it is installed. It also has a CPU kernel."""
    if not find_spec("torch_ms_deform_attn"):
        return {}
    attend = import_module("torch_ms_deform_attn").ms_deform_attn
    areas = shapes.prod(1)
    levels = shapes.to(device), (areas.cumsum(0) - areas).to(device)
    return {EXTENSION: lambda value, *points: attend(value.contiguous(), *levels, *points)}


def attention(
    device: torch.device,
    style: Style = USUAL,
    *,
    size: tuple[int, int] = (80, 80),
    images: int = 1,
    queries: int | None = None,
    heads: int = 8,
    channels: int = 32,
    points: tuple[int, ...] = (4, 4, 4, 4),
    placement: Placement = "near",
) -> Workload:
    """`size` is the finest level's. Without `queries`, each cell is one, as in an encoder."""
    shapes = pyramid(size, len(points))
    cells = sum(height * width for height, width in shapes)
    centres = cell_centres(shapes) if queries is None else torch.rand(queries, 2)
    reach = _REACH
    if placement == "piled":
        centres, reach = torch.full_like(centres, 0.5), 0.5
    value = style.place(torch.randn(images, cells, heads, channels), device)
    locations = _locations(shapes, points, images, heads, centres, reach)
    weights = torch.randn(locations.shape[:-1]).softmax(3)

    counts = points if len(set(points)) > 1 else None
    if counts is None:
        locations, weights = [t.unflatten(3, (len(points), -1)) for t in (locations, weights)]
    locations, weights = [
        _inputs.beside(t, value).requires_grad_(value.requires_grad) for t in (locations, weights)
    ]

    def ours(value: Tensor, *sampling: Tensor) -> Tensor:
        return pyops.deformable_attention(value, shapes, *sampling, points_per_level=counts)

    def plain(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        return attend_with_grid_sample(value, shapes, locations, weights, counts)

    functions = {OURS: ours, **style.torch_peers(plain)}
    if counts is None:
        peers = _extension(torch.tensor(shapes), device)
        functions |= {name: style.widened(peer) for name, peer in peers.items()}
    output_bytes = images * len(centres) * heads * channels * style.dtype.itemsize
    # A decoder's few points need not read the whole value.
    value_bytes = min(value.nbytes, 4 * sum(points) * output_bytes) if placement == "near" else 0
    moved = value_bytes + locations.nbytes + weights.nbytes + output_bytes
    if value.requires_grad:
        moved += moved + value.nbytes + locations.nbytes + weights.nbytes
    calls = style.calls(functions, value, locations, weights)
    return Workload.of(calls, moved, within(style.tolerance(1e-4)))


_LARGE = partial(attention, size=(100, 167))
_DECODER = partial(attention, queries=300)

CASES = (
    Case(
        "deformable_attention",
        "forward and backward: an encoder's 8,500 queries",
        partial(attention, style=TRAINING),
    ),
    Case("deformable_attention/forward", "forward: an encoder's 8,500 queries", attention),
    Case(
        "deformable_attention/large",
        "forward and backward: an encoder's 22,223 queries, as for an 800x1333 image",
        partial(_LARGE, style=TRAINING),
        is_default=False,
    ),
    Case(
        "deformable_attention/large_forward",
        "forward: an encoder's 22,223 queries, as for an 800x1333 image",
        _LARGE,
        is_default=False,
    ),
    Case(
        "deformable_attention/piled",
        "forward and backward: 8,500 queries, with all their points on a few cells",
        partial(attention, style=TRAINING, placement="piled"),
        is_default=False,
    ),
    Case(
        "deformable_attention/decoder",
        "forward and backward: a decoder's 300 queries on 8,500 cells",
        partial(_DECODER, style=TRAINING),
    ),
    Case(
        "deformable_attention/decoder_forward",
        "forward: a decoder's 300 queries on 8,500 cells",
        _DECODER,
        is_default=False,
    ),
)
