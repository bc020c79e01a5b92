"""The sheet of examples has each label where its object is."""

import random

import pytest
import torch

from pyops.models import registry
from pyops.models.common import drawing
from pyops.models.common.dataset import DatasetOptions
from pyops.models.engine import sheet
from tests.models.generated import depths, dots, outlines, segments, squares


def first_example(model, data):
    dataset = DatasetOptions(str(data[1]), str(data[3]))
    surveyed = registry.lookup(model).task.data.survey(dataset, 96)
    return surveyed, surveyed.example(surveyed.samples(dataset)[0], random.Random(0))


@pytest.mark.parametrize(
    ("model", "make"),
    [("fcn", squares), ("depth", depths), ("mask_rcnn", outlines), ("panoptic", segments)],
)
def test_regions_are_tinted_where_they_are(model, make, tmp_path):
    data, example = first_example(model, make(tmp_path))
    red, green, _ = example["photo"].kron(torch.ones(1, 4, 4))
    tile, _ = sheet.draw_example(data, example | {"photo": torch.zeros(3, 96, 96)})
    tints = []
    for region in red > green + 0.5, green > red + 0.5:
        tints.append(tile[:, region].median(dim=1).values)
        assert (tile[:, region] == tints[-1][:, None]).all(dim=0).float().mean() > 0.8
    assert not tints[0].equal(tints[1])


@pytest.mark.parametrize("model", ["heatmap_pose", "keypoint_rcnn"])
def test_keypoints_lie_on_their_dots(model, tmp_path):
    data, example = first_example(model, dots(tmp_path))
    tile, legend = sheet.draw_example(data, example)
    assert [name for name, _ in legend] == ["red", "lime", "blue"]
    for channel, colour in enumerate(drawing.palette(3)):
        is_drawn = (tile - colour[:, None, None]).abs().amax(dim=0) < 0.004
        on_dot = example["photo"].kron(torch.ones(1, 4, 4))
        on_dot = 2 * on_dot[channel] > on_dot.sum(dim=0)
        assert (is_drawn & on_dot).sum() > 20
