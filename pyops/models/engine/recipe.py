"""Everything that decides what a training run gives."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pyops.io.summary import Samples
from pyops.models import registry
from pyops.models.common.dataset import DatasetOptions
from pyops.models.common.model import Model
from pyops.models.common.task import TrainingData, without_augmentation
from pyops.models.engine.configuration import Files, unpacked

#: Of recipe.json and of checkpoints. Raise it with any change to either, or to a model's weights,
#: and upgrade the older forms in `Recipe.from_json` and `runs.read_checkpoint`.
FORMAT = 2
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


class RunSamples(NamedTuple):
    training: Samples[Any]
    validation: Samples[Any] | None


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
    validation: DatasetOptions | None = None
    #: In steps.
    validate_every: int | None = None
    #: The checkpoint from which the run took its first weights.
    init: str | None = None

    def create_model(self) -> Model:
        """As training starts it, which may download a backbone."""
        self.initialize(model := registry.create(self.model, **self.options))
        return model

    def create_blank_model(self, configuration: dict[str, Files] | None = None) -> Model:
        """With random weights and no download, for a checkpoint to be loaded into.

        `configuration` has the checkpoint's files, which replace the options that they came from.
        """
        blank = {key: value for key, value in _NO_WEIGHTS.items() if key in self.options}
        with unpacked(configuration or {}) as folders:
            return registry.create(self.model, **self.options | blank | folders)

    def initialize(self, model: Model) -> None:
        """Sets what the model takes from the training labels, such as its class weights."""
        if initialize := registry.lookup(self.model).task.initialize:
            initialize(self.task, model)

    def validation_data(self) -> TrainingData:
        """`task` without augmentation, and with the validation photos' proposals."""
        data = without_augmentation(self.task)
        if self.validation and self.validation.proposals:
            return dataclasses.replace(data, proposals=self.validation.proposals)
        return data

    def open_samples(self) -> RunSamples:
        training = self.task.samples(self.source)
        if not self.validation:
            return RunSamples(training, None)
        return RunSamples(training, self.validation_data().samples(self.validation))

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
            if version == 1:
                saved = saved | dict.fromkeys(["validation", "validate_every", "init"])
            fields = {field.name: saved[field.name] for field in dataclasses.fields(cls)}
            fields["task"] = registry.lookup(fields["model"]).task.data(**fields["task"])
            fields["source"] = DatasetOptions(**_upgraded(fields["source"], fields["task"]))
            if fields["validation"]:
                fields["validation"] = DatasetOptions(**fields["validation"])
            return cls(**fields)
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged: {error!r}") from None
