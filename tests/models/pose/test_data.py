"""Keypoints move with an augmented crop."""

import random

from pyops.models.common.dataset import DatasetOptions
from pyops.models.pose.data import PoseData
from tests.models.generated import changed, dots


def test_mirroring_swaps_left_and_right(tmp_path):
    names = ["left_eye", "right_eye", "nose"]
    data = changed(dots(tmp_path), lambda c: c["categories"][0].update(keypoints=names))
    given = DatasetOptions(data[1], data[3])
    task = PoseData.survey(given, 64)
    person, seen = task.samples(given)[0], set()
    for seed in range(8):
        example = task.example(person, random.Random(seed))
        x, y = (example["keypoints"] * 64).long().T
        seen.add(tuple(example["photo"][:, y, x].argmax(dim=0).tolist()))
    assert seen == {(0, 1, 2), (1, 0, 2)}
