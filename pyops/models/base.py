"""What the trainer and the commands ask of a model."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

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


class Loss(NamedTuple):
    """A mean in two parts, so that several devices can share one denominator."""

    total: Tensor
    weight: Tensor

    @classmethod
    def of_mean(cls, mean: Tensor, count: int) -> Self:
        return cls(mean * count, mean.new_tensor(count))

    def mean(self) -> Tensor:
        return self.total / self.weight.clamp(min=1e-12)


class Model(nn.Module):
    #: The name of the task in `pyops.tasks` that feeds and scores it.
    task: ClassVar[str]
    backbone: nn.Module
    #: Whether it can predict as it was made, with no training.
    is_ready = False
    #: Whether some options make it ready.
    may_be_ready: ClassVar[bool] = False
    #: Whether `predict` and the training examples have boxes to choose from, as "proposals".
    takes_proposals: ClassVar[bool] = False
    #: Adds to one example, in the data loader's process.
    prepare: Callable[[Example], Example] | None = None

    def pretrained_parameters(self) -> Iterator[nn.Parameter]:
        """These learn more slowly."""
        return self.backbone.parameters()

    def placed(self, device: torch.device | str) -> Self:
        """Where it is to run, if the user has chosen `device`."""
        return self.to(device)

    def loss(self, batch: Any) -> Loss:
        raise NotImplementedError

    def predict(self, photos: Any, *args: Any) -> Any:
        raise NotImplementedError


class Fitted(Model):
    """A model that is fitted in one go, on the CPU, and keeps what it has learnt in buffers."""

    def fit(self, examples: Sequence[Example], seed: int) -> None:
        """`examples` may be gone through several times."""
        raise NotImplementedError

    def require_fitted(self) -> None:
        if any(buffer.numel() == 0 for buffer in self.buffers(recurse=False)):
            raise ValueError(f"{type(self).__name__} has not been fitted. See `pyops train`")

    def placed(self, device: torch.device | str) -> Self:
        return self

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        for name, buffer in self.named_buffers(recurse=False):
            if buffer.numel() == 0 and isinstance(saved := state.get(prefix + name), Tensor):
                buffer.resize_(saved.shape)  # The data settled its shape.
        super()._load_from_state_dict(state, prefix, *args)


def one_of(name: str, value: Any, *choices: Any) -> Any:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def at_least(least: float, **options: float) -> None:
    for name, value in options.items():
        if not least <= value < float("inf"):
            raise ValueError(f"{name} must be at least {least}, got {value}")


def checked(photos: Sequence[Tensor]) -> list[Tensor]:
    """For the models that take photos of any size."""
    for photo in photos:
        is_photo = isinstance(photo, Tensor) and photo.dim() == 3 and photo.is_floating_point()
        if not (is_photo and photo.shape[0] == 3 and photo.numel()):
            raise ValueError(
                f"photos must be a list of floating [3, H, W] tensors, got one of {describe(photo)}"
            )
    return list(photos)


def checked_boxes(boxes: Sequence[Tensor], count: int) -> list[Tensor]:
    """Those of each of `count` photos."""
    if len(boxes) != count:
        raise ValueError(f"each of {count} photos must have boxes, and {len(boxes)} have")
    for own in boxes:
        if not (isinstance(own, Tensor) and own.shape[1:] == (4,) and own.isfinite().all()):
            raise ValueError(f"a photo's boxes must be finite and [N, 4], got {describe(own)}")
    return [own.float() for own in boxes]


class Detector(Model):
    """`predict` takes a list of photos of any size, and gives a list of `Detections`.

    `loss` takes a list of examples, each with a "photo", its "boxes" as (x1, y1, x2, y2), and
    their "labels". Labels count from 1.
    """

    task = "detection"
    #: If it is ready: the name of each label, or "" for a label that it never gives.
    names: Sequence[str] = ()


class Segmenter(Model):
    """`forward` gives logits at a lower resolution, which are resized inside the ops alone."""

    task = "segmentation"
    class_weights: Tensor

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        if num_classes < 2:
            raise ValueError(f"num_classes must be at least 2, got {num_classes}")
        self.register_buffer("class_weights", torch.ones(num_classes))

    def loss(self, batch: Example) -> Loss:
        """The batch has "labels", [N, H, W], and may have a "weight" to add for each pixel."""
        labels = batch["labels"]
        weight = (self.class_weights[labels] + batch.get("weight", 0)) * (labels != IGNORED)
        total = pyops.upsample_cross_entropy(
            self(batch["photo"]), labels, ignore_index=IGNORED, reduction="sum", pixel_weight=weight
        )
        return Loss(total, weight.sum())

    def predict(self, photos: Tensor, size: tuple[int, int] | None = None) -> Tensor:
        """Each pixel's class, at `size` or else at the photos' own."""
        return pyops.upsample_argmax(self(photos), size or photos.shape[2:])
