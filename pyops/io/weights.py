"""Reading weights so that nothing in the file is run."""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present


def load_weights(path: Path) -> Any:
    """What `torch.save` wrote, if that is only tensors and plain values; otherwise None."""
    try:
        # Torchvision's training script keeps its options beside the weights.
        with path.open("rb") as file, torch.serialization.safe_globals([argparse.Namespace]):
            try:
                return torch.load(file, map_location="cpu", weights_only=True)
            except Exception:  # The unpickler raises almost any type on a file that is not whole.
                return None
    except OSError as error:
        raise ValueError(f"{path} could not be read: {error}") from None


def read_state_dict(path: Path) -> dict[str, torch.Tensor]:
    """A saved `state_dict`, alone or inside a training checkpoint."""
    saved = load_weights(path)
    if isinstance(saved, dict):
        saved = saved.get("model", saved.get("state_dict", saved))
    if not isinstance(saved, dict) or not all(isinstance(key, str) for key in saved):
        raise ValueError(
            f"{path} is not a whole file of weights from torch.save(model.state_dict(), path)"
        )
    for wrapper in ("_orig_mod.", "module.", "_orig_mod."):
        consume_prefix_in_state_dict_if_present(saved, wrapper)
    return saved
