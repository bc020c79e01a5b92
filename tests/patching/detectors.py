"""Small detectors with torchvision's architecture, and real photos with their annotations."""

import json

import torch
from PIL import Image, ImageDraw
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.transforms.functional import pil_to_tensor

from pyops.bench.cases.detectors import load_heads
from pyops.io.images import read_photo


def small(kind="MaskRCNN", photo=None, side=96, **options):
    """In eval mode, with seeded weights that give spread scores and a full list of detections."""
    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d, trainable_layers=5
    )
    model = getattr(detection, kind)(
        backbone,
        91,
        min_size=side,
        max_size=side * 3 // 2,
        rpn_post_nms_top_n_test=50,
        rpn_post_nms_top_n_train=100,
        box_batch_size_per_image=32,
        box_detections_per_img=10,
        **options,
    )
    if kind == "KeypointRCNN":  # Its own head is most of a test's time.
        model.roi_heads.keypoint_head = torch.nn.Conv2d(256, 512, 1)
    load_heads(model, torch.rand(3, side, side) if photo is None else photo)
    return model


def generated(seed=0):
    """One image of noise, and one object in it."""
    image = torch.rand(3, 80, 100, generator=torch.Generator().manual_seed(seed))
    masks = torch.zeros(1, 80, 100, dtype=torch.uint8)
    masks[0, 20:55, 30:70] = 1
    boxes = torch.tensor([[25.0, 15, 75, 60]])
    joints = torch.tensor([[[30.0 + 2 * k, 20 + k, 1] for k in range(17)]])
    return [image], [
        {"boxes": boxes, "labels": torch.tensor([3]), "masks": masks, "keypoints": joints}
    ]


def coco(data, count):
    """The first val photos that have objects, and their training targets."""
    index = json.loads((data / "coco/annotations/instances_val2017.json").read_text())
    objects = [found for found in index["annotations"] if not found["iscrowd"]]
    photos, targets = [], []
    for image in index["images"]:
        own = [found for found in objects if found["image_id"] == image["id"]]
        if not own or len(photos) == count:
            continue
        masks = [Image.new("L", (image["width"], image["height"])) for _ in own]
        for mask, found in zip(masks, own, strict=True):
            for polygon in found["segmentation"]:
                ImageDraw.Draw(mask).polygon(polygon, fill=1)
        boxes = torch.tensor([found["bbox"] for found in own])
        boxes[:, 2:] += boxes[:, :2]
        photos.append(read_photo(data / "coco/val2017" / image["file_name"]))
        targets.append(
            {
                "boxes": boxes,
                "labels": torch.tensor([found["category_id"] for found in own]),
                "masks": torch.cat([pil_to_tensor(mask) for mask in masks]),
            }
        )
    return photos, targets


def losses_and_gradients(model, images, targets):
    torch.manual_seed(1)  # The heads sample their boxes.
    model.train().zero_grad()
    losses = model(images, targets)
    sum(losses.values()).backward()
    return losses, [parameter.grad for parameter in model.parameters()]
