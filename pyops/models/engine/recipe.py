"""Everything that decides what a training run gives."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyops.models import registry
from pyops.models.common.dataset import DatasetOptions
from pyops.models.common.model import Model
from pyops.models.common.task import TrainingData

#: Of recipe.json and of checkpoints. Raise it with any change to either, or to a model's weights,
#: and upgrade the older forms in `Recipe.from_json` and `runs.read_checkpoint`.
FORMAT = 1
# With these options a model loads no weights.
_NO_WEIGHTS = {"pretrained": False, "weights": None}


def _upgraded(source: dict[str, Any], task: Any) -> dict[str, Any]:
    """A run from before there was `exif` goes on reading its labels as it did."""
    if "exif" in source:
        return source
    earlier: dict[str, Any] = {"exif": "apply", "crowds": "ignore"}
    if hasattr(task, "values"):  # A segmenter, whose names are settled.
        earlier["class_names"] = task.names if source.get("class_names") else []
    return source | earlier


@dataclass(frozen=True)
class Recipe:
    model: str
    options: dict[str, Any]
    task: TrainingData
    source: DatasetOptions
    steps: int = 1000
    #: Over all devices together.
    batch_size: int = 8
    learning_rate: float = 2e-3
    freeze_norm: bool = False
    precision: str = "32-true"
    seed: int = 0

    def create_model(self, *, fresh: bool) -> Model:
        """Unless it is `fresh`, a checkpoint is about to be loaded, so nothing is downloaded."""
        blank = {} if fresh else {k: v for k, v in _NO_WEIGHTS.items() if k in self.options}
        model = registry.create(self.model, **self.options | blank)
        if initialize := registry.lookup(self.model).task.initialize:
            initialize(self.task, model)
        return model

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, saved: Any, path: Path) -> "Recipe":
        version = saved.get("format") if isinstance(saved, dict) else None
        if not isinstance(version, int):
            raise ValueError(f"{path} was not written by `pyops train`")
        if version > FORMAT:
            raise ValueError(
                f"{path} has format {version}, and this pyops reads up to {FORMAT}. Upgrade pyops"
            )
        try:
            fields = {field.name: saved[field.name] for field in dataclasses.fields(cls)}
            fields["task"] = registry.lookup(fields["model"]).task.data(**fields["task"])
            fields["source"] = DatasetOptions(**_upgraded(fields["source"], fields["task"]))
            return cls(**fields)
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged: {error!r}") from None
