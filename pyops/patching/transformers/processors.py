"""What the swaps of image processors share."""

from typing import Any

import torch

#: Most come in two classes, for two ways of resizing: the suffixes of the file and of the class.
BACKENDS = [("", ""), ("_pil", "Pil")]


def integers(size: Any) -> list[int]:
    """From a list, an array or a tensor."""
    return torch.as_tensor(size).tolist()
