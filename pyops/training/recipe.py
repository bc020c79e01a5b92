"""Everything that decides what a training run gives."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyops import models
from pyops.data.source import Source
from pyops.tasks import TASKS, Task

#: Of recipe.json and of checkpoints. A change to either, or to a model's weights, raises it, and
#: `Recipe.from_json` and `runs.read_checkpoint` then upgrade the older forms.
FORMAT = 1
# The options with which a model takes weights from nowhere else.
_BLANK = {"pretrained": False, "weights": None}


@dataclass(frozen=True)
class Recipe:
    model: str
    options: dict[str, Any]
    task: Task
    source: Source
    steps: int
    #: Over all devices together.
    batch_size: int
    learning_rate: float
    freeze_norm: bool
    precision: str
    seed: int

    def create_model(self, *, fresh: bool) -> models.Model:
        """Unless it is `fresh`, its weights are about to be loaded, so none are fetched."""
        blank = {key: own for key, own in _BLANK.items() if key in self.options and not fresh}
        model = models.create(self.model, **self.options | blank)
        self.task.adapt(model)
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
            fields["task"] = TASKS[models.model_class(fields["model"]).task](**fields["task"])
            fields["source"] = Source(**fields["source"])
            return cls(**fields)
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged: {error!r}") from None
