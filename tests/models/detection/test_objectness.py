"""Each cue against a direct reference that visits one window at a time, and the fitted model."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from pyops import models
from pyops.io.images import Photo, read_photo
from pyops.models.detection.data import proposals_on
from tests.models.generated import changed, failing, outlines, predicted, scores, succeeding

for module in "cv2", "sklearn", "skimage", "hotcoco":
    pytest.importorskip(module)
from pyops.models.detection import objectness  # noqa: E402
from pyops.models.detection import objectness_cues as cues  # noqa: E402

CUES = [
    (cues.multiscale_saliency, 0.25),
    (cues.colour_contrast, 2),
    (cues.edge_density, 0.625),
    (cues.superpixel_straddling, 300),
]


@pytest.fixture(params=[(36, 48), (5, 24), (1, 1)], ids=str)
def scene(request):
    """Noisy blocks of colour, and windows that include the whole image and its corner pixels."""
    (height, width), rng = request.param, np.random.default_rng(0)
    blocks = np.kron(rng.random((4, 4, 3)), np.ones((9, 12, 1)))[:height, :width]
    windows = [[0, 0, width, height], [0, 0, 1, 1], [width - 1, height - 1, width, height]]
    for _ in range(25):
        (x1, x2), (y1, y2) = [sorted(rng.choice(n + 1, 2, replace=False)) for n in (width, height)]
        windows.append([x1, y1, x2, y2])
    return 0.9 * blocks + 0.1 * rng.random(blocks.shape), np.array(windows)


def mask_of(window, image, factor=1):
    """The pixels of the window, with its sides scaled by `factor` about its centre."""
    x1, y1, x2, y2 = map(int, window)
    half = Fraction(1, 2)
    dx, dy = [math.floor((factor - 1) * side * half + half) for side in (x2 - x1, y2 - y1)]
    y, x = np.indices(image.shape[:2])
    return (x1 - dx <= x) & (x < x2 + dx) & (y1 - dy <= y) & (y < y2 + dy)


def assert_equals_reference(cue, scene, settings, reference):
    image, windows = scene
    expected = [[reference(window, setting) for window in windows] for setting in settings]
    np.testing.assert_allclose(cue(image, windows, settings), expected, atol=1e-12)


def test_spectral_residual():
    """By matrices of the Fourier transform and of the blur, with amplitude and phase apart."""
    plane, places = np.random.default_rng(0).random((16, 16)), np.arange(16)
    fourier = np.exp(-2j * np.pi * np.outer(places, places) / 16) / 4
    spectrum = fourier @ (plane - plane.mean()) @ fourier
    logs = np.log(abs(spectrum) + 1e-3)
    local_mean = sum(np.roll(logs, (y, x), (0, 1)) for y in (-1, 0, 1) for x in (-1, 0, 1)) / 9
    residual = abs(spectrum) / np.exp(local_mean) * np.exp(1j * np.angle(spectrum))
    energy = np.pad(abs(fourier.conj() @ residual @ fourier.conj()) ** 2, 10, "symmetric")
    offsets = np.arange(-10, 26) - places[:, None]
    blur = np.exp(-(offsets**2) / (2 * 2.5**2)) * (abs(offsets) <= 10)
    expected = blur @ energy @ blur.T
    np.testing.assert_allclose(cues.spectral_residual(plane), expected / expected.max())


def test_multiscale_saliency(scene):
    image = scene[0]
    maps = list(cues.saliency_maps(image))
    assert [saliency.shape for saliency in maps] == [image.shape[:2]] * 15

    def reference(window, threshold):
        inside = [saliency[mask_of(window, image)] for saliency in maps]
        each = [s[s >= threshold].sum() * (s >= threshold).mean() for s in inside]
        return np.mean(each) / maps[0].size

    assert_equals_reference(cues.multiscale_saliency, scene, [0.1, 0.6], reference)


def test_colour_contrast(scene):
    image, bins = scene[0], cues.colour_bins(scene[0])

    def reference(window, growth):
        inside = mask_of(window, image)
        ring = mask_of(window, image, Fraction(growth)) & ~inside
        if not ring.any():
            return 0
        shares = [
            ((bins[inside] == colour).mean(), (bins[ring] == colour).mean())
            for colour in set(bins[inside | ring])
        ]
        return sum((a - b) ** 2 / (a + b) for a, b in shares) / 2

    assert_equals_reference(cues.colour_contrast, scene, [1.25, 3], reference)


def test_edge_density(scene):
    image, edges = scene[0], cues.edge_map(scene[0])

    def reference(window, shrink):
        ring = mask_of(window, image) & ~mask_of(window, image, Fraction(shrink))
        x1, y1, x2, y2 = window
        return edges[ring].sum() / (2 * (x2 - x1) + 2 * (y2 - y1))

    assert_equals_reference(cues.edge_density, scene, [0.875, 0.5, 0.25], reference)


def test_superpixel_straddling(scene):
    image = scene[0]
    segments = {scale: cues.superpixels(image, scale) for scale in (50, 900)}

    def reference(window, scale):
        inside = mask_of(window, image)
        masks = [segments[scale] == label for label in np.unique(segments[scale])]
        return 1 - sum(min((m & inside).sum(), (m & ~inside).sum()) for m in masks) / inside.sum()

    assert_equals_reference(cues.superpixel_straddling, scene, list(segments), reference)


@pytest.mark.parametrize(("cue", "setting"), CUES)
@pytest.mark.parametrize("colour", [(0.9, 0.9, 0.1), (0.9, 0.9, 0.9)], ids=["yellow", "grey"])
def test_each_cue_prefers_the_object(cue, setting, colour):
    image = np.random.default_rng(0).uniform(0.28, 0.32, (60, 90, 1)).repeat(3, axis=2)
    image[8:26, 60:78] = colour
    on_it, half_on_it, far_away = cue(
        image, np.array([[59, 7, 79, 27], [49, 17, 69, 37], [10, 35, 30, 55]]), [setting]
    )[0]
    assert on_it > max(half_on_it, far_away)


@pytest.mark.parametrize("level", [0, 0.37, 1])
def test_a_flat_image_has_no_cue(level):
    image, window = np.full((40, 50, 3), level, float), np.array([[5, 5, 20, 30]])
    assert [cue(image, window, [x]).item() for cue, x in CUES] == pytest.approx([0] * 4, abs=1e-12)


def test_greys_differ_only_in_lightness():
    greys = np.linspace(0, 1, 256)[None, :, None].repeat(3, axis=2)
    tints = np.random.default_rng(0).uniform(-0.01, 0.01, greys.shape)
    assert len(np.unique(cues.colour_bins((greys + tints).clip(0, 1)))) == 5


def test_likelihood_ratios():
    """An empty bin is no evidence either way, although objects are rare."""
    ratios = objectness.log_likelihood_ratios(torch.tensor([[900, 100, 0], [2, 8, 0]]))
    assert ratios.exp().tolist() == pytest.approx([0.3 / 1.0, 0.9 / 0.2, 1])


def test_windows_on_a_crowd_are_no_negatives():
    windows = torch.tensor([[0, 0, 10, 10], [0, 0, 10, 30], [20, 0, 30, 10], [46, 0, 56, 10]])
    objects, crowds = torch.tensor([[0.0, 0, 10, 12]]), torch.tensor([[0.0, 0, 50, 12]])
    kept, is_object = objectness.label_windows(windows, objects, crowds)
    assert (kept.tolist(), is_object.tolist()) == (windows[[0, 1, 3]].tolist(), [1, 0, 0])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objectness")
    data = outlines(folder)
    succeeding("train", "objectness", *data, "--items=:3", "--set=windows=3000", "--output", folder)
    return folder / "objectness-1", data


def test_it_finds_new_objects(trained):
    run, data = trained
    found = scores(run, [*data, "--items=5:"], "--set=most=3")
    assert found["scores"]["recall"] == 1
    assert found["baseline_scores"]["recall"] < 0.5


def test_what_it_proposes_is_learnt():
    """Told that the ground is the object, it prefers the ground to a square."""
    photo = torch.full((3, 64, 64), 0.5)
    photo[0, 4:28, 4:28] = 1
    boxes = torch.tensor([[4.0, 4, 28, 28], [38, 38, 62, 62]])
    for chosen in 0, 1:
        model = models.create("objectness")
        model.fit([{"photo": photo, "boxes": boxes[[chosen]]}], seed=0)
        assert model.score(photo, boxes).argmax() == chosen


def test_a_score_is_the_posterior_of_naive_bayes(trained):
    model, photo = models.load(trained[0]), read_photo(trained[1][1] / "7.png")
    first, second = model.predict([photo, photo])
    assert first["boxes"].equal(second["boxes"])
    assert (first["scores"].diff() <= 0).all()
    assert box_iou(first["boxes"], first["boxes"]).triu(1).max() <= 0.5
    torch.testing.assert_close(model.score(photo, first["boxes"]), first["scores"])

    image, windows = photo.permute(1, 2, 0).double().numpy(), first["boxes"].long().numpy()
    odds = math.exp(model.prior_log_odds)
    for cue, setting, ratios in zip(objectness.CUES, model.settings, model.log_ratios, strict=True):
        values = cue.measure(image, windows, [float(setting)])[0]
        odds = odds * ratios.exp()[(values[:, None] >= cue.bin_edges).sum(axis=1)]
    torch.testing.assert_close(first["scores"], odds / (1 + odds))


def test_its_results_serve_as_proposals(trained, tmp_path):
    run, data = trained
    path = data[1] / "7.png"
    folder, _ = predicted(run, tmp_path, path)
    (expected,) = models.load(run).predict([read_photo(path)])
    found = proposals_on(Photo(path), str(folder / "results.json"))
    torch.testing.assert_close(found, expected["boxes"])


@pytest.mark.parametrize(
    "photo",
    [
        torch.rand(3, 1, 1),
        torch.rand(3, 2, 700),
        torch.rand(3, 33, 1).half(),
        torch.rand(1, 40, 33).expand(3, -1, -1),
        torch.zeros(3, 50, 50),
        torch.ones(3, 50, 50, requires_grad=True),
    ],
    ids=["pixel", "strip", "column", "grey", "black", "white"],
)
@pytest.mark.filterwarnings("error")
def test_odd_photos(trained, photo):
    model = models.load(trained[0])
    (found,) = model.predict([photo])
    boxes, extent = found["boxes"], torch.tensor(photo.shape[:0:-1])
    assert len(boxes) > 0
    assert ((boxes[:, :2] >= 0) & (boxes[:, :2] < boxes[:, 2:]) & (boxes[:, 2:] <= extent)).all()
    odd_boxes = torch.tensor([[-1e30, -5, 1e30, 5], [3, 3, 3, 3], [900, 900, 990, 990]])
    probabilities = torch.cat([found["scores"], model.score(photo, odd_boxes)])
    assert ((probabilities > 0) & (probabilities < 1)).all()
    assert model.score(photo, torch.zeros(0, 4)).shape == (0,)


def test_chosen_categories_are_one_class(trained, tmp_path):
    """The chosen category is not the file's first."""
    options = {"class_names": ["$\\green$"], "items": ":1", "output": tmp_path}
    run = models.train("objectness", *trained[1][1::2], **options)
    assert models.load(run).prior_log_odds < models.load(trained[0]).prior_log_odds - 0.3


def test_wrong_use(trained, tmp_path):
    run, data = trained
    assert "has not been trained" in failing("predict", "objectness", data[1])
    training = "train", "objectness", "--items=:1", "--output", tmp_path
    assert "no category named 'cat'" in failing(*training, *data, "--class-names=cat")
    assert "windows must be at least 1" in failing(*training, *data, "--set=windows=0")

    def shrink(content):
        for annotation in content["annotations"]:
            annotation["bbox"][2:] = 0.5, 0.5

    assert "0 windows cover an object" in failing(*training, *changed(outlines(tmp_path), shrink))
    with pytest.raises(ValueError, match="has not been fitted"):
        models.create("objectness").predict([torch.rand(3, 8, 8)])
    with pytest.raises(ValueError, match="must have x1 <= x2"):
        models.load(run).score(torch.rand(3, 8, 8), torch.tensor([[5.0, 5, 2, 2]]))
    with pytest.raises(ValueError, match="must be finite"):
        models.load(run).predict([torch.full((3, 8, 8), torch.nan)])
