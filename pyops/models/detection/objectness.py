"""Objectness (Alexe, Deselaers and Ferrari, 2012): four cues of a window, joined by naive Bayes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.quasirandom import SobolEngine
from torchvision.models.detection.transform import resize_boxes
from torchvision.ops import box_area, box_iou

import pyops
from pyops.models.common.model import Example, Fitted, at_least, checked, checked_boxes
from pyops.models.common.opencv import reduced
from pyops.models.detection import objectness_cues as cues
from pyops.models.detection.proposers import Proposer

_BINS, _TRAINING_WINDOWS = 32, 10_000
# The IoU from which a window covers an object, and that above which NMS drops a window.
_COVERS, _NMS_IOU = 0.5, 0.5
# The smallest window's side as a share of the photo's, and the largest ratio of a window's sides.
_MIN_SCALE, _MAX_ASPECT = 1 / 32, 4


class _Cue(NamedTuple):
    measure: Callable[[np.ndarray, np.ndarray, Sequence[float]], np.ndarray]
    #: The values of its parameter from which `fit` chooses.
    choices: tuple[float, ...]
    #: Between the bins of its histograms. Checkpoints depend on them.
    bin_edges: np.ndarray

    def bins(self, image: np.ndarray, windows: Tensor, settings: Sequence[float]) -> Tensor:
        """[settings, windows]."""
        values = self.measure(image, windows.numpy(), settings)
        return torch.from_numpy(np.digitize(values, self.bin_edges))


_EVEN_EDGES = np.arange(1, _BINS) / _BINS
CUES = (
    _Cue(cues.multiscale_saliency, (0.1, 0.25, 0.4), np.geomspace(1e-5, 0.5, _BINS - 1)),
    _Cue(cues.colour_contrast, (1.25, 1.5, 2, 3), _EVEN_EDGES),
    _Cue(cues.edge_density, (0.875, 0.75, 0.625, 0.5), np.geomspace(0.02, 8, _BINS - 1)),
    _Cue(cues.superpixel_straddling, (100, 300, 900), _EVEN_EDGES),
)


def _as_image(photo: Tensor) -> np.ndarray:
    if not photo.isfinite().all():
        raise ValueError("a photo's pixels must be finite")
    return photo.detach().clamp(0, 1).permute(1, 2, 0).contiguous().double().numpy()


def _on_pixels(boxes: Tensor, size: Sequence[int]) -> Tensor:
    """The nearest windows of whole pixels that lie in the photo, and hold at least one pixel."""
    extent = torch.tensor([size[1], size[0]])
    first = boxes[:, :2].round().clamp(min=0).minimum(extent - 1)
    last = boxes[:, 2:].round().maximum(first + 1).minimum(extent)
    return torch.cat([first, last], dim=1).long()


def sample_windows(size: Sequence[int], count: int, seed: int) -> Tensor:
    """Spread evenly over position, log scale and log aspect ratio, and clipped to the photo."""
    x, y, scale, aspect = SobolEngine(4, scramble=True, seed=seed).draw(count, dtype=torch.double).T
    side = math.sqrt(size[0] * size[1]) * _MIN_SCALE**scale
    stretch = _MAX_ASPECT ** (aspect - 0.5)
    centres = torch.stack([x * size[1], y * size[0]], dim=1)
    reach = torch.stack([side * stretch, side / stretch], dim=1) / 2
    return _on_pixels(torch.cat([centres - reach, centres + reach], dim=1), size)


def label_windows(windows: Tensor, objects: Tensor, crowds: Tensor) -> tuple[Tensor, Tensor]:
    """The windows to learn from, and whether each covers an object.

    A window that lies mostly on a crowd may cover an unlabelled object, so it is no negative.
    """
    boxes = windows.float()
    is_object, is_on_crowd = torch.zeros(2, len(windows), dtype=torch.bool)
    for some_objects in objects.split(64):  # This bounds the table of IoUs.
        is_object |= (box_iou(boxes, some_objects) >= _COVERS).any(dim=1)
    for crowd in crowds:
        shared = boxes.clamp(crowd[:2].repeat(2), crowd[2:].repeat(2))
        is_on_crowd |= box_area(shared) > box_area(boxes) / 2
    is_kept = is_object | ~is_on_crowd
    return windows[is_kept], is_object[is_kept]


def log_likelihood_ratios(counts: Tensor) -> Tensor:
    """log p(bin | object) / p(bin | background), from [..., 2, bins] counts, background first.

    Both likelihoods get the weight of one object window added, so that an empty bin says nothing.
    """
    totals = counts.sum(dim=-1, keepdim=True).double()
    background, objects = (counts / totals + 1 / totals[..., 1:, :]).log().unbind(dim=-2)
    return objects - background


class Objectness(Fitted, Proposer):
    """It scores `windows` windows of a photo, and keeps the `most` best that survive NMS.

    A score is the posterior probability that the window covers an object.
    """

    #: Each cue's parameter, [4], and the log likelihood ratio of each of its bins, [4, bins].
    settings: Tensor
    log_ratios: Tensor
    prior_log_odds: Tensor

    def __init__(self, size: int = 320, most: int = 1000, windows: int = 30_000) -> None:
        super().__init__(size, most)
        at_least(1, windows=windows)
        self.num_windows = windows
        self.register_buffer("settings", torch.zeros(0))
        self.register_buffer("log_ratios", torch.zeros(0))
        self.register_buffer("prior_log_odds", torch.zeros(()))

    def _count(self, examples: Sequence[Example], seed: int) -> list[Tensor]:
        """For each cue, [choices, 2, bins]: the histograms of background and of object windows."""
        counts = [torch.zeros(len(cue.choices), 2, _BINS, dtype=torch.int64) for cue in CUES]
        for number, example in enumerate(examples):
            (photo,) = checked([example["photo"]])
            small = reduced(photo, self.size)
            boxes = [example["boxes"], example.get("crowds", torch.zeros(0, 4))]
            objects, crowds = [
                resize_boxes(item.cpu(), photo.shape[1:], small.shape[1:])
                for item in checked_boxes(boxes, 2)
            ]
            windows = sample_windows(small.shape[1:], _TRAINING_WINDOWS, seed + number)
            windows, is_object = label_windows(windows, objects, crowds)
            image = _as_image(small)
            for cue, histograms in zip(CUES, counts, strict=True):
                cells = cue.bins(image, windows, cue.choices) + _BINS * is_object.long()
                histograms.flatten(1).scatter_add_(1, cells, torch.ones_like(cells))
        return counts

    def fit(self, examples: Sequence[Example], seed: int) -> None:
        """Each cue takes the parameter under which the object windows are the most probable."""
        counts = self._count(examples, seed)
        num_background, num_objects = counts[0][0].sum(dim=1).tolist()
        if not (num_background and num_objects):
            raise ValueError(
                f"{num_objects} windows cover an object and {num_background} do not, and some of "
                "each are needed. An object's sides must be about 1/40 of its photo's or more"
            )
        prior_log_odds, settings, log_ratios = math.log(num_objects / num_background), [], []
        for cue, histograms in zip(CUES, counts, strict=True):
            ratios = log_likelihood_ratios(histograms)
            log_posteriors = F.logsigmoid(ratios + prior_log_odds)
            best = int((histograms[:, 1] * log_posteriors).sum(dim=1).argmax())
            settings.append(cue.choices[best])
            log_ratios.append(ratios[best])
        self.settings, self.log_ratios = torch.tensor(settings), torch.stack(log_ratios).float()
        self.prior_log_odds.fill_(prior_log_odds)

    def _log_odds(self, photo: Tensor, windows: Tensor) -> Tensor:
        self.require_fitted()
        image, total = _as_image(photo), self.prior_log_odds.cpu()
        fitted = zip(CUES, self.settings.tolist(), self.log_ratios.cpu(), strict=True)
        for cue, setting, ratios in fitted:
            total = total + ratios[cue.bins(image, windows, [setting])[0]]
        return total

    def score(self, photo: Tensor, boxes: Tensor) -> Tensor:
        """The objectness of [N, 4] boxes, as (x1, y1, x2, y2) in the pixels of a [3, H, W] photo.

        Each box is clipped to the photo.
        """
        (photo,), (boxes,) = checked([photo]), checked_boxes([boxes], 1)
        if wrong := boxes[(boxes[:, 2:] < boxes[:, :2]).any(dim=1)].tolist():
            raise ValueError(f"a box must have x1 <= x2 and y1 <= y2, got {wrong[0]}")
        small = reduced(photo, self.size)
        boxes = resize_boxes(boxes.detach().cpu(), photo.shape[1:], small.shape[1:])
        return self._log_odds(small, _on_pixels(boxes, small.shape[1:])).sigmoid()

    def propose(self, photo: Tensor) -> tuple[Tensor, Tensor]:
        windows = sample_windows(photo.shape[1:], self.num_windows, seed=0)
        boxes, log_odds = windows.float(), self._log_odds(photo, windows)
        kept = pyops.nms(boxes, log_odds, _NMS_IOU, max_output=self.max_proposals)
        return boxes[kept], log_odds[kept].sigmoid()
