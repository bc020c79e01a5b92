"""Every refinement: against the truth, and against the peers' real decoders."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyops
from pyops import reference
from tests.helpers import FLOATS, LAYOUTS, assert_matches, assert_same
from tests.ops import mmpose

REFINEMENTS = ["none", "gaussian", "quarter", "dark", "udp", "vitpose"]


def gaussians(count, size=(28, 22), sigma=2.0, margin=0):
    """Centres anywhere on the map, and float64 maps of height 0.8."""
    centres = margin + torch.rand(1, count, 2).double() * (
        torch.tensor(size[::-1]) - 1 - 2 * margin
    )
    y, x = torch.meshgrid(torch.arange(size[0]), torch.arange(size[1]), indexing="ij")
    squares = (torch.stack([x, y], -1) - centres[:, :, None, None]).square().sum(-1)
    return centres, 0.8 * torch.exp(-squares / (2 * sigma**2))


@pytest.mark.parametrize("sigma", [0.75, 1, 2, 3, 6])
def test_a_clean_gaussian_anywhere_within_a_hundredth_of_a_pixel(backend, sigma):
    centres, maps = gaussians(200, sigma=sigma)
    xy, scores = pyops.decode_heatmaps(backend(maps.float()))
    assert (xy.cpu() - centres).norm(dim=2).max() < 0.01
    assert_same(scores.cpu(), maps.float().amax((2, 3)))


def test_under_noise_within_0_04_pixels_on_average(backend):
    centres, maps = gaussians(300, (64, 48))
    xy, _ = pyops.decode_heatmaps(backend((maps + 0.02 * torch.randn_like(maps)).float()))
    assert (xy.cpu() - centres).norm(dim=2).mean() < 0.04


def test_the_logarithm_of_a_gaussian_is_found_too(backend):
    centres, maps = gaussians(50)
    assert (pyops.decode_heatmaps(backend(maps.log()))[0].cpu() - centres).abs().max() < 1e-9


@pytest.mark.parametrize(("kernel", "sigma"), [(11, None), (7, 1.0)])
def test_the_default_against_the_reference(backend, kernel, sigma):
    maps = gaussians(40, margin=8)[1]
    maps += 0.02 * torch.randn_like(maps)
    xy, _ = pyops.decode_heatmaps(backend(maps), blur_kernel=kernel, blur_sigma=sigma)
    assert_matches(xy, reference.decode_heatmaps(maps, sigma or 2, kernel // 2)[0])


@given(
    st.integers(1, 40),
    st.integers(1, 70),
    st.sampled_from(FLOATS),
    st.sampled_from(list(LAYOUTS.values())),
)
def test_the_peak_is_torchs(backend, height, width, dtype, layout):
    torch.manual_seed(0)
    maps = (2 * torch.randn(2, 5, height, width)).round().to(dtype)
    maps[0, 0] = -torch.inf
    maps[0, 1][torch.rand(height, width) < 0.02] = torch.nan
    maps[0, 2, -1, -1] = torch.inf
    scores, index = maps.flatten(2).max(2)
    xy, found = pyops.decode_heatmaps(layout(backend(maps)), refine="none")
    assert_same(xy.cpu().long(), torch.stack([index % width, index // width], 2))
    assert_same(found.cpu().to(dtype), scores)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("count", [255, 257, 515, 1027])
def test_batches_for_which_a_block_takes_more_maps(backend, count, layout):
    maps = torch.randn(1, count, 12, 23).round()
    scores, index = maps.flatten(2).max(2)
    xy, found = pyops.decode_heatmaps(LAYOUTS[layout](backend(maps)), refine="none")
    assert_same((xy.cpu().long(), found.cpu()), (torch.stack([index % 23, index // 23], 2), scores))


@pytest.mark.backends("emulated", "cuda")
@pytest.mark.parametrize(
    ("size", "kernel", "count"), [((70, 131), 31, 3), ((33, 64), 11, 3), ((9, 7), 5, 1027)]
)
def test_faint_maps_are_blurred_whole_as_on_the_cpu(backend, size, kernel, count):
    maps = gaussians(count, size)[1]
    # The blurred peak is on the edge of being clipped, so its scale shows in the position.
    maps[0, ::2] *= 1.04e-3 / maps[0, ::2].amax((1, 2), keepdim=True)
    expected = pyops.decode_heatmaps(maps, refine="udp", blur_kernel=kernel)
    assert_matches(
        pyops.decode_heatmaps(backend(maps), refine="udp", blur_kernel=kernel)[0], expected[0], 1e3
    )


def hard_maps():
    """Peaks anywhere, and weak, strong and sharp ones, for which the peers' clipping matters."""
    maps = gaussians(60)[1]
    maps[0, :10] *= 0.0025
    maps[0, 10:20] *= 65
    maps[0, 20:40] += 0.02 * torch.randn(20, 28, 22)
    return maps.float()


