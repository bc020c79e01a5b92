"""COCO's average precision, and the areas and volumes of Hariharan et al. (2014)."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from pyops._collector import collector_paused
from pyops._extras import require
from pyops.coco import to_coco
from pyops.metrics._base import BaseMetric


class AveragePrecision(BaseMetric):
    """COCO's average precision of a detector, against a COCO annotation file.

    Only the images that `update` was given are scored. An image that comes twice, as
    `DistributedSampler`'s padding makes it, counts once. It needs the `models` extra.

    Args:
        ground_truth: The path of the annotation file.
        iou_type: What is scored: `"bbox"`, `"segm"` or `"keypoints"`.
        category_ids: Each label's category in the file, as a list or a dict. By default the labels
            are the category ids.
        max_detections: How many detections count for each image and category. The default is
            COCO's: 100, or 20 for keypoints.
        areas: Whether to add the areas and volumes of Hariharan et al. (2014) to the result.
        **kwargs: The options of `torchmetrics.Metric`.

    Raises:
        ValueError: If the file is not valid COCO for `iou_type`, or `max_detections` is below 1.
    """

    higher_is_better = True

    #: Lines of JSON, as bytes, which is a form that ranks can exchange.
    lines: list[Tensor]

    def __init__(
        self,
        ground_truth: Path | str,
        iou_type: str = "bbox",
        *,
        category_ids: Sequence[int] | Mapping[int, int] | None = None,
        max_detections: int | None = None,
        areas: bool = False,
        **kwargs: Any,
    ) -> None:
        if category_ids is not None and hasattr(category_ids, "tolist"):
            category_ids = category_ids.tolist()
        # The records do not depend on `iou_type`, so in a collection "bbox" and "segm" share them.
        super().__init__((str(ground_truth), category_ids), **kwargs)
        require("models", "hotcoco")
        from pyops.io.classes import with_aliases
        from pyops.io.coco import field_of, read_coco

        field = field_of(iou_type)
        if max_detections is not None and max_detections < 1:
            raise ValueError(f"max_detections must be at least 1, got {max_detections}")
        self.truth = read_coco(Path(ground_truth), [field])
        self.iou_type, self.areas = iou_type, areas
        self.category_ids, self.max_detections = category_ids, max_detections
        self._known = with_aliases({image.id: image.id for image in self.truth.images})
        self.add_state("lines", [], dist_reduce_fx="cat")

    def update(
        self, outputs: Sequence[Mapping[str, Any]], image_ids: Sequence[Any] | Tensor
    ) -> None:
        """Adds the detections of a batch of images.

        Args:
            outputs: One dict for each image, as [`pyops.to_coco`][] takes them.
            image_ids: Each image's id in the annotation file.

        Raises:
            ValueError: If the file has no image with one of these ids.
        """
        ids = [key.item() if hasattr(key, "item") else key for key in image_ids]
        if unknown := [key for key in ids if key not in self._known]:
            raise ValueError(f"AveragePrecision: {self.truth.path} has no image {unknown[0]!r}")
        ids = [self._known[key] for key in ids]
        records = to_coco(outputs, range(len(ids)), self.category_ids)
        by_image: list[list[Any]] = [[] for _ in ids]
        for record in records:
            by_image[record["image_id"]].append(record | {"image_id": ids[record["image_id"]]})
        self._add("".join(json.dumps(pair) + "\n" for pair in zip(ids, by_image, strict=True)))

    def _add(self, text: str) -> None:
        line = bytearray(text + "\n", "ascii")
        self.lines.append(torch.frombuffer(line, dtype=torch.uint8).to(self.device))

    def sync(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_synced and not self.lines:
            self._add("")  # Otherwise this rank would offer floats where the others have bytes.
        super().sync(*args, **kwargs)

    def compute(self) -> dict[str, Tensor]:
        """Scores all the images so far.

        Returns:
            A dict of float64 tensors. A figure that has no objects to go by is -1.

            - `"AP"`, `"AP50"` and so on: COCO's figures by name.
            - `"stats"`: the same figures as one vector, in COCO's order.
            - With `areas`: `"ap_b"` and `"ap_b_vol"` for boxes, or `"ap_r"` and `"ap_r_vol"` for
              masks.
        """
        from pyops.metrics._coco import Comparison

        text = dim_zero_cat(self.lines).cpu().numpy().tobytes() if len(self.lines) else b""
        with collector_paused():
            found = dict(map(json.loads, filter(None, text.splitlines())))
        comparison = Comparison(
            self.truth.with_images([image for image in self.truth.images if image.id in found]),
            [record for records in found.values() for record in records],
            self.iou_type,
            max_detections=self.max_detections,
        )
        summary = comparison.summary()
        figures = {"stats": summary.stats, **dict(zip(summary.names, summary.stats, strict=True))}
        figures |= comparison.areas() if self.areas else {}
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in figures.items()}
