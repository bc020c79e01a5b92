"""Photos as OpenCV and scikit-image take them."""

from typing import Any

import cv2
import numpy as np
from torch import Tensor

from pyops.models.common.crops import View


def reduced(photo: Tensor, longest: int) -> Tensor:
    """On the CPU, and scaled down if it is larger than `longest`."""
    return View.whole(photo.shape[1:], longest).photo(photo.cpu().float())


def bgr(photo: Tensor) -> np.ndarray:
    return cv2.merge([cv2.convertScaleAbs(plane, alpha=255) for plane in photo.numpy()[::-1]])


def contrib(name: str) -> Any:
    """A part of OpenCV that its plain packages lack."""
    if not hasattr(cv2, name):
        raise ModuleNotFoundError(
            f"this OpenCV has no {name}. Its packages overwrite each other: uninstall them all, "
            "and install opencv-contrib-python-headless or opencv-contrib-python"
        )
    return getattr(cv2, name)
