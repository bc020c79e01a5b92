"""What YOLO and CenterNet share."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import clip_boxes_to_image

from pyops.models._resizing import Resize
from pyops.models.base import Detections, Detector, Example, Loss, checked

#: The detections on a photo, and the least score of one.
MOST, LEAST = 100, 0.01


class OneStage(Detector):
    """`forward` takes a batch of resized photos, and gives maps."""

    transform: Resize

    def photo_loss(self, maps: Tensor, target: Example) -> Tensor:
        """A sum. Here and in `decode`, boxes are in the resized photo's pixels."""
        raise NotImplementedError

    def decode(self, maps: Tensor) -> Detections:
        """For one photo."""
        raise NotImplementedError

    def loss(self, batch: Sequence[Example]) -> Loss:
        images, targets = self.transform(checked([own["photo"] for own in batch]), batch)
        total = torch.stack(list(map(self.photo_loss, self(images.tensors).float(), targets))).sum()
        # Each photo counts as one more object, so that an empty one has a weight.
        return Loss(total, total.new_tensor(sum(len(own["boxes"]) + 1 for own in batch)))

    def predict(self, photos: Sequence[Tensor]) -> list[Detections]:
        images, _ = self.transform(checked(photos))
        found = [self.decode(maps) for maps in self(images.tensors).float()]
        for own, size in zip(found, images.image_sizes, strict=True):
            own["boxes"] = clip_boxes_to_image(own["boxes"], size)
        return self.transform.postprocess(found, images.image_sizes, [p.shape[1:] for p in photos])
