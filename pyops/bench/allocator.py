"""Gives the peers huge pages too, so that the comparison is fair.

Pyops' CPU kernels ask Linux for huge pages for their results. Torch does so only on request, and
without them much of a peer's time goes on page faults.
"""

import os
from pathlib import Path

import torch

_MAPPINGS = Path("/proc/self/smaps")
_PROBE_BYTES = 64 << 20


def give_torch_huge_pages() -> None:
    """Call this before any tensor exists. Torch reads the setting once, at its first allocation."""
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"


def torch_has_huge_pages() -> bool | None:
    """Whether torch asks for huge pages in this process, or None where the system has none."""
    if not Path("/sys/kernel/mm/transparent_hugepage").exists():
        return None
    probe = torch.empty(_PROBE_BYTES, dtype=torch.uint8, device="cpu")
    address = probe.data_ptr() + _PROBE_BYTES // 2
    holds_probe = False
    for line in _MAPPINGS.read_text(errors="replace").splitlines():
        first, *rest = line.split()
        if not first.endswith(":"):  # A mapping's first line has its address range.
            begin, end = (int(bound, 16) for bound in first.split("-"))
            holds_probe = begin <= address < end
        elif holds_probe and first == "VmFlags:":
            return "hg" in rest
    return False
