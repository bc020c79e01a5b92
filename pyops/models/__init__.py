"""Thin reference models that show the ops at work. Photos are RGB in [0, 1], channels first."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pyops.models.common.model import Model
from pyops.models.common.object_prompt import ObjectPrompt
from pyops.models.registry import available, create, ready, require_extra

if TYPE_CHECKING:
    from pyops.models.engine.evaluation import evaluate
    from pyops.models.engine.prediction import predict
    from pyops.models.engine.runs import load
    from pyops.models.engine.training import train

__all__ = [
    "Model",
    "ObjectPrompt",
    "available",
    "create",
    "evaluate",
    "load",
    "predict",
    "ready",
    "train",
]

_ENGINE = {"train": "training", "evaluate": "evaluation", "predict": "prediction", "load": "runs"}


def __getattr__(name: str) -> Any:
    """Imports the engine on first use, because it needs the `models` extra."""
    if name not in _ENGINE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_extra()
    return getattr(import_module(f"{__name__}.engine.{_ENGINE[name]}"), name)
