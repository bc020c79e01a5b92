"""Dense masks from COCO's run-length encoding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyops import _native
from pyops.ops._arguments import describe
from pyops.ops._batching import sample_by_sample
from pyops.ops._operator import Operator, out_of_memory
from pyops.ops._rle_counts import common_size, counts_of
from pyops.ops._tracing import fx_leaf, outside_graphs
from pyops.ops.rle import Rle

_MAX_PIXELS = 2**30


@fx_leaf
@outside_graphs
def decode_rle(rles: Sequence[Rle], device: torch.device | str | int | None = None) -> Tensor:
    """Decodes COCO's RLE into dense masks.

    For a GPU only the runs are copied, and the call does not wait for the stream.

    Args:
        rles: A list of N dicts with `"size"` and `"counts"`, all of one size. Counts may be bytes,
            text, or the list of lengths that COCO has for crowds.
        device: Where the masks are made. The default is torch's default device.

    Returns:
        Contiguous bool masks, `[N, H, W]`.

    Raises:
        ValueError: If the sizes differ, or a mask's counts are damaged or do not add up to its
            size. For bad counts the message names the mask.
    """
    op = "decode_rle"
    if not isinstance(rles, (list, tuple)):
        raise TypeError(f"{op}: rles must be a list of RLE dicts, got {describe(rles)}")
    sizes: set[tuple[Any, ...]] = set()
    counts = counts_of(op, "rles", rles, sizes)
    height, width = common_size(op, sizes)
    if height * width > _MAX_PIXELS:
        raise ValueError(
            f"{op}: the masks must have at most {_MAX_PIXELS} pixels, got {height} x {width}"
        )
    try:
        edges = _native.rle_edges(counts, height, width)
    except MemoryError:
        raise out_of_memory(op) from None
    target = torch.get_default_device() if device is None else device
    # CUDA stages a copy from ordinary memory before it returns, so the array may then be freed.
    table = torch.from_numpy(edges).to(target, non_blocking=True)
    return _masks_from_edges(table, len(counts), height, width)


_masks_from_edges = Operator(
    "masks_from_edges(Tensor table, int count, int height, int width) -> Tensor",
    lambda table, *shape: table.new_empty(shape, dtype=torch.bool),
    batching=sample_by_sample,
)
