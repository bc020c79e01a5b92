"""Checks the lists of RLE dicts that ops are given. The counts themselves are checked in C++."""

from typing import Any

from pyops import _native
from pyops.ops._arguments import describe, pair

_MAX_SIDE = 2**22


def _are_lengths(counts: Any) -> bool:
    return isinstance(counts, list) and all(isinstance(n, int) and abs(n) < 2**62 for n in counts)


def counts_of(op: str, name: str, masks: Any, sizes: set[tuple[Any, ...]]) -> list[Any]:
    """Each mask's counts. Their sizes are added to `sizes`."""
    found: list[Any] = []
    for mask in masks:
        try:
            sizes.add(tuple(mask["size"]))
            counts = mask["counts"]
        except (TypeError, LookupError):
            counts = None
        if not (isinstance(counts, (bytes, str)) or _are_lengths(counts)):
            raise TypeError(
                f"{op}: {name}[{len(found)}] must be an RLE dict with a size and counts, "
                f"got {describe(mask)}"
            )
        found.append(counts)
    return found


def fills_mask(counts: str | list[int], height: int, width: int) -> bool:
    """Whether the ops would take `counts` as the runs of a mask of that size."""
    if height > _MAX_SIDE or width > _MAX_SIDE:
        return False
    try:
        _native.rle_iou([counts], [], height, width)  # It reads the runs, and has no pair to score.
    except (ValueError, TypeError):
        return False
    return True


def common_size(op: str, given: set[tuple[Any, ...]]) -> tuple[int, int]:
    """The one (height, width) among those `given`, or (0, 0) if there is none."""
    sizes = sorted(pair(op, "size", size) for size in given) or [(0, 0)]
    if len(sizes) > 1 or not all(0 <= side <= _MAX_SIDE for side in sizes[0]):
        raise ValueError(
            f"{op}: the masks must have one height and width, from 0 to {_MAX_SIDE}, got {sizes}"
        )
    return int(sizes[0][0]), int(sizes[0][1])
