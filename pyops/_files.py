"""Writing files so that nothing is lost, and reading weights so that nothing is run."""

import argparse
import contextlib
import itertools
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

#: The ending of a file or folder that is still being written.
PARTIAL = ".partial"


def partial_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Whenever the process dies, `path` has either all of its old content or all of the new."""
    partial = partial_beside(path)
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def numbered(folder: Path, name: str) -> Iterator[Path]:
    """Those of name-1, name-2 and so on that are not taken."""
    return (p for p in (folder / f"{name}-{n}" for n in itertools.count(1)) if not p.exists())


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
