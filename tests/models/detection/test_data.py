"""Labels move with an augmented photo."""

import dataclasses
import json
import random

import torch

from pyops.models.common.crops import mask_boxes
from pyops.models.common.dataset import DatasetOptions
from pyops.models.detection.data import KeypointData, MaskData
from tests.models.generated import dots, outlines


def examples(kind, data):
    source = DatasetOptions(str(data[1]), str(data[3]))
    task = dataclasses.replace(kind.survey(source, 64), augment=True)
    return [task.example(item, random.Random(n)) for n, item in enumerate(task.samples(source) * 3)]


def test_boxes_and_masks_move_with_the_photo(tmp_path):
    for example in examples(MaskData, outlines(tmp_path)):
        torch.testing.assert_close(mask_boxes(example["masks"]), example["boxes"], atol=1.3, rtol=0)
        for mask, label in zip(example["masks"], example["labels"], strict=True):
            assert example["photo"][:, mask].mean(dim=1).argmax() == label - 1


def test_mirrored_keypoints_change_sides(tmp_path):
    data, swapped = dots(tmp_path), set()
    content = json.loads(data[3].read_text())
    content["categories"][0]["keypoints"] = ["left_eye", "right_eye", "nose"]
    data[3].write_text(json.dumps(content))
    for example in examples(KeypointData, data):
        x, y = example["keypoints"][0, :, :2].long().T
        if min(*x, *y) >= 0 and max(*x, *y) < 64:
            swapped.add(tuple(example["photo"][:, y, x].argmax(dim=0).tolist()))
    assert swapped == {(0, 1, 2), (1, 0, 2)}
