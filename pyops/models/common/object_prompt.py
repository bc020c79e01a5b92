"""What a user says about one object that is to be followed through a video."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pyops.io.images import Size
from pyops.ops._arguments import describe

Coordinates = Sequence[float]


def require_inside(
    points: Sequence[Coordinates], boxes: Sequence[Coordinates], size: Size, name: object
) -> None:
    """Each point, and a part of each box, must lie on the picture that is called `name`."""
    height, width = size
    where = f"lies outside {name}, which is {width} x {height}"
    for x, y in points:
        if not (0 <= x <= width and 0 <= y <= height):
            raise ValueError(f"the point {x:g},{y:g} {where}")
    for x1, y1, x2, y2 in boxes:
        if x2 <= 0 or y2 <= 0 or x1 >= width or y1 >= height:
            raise ValueError(f"the box {x1:g},{y1:g},{x2:g},{y2:g} {where}")


def _are_numbers(given: Coordinates, count: int) -> bool:
    try:
        return len(given) == count and all(map(math.isfinite, given))
    except (TypeError, ValueError):
        return False


@dataclass(frozen=True)
class ObjectPrompt:
    """Marks an object on one frame of a video, with a box, points or both, or else with a mask.

    Args:
        box: The object's box, as (x1, y1, x2, y2) in the frame's pixels.
        points: Points on the object, each (x, y).
        negative_points: Points beside the object, each (x, y).
        mask: The object's mask, bool `[H, W]`, of the frame's size.

    Raises:
        ValueError: If there is no box, point or mask, or a mask comes with a box or points. Also if
            a coordinate is not finite, or the box has no area.
    """

    box: Coordinates | None = None
    points: Sequence[Coordinates] = ()
    negative_points: Sequence[Coordinates] = ()
    mask: Tensor | None = None

    def __post_init__(self) -> None:
        box, points = self.box, [*self.points, *self.negative_points]
        if box is not None and not (_are_numbers(box, 4) and box[0] < box[2] and box[1] < box[3]):
            raise ValueError(f"box must be (x1, y1, x2, y2), with x1 < x2 and y1 < y2, got {box}")
        if not all(_are_numbers(point, 2) for point in points):
            raise ValueError(f"points must be a list of (x, y) in finite numbers, got {points}")
        if self.mask is None and box is None and len(self.points) == 0:
            raise ValueError("an object needs a box, a point on it, or a mask")
        if self.mask is not None and (box is not None or points):
            raise ValueError("an object with a mask takes no box or points")

    def require_on(self, size: Size, name: object = "the frame") -> None:
        """Checks that the prompt fits a frame.

        Args:
            size: The frame's (H, W).
            name: What the error message calls the frame.

        Raises:
            ValueError: If a point or the whole box is off the frame, or the mask is not bool and of
                its size.
        """
        boxes = [] if self.box is None else [self.box]
        require_inside([*self.points, *self.negative_points], boxes, size, name)
        mask = self.mask
        fits = isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape == size
        if mask is not None and not fits:
            raise ValueError(
                f"the mask must be bool and of shape {list(size)}, as {name} is, "
                f"got {describe(mask)}"
            )
