"""Loading transformers' models."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import logging


def from_pretrained(loader: Any, name: Path | str, **options: Any) -> Any:
    """From the Hugging Face hub or a folder. No code that comes with it is run."""
    verbosity = logging.get_verbosity()
    if hides_bar := logging.is_progress_bar_enabled() and not sys.stderr.isatty():
        logging.disable_progress_bar()
    logging.set_verbosity_error()  # It warns of spare weights in the published checkpoints.
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # The hub's client has many types of its own.
        reason = " ".join(str(error).split())[:400]
        raise ValueError(f"transformers could not load {str(name)!r}: {reason}") from error
    finally:
        logging.set_verbosity(verbosity)
        if hides_bar:
            logging.enable_progress_bar()


def model_from(loader: Any, name: Path | str, **options: Any) -> Any:
    """Refuses a checkpoint with missing weights, which transformers would draw at random."""
    model, report = from_pretrained(loader, name, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{name} does not hold a whole {type(model).__name__}: no {missing[0]}")
    return model.eval()


def preprocess(processor: Any, photos: list[Tensor], like: torch.nn.Module) -> Any:
    """A processor's batch for photos in [0, 1], ready for the model `like`."""
    weight = next(like.parameters())
    pixels = [(photo * 255).round().clamp(0, 255).byte() for photo in photos]
    batch = processor(images=pixels, input_data_format="channels_first", return_tensors="pt")
    return batch.to(weight.device, weight.dtype)