def assert_same_positions(actual, expected):
    """The peers' float32 logs are magnified wherever the Hessian is nearly singular."""
    errors = (actual.cpu() - torch.from_numpy(expected)).abs()
    assert errors.quantile(0.9) < 1e-3
    assert errors.max() < 0.03


@pytest.mark.parametrize(
    ("refine", "kernel"),
    [("quarter", 11), *[(r, k) for r in ("dark", "udp") for k in (3, 5, 7, 9, 11, 17)]],
)
def test_mmpose(backend, refine, kernel):
    refinement, maps = mmpose.codec("refinement"), hard_maps()
    peaks, scores = mmpose.codec("post_processing").get_heatmap_maximum(maps.numpy())
    expected = {
        "quarter": lambda xy, maps, kernel: refinement.refine_keypoints(xy, maps),
        "dark": refinement.refine_keypoints_dark,
        "udp": refinement.refine_keypoints_dark_udp,
    }[refine](peaks, maps[0].numpy().copy(), kernel)
    xy, found = pyops.decode_heatmaps(backend(maps), refine=refine, blur_kernel=kernel)
    assert_same_positions(xy, expected)
    assert_same(found.cpu(), torch.from_numpy(scores))


@pytest.mark.parametrize(("size", "kernel"), [((28, 22), 11), ((28, 22), 3), ((4, 3), 11)])
def test_vitpose(backend, size, kernel):
    vitpose = pytest.importorskip("transformers.models.vitpose.image_processing_vitpose")
    maps = hard_maps() if size == (28, 22) else gaussians(30, size)[1].float()
    peaks, _ = vitpose.get_keypoint_predictions(maps.numpy())
    expected = vitpose.post_dark_unbiased_data_processing(peaks, maps.numpy(), kernel)
    assert_same_positions(
        pyops.decode_heatmaps(backend(maps), refine="vitpose", blur_kernel=kernel)[0], expected
    )


def awkward_maps(height, width):
    maps = torch.zeros(12, height, width)
    maps[1], maps[2] = 0.5, -1 - torch.rand(height, width)
    maps[3, 0, 0] = maps[4, -1, -1] = maps[5, height // 2] = maps[6, :, width // 2] = 1
    maps[7], maps[8] = torch.eye(height, width), torch.randn(height, width)
    maps[9], maps[10] = 3e38 * torch.rand(height, width), -torch.inf
    maps[10, height // 2, width // 2] = 1
    maps[11, -1, 0] = torch.nan
    return maps[None]


@pytest.mark.tiny
@pytest.mark.parametrize("refine", REFINEMENTS)
@pytest.mark.parametrize(
    ("size", "kernel"), [((9, 13), 11), ((1, 1), 11), ((2, 70), 31), ((6, 1), 1)]
)
def test_awkward_maps_give_finite_results_that_ignore_the_batch(backend, refine, size, kernel):
    maps = backend(awkward_maps(*size))
    xy, scores = pyops.decode_heatmaps(maps, refine=refine, blur_kernel=kernel)
    assert xy.isfinite().all()
    for k in range(maps.shape[1]):
        alone = pyops.decode_heatmaps(maps[:, k : k + 1].clone(), refine=refine, blur_kernel=kernel)
        assert_same(alone, (xy[:, k : k + 1], scores[:, k : k + 1]))
    peaks = pyops.decode_heatmaps(maps, refine="none")[0]
    if refine in ("none", "gaussian"):
        assert (xy - peaks).abs().max() <= 1
        assert xy[0, :2].tolist() == [[0, 0], [0, 0]]
    else:
        assert xy[0, [0, 2]].tolist() == [[-1, -1], [-1, -1]]


@pytest.mark.parametrize("shape", [(0, 3, 4, 4), (2, 0, 4, 4)])
def test_empty(backend, shape):
    xy, scores = pyops.decode_heatmaps(backend(torch.zeros(shape)))
    assert (xy.shape, scores.shape) == ((*shape[:2], 2), shape[:2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"heatmaps": torch.zeros(1, 4, 4)},
            r"heatmaps must have shape \[N, K, H, W\], got \[1, 4, 4\]",
        ),
        ({"heatmaps": torch.zeros(1, 1, 0, 4)}, "heatmaps must have a height and width from 1"),
        ({"heatmaps": torch.zeros(1, 1, 4, 4).numpy()}, "heatmaps must be a tensor"),
        ({"refine": "DARK"}, "refine must be 'none', 'gaussian', .* got 'DARK'"),
        ({"blur_kernel": 4}, "blur_kernel must be odd, from 1 to 31, got 4"),
        ({"blur_kernel": -1}, "blur_kernel must be odd"),
        ({"blur_kernel": 33}, "blur_kernel must be odd"),
        ({"blur_sigma": 0}, "blur_sigma must be positive and finite, got 0"),
    ],
)
def test_wrong_arguments(change, message):
    with pytest.raises((ValueError, TypeError), match=f"^decode_heatmaps: {message}"):
        pyops.decode_heatmaps(**{"heatmaps": torch.zeros(1, 1, 4, 4), **change})
