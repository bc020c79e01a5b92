"""What the trainer and the commands ask of a model."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

import pyops
from pyops.ops._arguments import describe

#: One training example, or a batch of them. "photo" is always there.
Example = dict[str, Tensor]
#: One photo's "boxes", "labels" and "scores", and perhaps "keypoints", and "masks" as COCO RLE.
Detections = dict[str, Any]
#: The class of a pixel that is not counted.
IGNORED = -1
#: A photo's sides must be multiples of this, the backbones' coarsest stride.
STRIDE = 32
BACKBONE = "resnet18.a1_in1k"
#: The share of the learning rate that a backbone gets.
BACKBONE_RATE = 0.3


class Loss(NamedTuple):
    """A weighted mean as numerator and denominator, so that devices can sum each separately."""

    total: Tensor
    weight: Tensor

    @classmethod
    def of_mean(cls, mean: Tensor, count: int) -> Self:
        return cls(mean * count, mean.new_tensor(count))

    def mean(self) -> Tensor:
        return self.total / self.weight.clamp(min=1e-12)


class RateGroup(NamedTuple):
    """Parameters, and the share of the learning rate that they get."""

    parameters: list[nn.Parameter]
    share: float


class Model(nn.Module):
    """The base class of the reference models: a `torch.nn.Module` with `loss` and `predict`.

    Photos are floating RGB tensors from 0 to 1, with the channels first.
    """

    backbone: nn.Module
    #: Adds targets to an example. It runs in the data loader's workers.
    prepare: Callable[[Example], Example] | None = None
    #: Makes the batch that `loss` takes from a list of examples.
    collate: Callable[[list[Example]], Any] = staticmethod(default_collate)

    @property
    def device(self) -> torch.device:
        """The device of the model's weights."""
        return next(itertools.chain(self.parameters(), self.buffers(), [torch.empty(0)])).device

    def pretrained_parameters(self) -> Iterator[nn.Parameter]:
        """The parameters that training does not start at random."""
        return self.backbone.parameters()

    def rate_groups(self) -> list[RateGroup]:
        """The parameters that get a lower learning rate."""
        return [RateGroup(list(self.pretrained_parameters()), BACKBONE_RATE)]

    def save_configuration(self, folder: Path) -> None:
        """Writes the files besides weights that the model is built from, such as a tokenizer's.

        Args:
            folder: Where they go, in a subfolder named after the option that can load them again.
        """

    def loss(self, batch: Any) -> Loss:
        """Computes the training loss.

        Args:
            batch: A batch of training examples. Its form depends on the model's task.

        Returns:
            A named tuple of the summed loss, `total`, and its `weight`. Its `mean()` is the scalar
            to differentiate.
        """
        raise NotImplementedError

    def predict(self, photos: Any, *args: Any) -> Any:
        """Runs the model for inference.

        Args:
            photos: A batch, `[N, 3, H, W]`, or for a detector a list of `[3, H, W]` photos.
            *args: What else the task needs, such as boxes or prompts.

        Returns:
            The task's result, such as label maps or a dict of detections for each photo.
        """
        raise NotImplementedError


class Fitted(Model):
    """A model that is fitted in one go, on the CPU, and keeps what it has learnt in buffers."""

    def fit(self, examples: Sequence[Example], seed: int) -> None:
        """It may iterate over `examples` several times."""
        raise NotImplementedError

    def require_fitted(self) -> None:
        if any(buffer.numel() == 0 for buffer in self.buffers(recurse=False)):
            raise ValueError(f"{type(self).__name__} has not been fitted. See `pyops train`")

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        for name, buffer in self.named_buffers(recurse=False):
            if buffer.numel() == 0 and isinstance(saved := state.get(prefix + name), Tensor):
                buffer.resize_(saved.shape)  # Its shape depends on the training data.
        super()._load_from_state_dict(state, prefix, *args)


def one_of(name: str, value: Any, *choices: Any) -> Any:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def at_least(minimum: float, **options: float) -> None:
    for name, value in options.items():
        if not minimum <= value < float("inf"):
            raise ValueError(f"{name} must be at least {minimum}, got {value}")


def checked(photos: Sequence[Tensor]) -> list[Tensor]:
    """Checks a list of photos, which may differ in size."""
    for photo in photos:
        is_photo = isinstance(photo, Tensor) and photo.dim() == 3 and photo.is_floating_point()
        if not (is_photo and photo.shape[0] == 3 and photo.numel()):
            raise ValueError(
                f"photos must be a list of floating [3, H, W] tensors, got one of {describe(photo)}"
            )
    return list(photos)


def checked_boxes(boxes: Sequence[Tensor], count: int) -> list[Tensor]:
    """Checks that there is an [N, 4] tensor for each of `count` photos."""
    if len(boxes) != count:
        raise ValueError(f"each of {count} photos must have boxes, and {len(boxes)} have")
    for item in boxes:
        if not (isinstance(item, Tensor) and item.shape[1:] == (4,) and item.isfinite().all()):
            raise ValueError(f"a photo's boxes must be finite and [N, 4], got {describe(item)}")
    return [item.float() for item in boxes]


class Detector(Model):
    """`predict` takes a list of photos of any size, and gives a list of `Detections`.

    `loss` takes a list of examples, each with a "photo", its "boxes" as (x1, y1, x2, y2), and
    their "labels". Labels count from 1.
    """

    collate = list
    #: With pretrained weights: the name of each label, or "" for an unused label.
    names: Sequence[str] = ()


class Segmenter(Model):
    """`forward` gives logits at a lower resolution, which are resized inside the ops alone."""

    class_weights: Tensor

    def __init__(self, num_classes: int, loss: str = "cross_entropy") -> None:
        super().__init__()
        at_least(2, num_classes=num_classes)
        self.loss_name = one_of("loss", loss, "cross_entropy", "focal", "dice", "dice_ce")
        self.register_buffer("class_weights", torch.ones(num_classes))

    def loss(self, batch: Example) -> Loss:
        """The batch has "labels", [N, H, W], and may have a "weight" to add for each pixel."""
        logits, labels = self(batch["photo"]), batch["labels"]
        if self.loss_name in ("dice", "dice_ce"):
            added = 1.0 if self.loss_name == "dice_ce" else 0.0
            dice = pyops.dice_loss(logits, labels, ignore_index=IGNORED, cross_entropy=added)
            return Loss.of_mean(dice, len(labels))
        weight = (self.class_weights[labels] + batch.get("weight", 0)) * (labels != IGNORED)
        total = pyops.upsample_cross_entropy(
            logits,
            labels,
            ignore_index=IGNORED,
            reduction="sum",
            pixel_weight=weight,
            gamma=2.0 if self.loss_name == "focal" else 0.0,
        )
        return Loss(total, weight.sum())

    def predict(self, photos: Tensor, size: tuple[int, int] | None = None) -> Tensor:
        """Each pixel's class, at `size` or else at the photos' size."""
        return pyops.upsample_argmax(self(photos), size or photos.shape[2:])
