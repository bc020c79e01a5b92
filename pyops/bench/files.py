"""Reading the photo and weights that a user gives to the benchmark."""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

# Each of a detector's 100 float masks is as large as the photo, and the stock model holds them
# twice. The network itself sees no more than 1333 pixels a side.
LONGEST_SIDE = 2048


def read_photo(path: Path) -> Tensor:
    """Upright RGB in [0, 1], as [3, H, W], scaled down to LONGEST_SIDE if it is larger."""
    try:
        with Image.open(path) as stored:
            photo = ImageOps.exif_transpose(stored)
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} could not be read as a photo: {error}") from None
    if photo.mode in ("I", "F"):
        raise ValueError(f"{path} has 32-bit pixels of unknown range. Save it with 8 or 16 bits")
    if photo.mode.startswith("I;16"):  # Pillow's conversion would clip these at 255.
        photo = Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
    photo = photo.convert("RGB")
    photo.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    return torch.from_numpy(np.asarray(photo) / np.float32(255)).permute(2, 0, 1).contiguous()


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """A saved `state_dict`, alone or inside a training checkpoint. No code in the file is run."""
    try:
        # Torchvision's training script keeps its options beside the weights.
        with torch.serialization.safe_globals([argparse.Namespace]):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise ValueError(f"{path} could not be read: {error}") from None
    except Exception:  # The unpickler raises almost any type on a file that is not a pickle.
        saved = None
    if isinstance(saved, dict):
        saved = saved.get("model", saved.get("state_dict", saved))
    if not isinstance(saved, dict) or not all(isinstance(key, str) for key in saved):
        raise ValueError(
            f"{path} is not a whole file of weights from torch.save(model.state_dict(), path)"
        )
    for wrapper in ("_orig_mod.", "module.", "_orig_mod."):
        consume_prefix_in_state_dict_if_present(saved, wrapper)
    return saved
