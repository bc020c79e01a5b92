"""Inputs that several families of cases share."""

import torch
from torch import Tensor


def boxes(count: int, height: int, width: int, least: float = 16, most: float = 600) -> Tensor:
    """[count, 4] boxes inside an image, each side uniform between `least` and `most` pixels."""
    image = torch.tensor([width, height])
    sides = torch.minimum(least + torch.rand(count, 2) * (most - least), image)
    corner = torch.rand(count, 2) * (image - sides)
    return torch.cat([corner, corner + sides], dim=1)
