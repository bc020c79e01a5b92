"""Training targets, and the mappings between image and heatmap."""

import pytest
import torch
from torchvision.models.detection import roi_heads

import pyops
from tests.helpers import assert_matches, assert_same
from tests.ops import mmpose
from tests.ops.samples import random_boxes

real_backends = pytest.mark.backends("cpu", "cuda")


@real_backends
def test_targets_are_mmposes(backend):
    xy, visible = torch.rand(1, 200, 2) * 44 - 10, torch.randint(2, (1, 200)).float()
    encode = mmpose.codec("gaussian_heatmap").generate_unbiased_gaussian_heatmaps
    maps, weights = encode((18, 24), xy.numpy(), visible.numpy(), 2.0)
    actual = pyops.render_heatmaps(backend(xy), (24, 18), 2.0, backend(visible))
    assert_matches(actual[0][0], torch.from_numpy(maps))
    assert_same(actual[1].cpu(), torch.from_numpy(weights))


def test_unlabelled_and_non_finite_joints_get_no_target():
    xy = torch.tensor([[[0, 0], [3, 4], [3, 4], [torch.nan, 1], [1, torch.inf], [3e38, 1]]])
    maps, weights = pyops.render_heatmaps(xy, 8, 1, torch.tensor([[0, 1, 2, 2, 2, 2]]))
    assert weights.tolist() == maps.amax((2, 3)).tolist() == [[0, 1, 1, 0, 0, 0]]
    assert maps[0, 1, 4, 3] == 1


@real_backends
@pytest.mark.parametrize("convention", ["msra", "udp", "torchvision"])
def test_image_points_survive_the_round_trip(backend, convention):
    boxes = backend(random_boxes(4, 400, 400) + torch.tensor([0, 0, 50, 50]))
    points = torch.lerp(boxes[:, None, :2], boxes[:, None, 2:], backend(torch.rand(4, 17, 2)))

    def round_trip(points):
        xy = pyops.keypoints_to_heatmap(points, boxes, (64, 48), convention=convention)
        xy, _ = pyops.decode_heatmaps(pyops.render_heatmaps(xy, (64, 48), 2)[0])
        return pyops.keypoints_to_image(xy, boxes, (64, 48), convention=convention)

    assert (round_trip(points) - points).abs().max() < 0.05
    assert_same(
        torch.compile(round_trip, fullgraph=True, backend="aot_eager")(points), round_trip(points)
    )


@pytest.mark.parametrize(
    ("convention", "corners"),
    [
        ("msra", [[0, 0], [6, 8]]),
        ("udp", [[0, 0], [5, 7]]),
        ("torchvision", [[-0.5, -0.5], [5.5, 7.5]]),
    ],
)
def test_where_each_convention_puts_the_boxs_corners(convention, corners):
    box = torch.tensor([[10, 20, 40, 76]])
    actual = pyops.keypoints_to_image(torch.tensor([corners]), box, (8, 6), convention=convention)
    assert actual.tolist() == [[[10, 20], [40, 76]]]


def test_torchvisions_target_is_the_nearest_pixel():
    boxes = random_boxes(9, 400, 400)
    points = torch.lerp(boxes[:, None, :2], boxes[:, None, 2:], torch.rand(9, 5, 2))
    expected, _ = roi_heads.keypoints_to_heatmap(
        torch.cat([points, torch.ones(9, 5, 1)], 2), boxes, 56
    )
    x, y = pyops.keypoints_to_heatmap(points, boxes, 56, convention="torchvision").round().unbind(2)
    assert_same((56 * y + x).long(), expected)


XY, BOXES = torch.zeros(2, 3, 2), torch.zeros(2, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pyops.render_heatmaps(XY[0], 4, 1), r"xy must be real, of shape \[N, K, 2\]"),
        (lambda: pyops.render_heatmaps(XY, 0, 1), "size must have sides of at least 1, got 0"),
        (lambda: pyops.render_heatmaps(XY, 4, 0), "sigma must be a positive, finite number, got 0"),
        (lambda: pyops.render_heatmaps(XY, 4, 1, BOXES), r"visible must have shape \[2, 3\]"),
        (
            lambda: pyops.keypoints_to_image(XY, BOXES[:1], 4, convention="udp"),
            "boxes must have shape",
        ),
        (lambda: pyops.keypoints_to_image(XY, BOXES, 1, convention="udp"), "sides of at least 2"),
        (lambda: pyops.keypoints_to_heatmap(XY, BOXES, 4, convention="x"), "convention must be"),
    ],
)
def test_wrong_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
