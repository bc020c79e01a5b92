"""Each op in plain torch, sharing no code with the kernels: test oracles and benchmark peers.

They compute in the type of their first argument, and expect right arguments and finite boxes.
"""

from pyops.reference.paste_masks import paste_masks
from pyops.reference.roi_align import multiscale_roi_align, roi_align

__all__ = ["multiscale_roi_align", "paste_masks", "roi_align"]
