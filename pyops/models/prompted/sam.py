"""Segment Anything (Kirillov et al., 2023) and SAM 2 (Ravi et al., 2024), from transformers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torchvision.ops import clip_boxes_to_image

import pyops
from pyops.models.common.model import Detections, Detector, checked, checked_boxes
from pyops.models.prompted.hub import from_pretrained, model_from, preprocess
from pyops.ops._arguments import describe

_MODEL_CLASSES = {"sam": "SamModel", "sam2": "Sam2Model", "sam2_video": "Sam2Model"}
# Prompts that are decoded together, and the logit that stands for a pixel of a bool mask.
_BATCH, _MASK_LOGIT = 8, 10.0


class Embedding(NamedTuple):
    """An encoded photo, which any number of prompts can reuse."""

    features: Any
    #: The photo's (H, W), the same after resizing, and after padding.
    size: torch.Size
    resized: torch.Size
    padded: torch.Size


class Segments(NamedTuple):
    #: Bool, [N, H, W].
    masks: Tensor
    #: The IoU that the model predicts for each mask.
    scores: Tensor
    #: At the model's resolution. They can be the `masks` of the next prompts.
    logits: Tensor


class SAM(Detector):
    """`segment` answers prompts. `predict` segments each box of at least `min_score` that
    `detector` finds. `checkpoint` and `detector` are names on the Hugging Face hub, or folders.
    """

    def __init__(
        self,
        checkpoint: Path | str = "facebook/sam-vit-base",
        detector: Path | str = "facebook/detr-resnet-50",
        min_score: float = 0.05,
    ) -> None:
        super().__init__()
        family = from_pretrained(transformers.AutoConfig, checkpoint).model_type
        if family not in _MODEL_CLASSES:
            raise ValueError(f"checkpoint must be of SAM or SAM 2, and {checkpoint} is of {family}")
        self.net = model_from(getattr(transformers, _MODEL_CLASSES[family]), checkpoint)
        self.processor = from_pretrained(transformers.AutoImageProcessor, checkpoint)
        self.detector_name, self.min_score = detector, min_score
        self.detector: Any = None  # Loaded when it is first needed.
        id2label = from_pretrained(transformers.AutoConfig, detector).id2label
        # COCO's ids count from 1, and such a detector has a label 0 that it never gives.
        self.first_label = int(id2label.get(0) == "N/A")
        labels = range(self.first_label, max(id2label) + 1)
        self.names = [id2label.get(label, "").replace("N/A", "") for label in labels]

    @torch.no_grad()
    def embed(self, photo: Tensor) -> Embedding:
        batch = preprocess(self.processor, checked([photo]), self.net)
        padded = batch["pixel_values"].shape[2:]
        resized = batch.get("reshaped_input_sizes", [padded])[0]  # SAM 2 does not pad.
        features = self.net.get_image_embeddings(batch["pixel_values"])
        return Embedding(features, photo.shape[1:], torch.Size(map(int, resized)), padded)

    def _mask_prompts(self, embedding: Embedding, masks: Tensor) -> Tensor:
        """Masks or earlier logits, as logits at the model's resolution."""
        cells = tuple(side // 4 for side in embedding.padded)
        if masks.dim() == 3 and masks.is_floating_point() and masks.shape[1:] == cells:
            return masks
        if masks.dtype != torch.bool or masks.shape[1:] != embedding.size:
            raise ValueError(
                f"masks must be bool, each of shape {list(embedding.size)}, or earlier logits, "
                f"got {describe(masks)}"
            )
        height, width = [max(round(side / 4), 1) for side in embedding.resized]
        coverage = F.interpolate(masks[:, None].float(), (height, width), mode="area")[:, 0]
        return (2 * F.pad(coverage, (0, cells[1] - width, 0, cells[0] - height)) - 1) * _MASK_LOGIT

    @torch.no_grad()
    def segment(
        self,
        embedding: Embedding,
        *,
        points: Tensor | None = None,
        positive: Tensor | None = None,
        boxes: Tensor | None = None,
        masks: Tensor | None = None,
    ) -> Segments:
        """A mask for each of N prompts. Any of their parts may be left out, or given once for all.

        Args:
            points: [N, P, 2], as (x, y) in the photo's pixels.
            positive: [N, P]: whether each lies on the object. By default all do.
            boxes: [N, 4].
            masks: earlier ones: [N, H, W] bool, or their `logits`.
        """
        weight, prompts = next(self.net.parameters()), {}
        scale = (torch.tensor(embedding.resized) / torch.tensor(embedding.size)).flip(0)
        if points is not None:
            positive = torch.ones(points.shape[:2]) if positive is None else positive
            fits = positive.dim() == 2 and points.shape == (*positive.shape, 2)
            if not (fits and points.isfinite().all()):
                raise ValueError(
                    "points must be finite and [N, P, 2], and positive [N, P], "
                    f"got {describe(points)} and {describe(positive)}"
                )
            height, width = embedding.size
            if ((points < 0) | (points > points.new_tensor([width, height]))).any():
                raise ValueError(f"points must lie on the photo, which is {width} x {height}")
            prompts["input_points"] = (points.cpu() * scale).to(weight)
            prompts["input_labels"] = (positive > 0).long().to(weight.device)
        if boxes is not None:
            (boxes,) = checked_boxes([boxes], 1)
            prompts["input_boxes"] = (boxes.cpu() * scale.repeat(2)).to(weight)
        if masks is not None:
            prompts["input_masks"] = self._mask_prompts(embedding, masks).to(weight)
        counts = {len(tensor) for tensor in prompts.values()}
        if not counts or len(counts - {1}) > 1:
            raise ValueError(
                f"segment needs points, boxes or masks, for one N, got {sorted(counts)}"
            )
        count = min(counts - {1}, default=1)
        prompts = {name: x.expand(count, *x.shape[1:]) for name, x in prompts.items()}

        logits, scores = self._decode(embedding, prompts, count)
        steps: dict[str, Any] = {"padded_size": embedding.padded, "input_size": embedding.resized}
        steps = steps if isinstance(self.net, transformers.SamModel) else {}
        return Segments(pyops.resize_masks(logits, embedding.size, **steps), scores, logits)

    def _decode(self, embedding: Embedding, prompts: dict[str, Tensor], count: int) -> list[Tensor]:
        # One point may mean a part or the whole, so the best of three answers is taken.
        has_only_points = prompts.keys() == {"input_points", "input_labels"}
        is_ambiguous = has_only_points and prompts["input_points"].shape[1] == 1
        # Transformers has one earlier mask for all the prompts of a call.
        step, weight = 1 if "input_masks" in prompts else _BATCH, next(self.net.parameters())
        logits = weight.new_empty(count, *[side // 4 for side in embedding.padded])
        scores = weight.new_empty(count)
        for first in range(0, count, step):
            batch = {name: tensor[None, first : first + step] for name, tensor in prompts.items()}
            answer = self.net(
                image_embeddings=embedding.features, multimask_output=is_ambiguous, **batch
            )
            scores[first : first + step], best = answer.iou_scores[0].max(dim=1)
            logits[first : first + step] = answer.pred_masks[0, range(len(best)), best]
        return [logits, scores.clamp(0, 1)]

    @torch.no_grad()
    def detect(self, photo: Tensor) -> Detections:
        """The detector's boxes alone."""
        if self.detector is None:
            network = model_from(transformers.AutoModelForObjectDetection, self.detector_name)
            processor = from_pretrained(transformers.AutoImageProcessor, self.detector_name)
            self.detector, self.detector_processor = network.to(self.net.device), processor
        processor, size = self.detector_processor, photo.shape[1:]
        outputs = self.detector(**preprocess(processor, checked([photo]), self.detector))
        (found,) = processor.post_process_object_detection(outputs, self.min_score, [size])
        found["boxes"] = clip_boxes_to_image(found["boxes"], size)
        found["labels"] = found["labels"] + 1 - self.first_label
        return {key: column[found["labels"] > 0] for key, column in found.items()}

    def predict(self, photos: Sequence[Tensor]) -> list[Detections]:
        results = []
        for photo in photos:
            found: Detections = self.detect(photo) | {"masks": []}
            if len(found["boxes"]):
                embedding = self.embed(photo)
                for batch in found["boxes"].split(_BATCH):
                    found["masks"] += pyops.encode_rle(self.segment(embedding, boxes=batch).masks)
            results.append(found)
        return results
