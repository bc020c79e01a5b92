"""What YOLO and CenterNet share."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import clip_boxes_to_image

from pyops.models.common.model import Detections, Detector, Example, Loss, checked
from pyops.models.common.resizing import Resize

MAX_DETECTIONS, MIN_SCORE = 100, 0.01


class OneStage(Detector):
    """`forward` takes a batch of resized photos, and gives maps."""

    transform: Resize

    def photo_loss(self, maps: Tensor, target: Example) -> Tensor:
        """One photo's summed loss. Here and in `decode`, boxes are in the resized photo."""
        raise NotImplementedError

    def decode(self, maps: Tensor) -> Detections:
        """The detections in one photo's maps."""
        raise NotImplementedError

    def loss(self, batch: Sequence[Example]) -> Loss:
        images, targets = self.transform(checked([example["photo"] for example in batch]), batch)
        total = torch.stack(list(map(self.photo_loss, self(images.tensors).float(), targets))).sum()
        # Each photo counts as one more object, so that an empty one has a weight.
        return Loss(total, total.new_tensor(sum(len(example["boxes"]) + 1 for example in batch)))

    def predict(self, photos: Sequence[Tensor]) -> list[Detections]:
        images, _ = self.transform(checked(photos))
        found = [self.decode(maps) for maps in self(images.tensors).float()]
        for detections, size in zip(found, images.image_sizes, strict=True):
            detections["boxes"] = clip_boxes_to_image(detections["boxes"], size)
        return self.transform.postprocess(found, images.image_sizes, [p.shape[1:] for p in photos])
