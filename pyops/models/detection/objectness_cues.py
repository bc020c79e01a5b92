"""The four cues of Alexe, Deselaers and Ferrari (2012), each for many windows at once.

A cue takes an [H, W, 3] RGB image in [0, 1], windows as [N, 4] integers (x1, y1, x2, y2), and some
values of its one parameter. It returns [values, N]. Each window lies in the image, and holds at
least one pixel.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.ndimage import gaussian_filter, uniform_filter
from skimage.color import rgb2gray, rgb2lab
from skimage.feature import canny
from skimage.segmentation import felzenszwalb
from skimage.transform import integral_image, resize_local_mean

#: The sides of the squares to which the image is resized for its saliency.
SALIENCY_SCALES = 16, 24, 32, 48, 64
# The spectrum of 8-bit rounding. Anything weaker is not amplified, so a flat image has no saliency.
_NOISE = 1e-3
# The widths of a colour bin in L, a and b.
_LAB_STEPS = np.array([25, 24, 24])
# This bounds the time that a noisy image takes.
_MAX_SUPERPIXELS = 400


def areas(windows: np.ndarray) -> np.ndarray:
    return (windows[..., 2] - windows[..., 0]) * (windows[..., 3] - windows[..., 1])


class WindowSums:
    """Sums [H, W] maps over the same [..., 4] windows, by four reads of an integral image each."""

    def __init__(self, windows: np.ndarray, shape: Sequence[int]) -> None:
        x1, y1, x2, y2 = np.moveaxis(windows, -1, 0)
        self.corners = [y * (shape[1] + 1) + x for y in (y1, y2) for x in (x1, x2)]

    def __call__(self, values: np.ndarray) -> np.ndarray:
        integral = integral_image(np.pad(values, ((1, 0), (1, 0))))
        top_left, top_right, bottom_left, bottom_right = map(integral.take, self.corners)
        return (bottom_right - bottom_left) - (top_right - top_left)


def _scaled(windows: np.ndarray, factors: Sequence[float], shape: Sequence[int]) -> np.ndarray:
    """[factors, N, 4]: the windows scaled about their centres, and clipped to the image."""
    sides = windows[:, 2:] - windows[:, :2]
    margins = np.floor(np.multiply.outer(np.subtract(factors, 1) / 2, sides) + 0.5).astype(int)
    corners = windows + np.concatenate([-margins, margins], axis=2)
    return corners.clip(0, [shape[1], shape[0]] * 2)


def spectral_residual(plane: np.ndarray) -> np.ndarray:
    """The saliency of Hou and Zhang (2007), scaled so that its peak is 1."""
    spectrum = np.fft.fft2(plane - plane.mean(), norm="ortho")
    expected = np.exp(uniform_filter(np.log(np.abs(spectrum) + _NOISE), 3, mode="wrap"))
    saliency = gaussian_filter(np.abs(np.fft.ifft2(spectrum / expected, norm="ortho")) ** 2, 2.5)
    return saliency / max(saliency.max(), _NOISE)


def saliency_maps(image: np.ndarray) -> Iterator[np.ndarray]:
    """One for each scale and colour channel, at the image's size."""
    for scale in SALIENCY_SCALES:
        rows, columns = [((np.arange(n) + 0.5) * scale / n).astype(int) for n in image.shape[:2]]
        small = resize_local_mean(image, (scale, scale), channel_axis=2)
        for plane in np.moveaxis(small, 2, 0):
            yield spectral_residual(plane)[rows][:, columns]


def multiscale_saliency(
    image: np.ndarray, windows: np.ndarray, thresholds: Sequence[float]
) -> np.ndarray:
    """The saliency of a window's salient pixels, times the share of the window that they fill.

    It is a mean over the maps, and is divided by the image's area.
    """
    sums, scores = WindowSums(windows, image.shape), np.zeros((len(thresholds), len(windows)))
    for saliency in saliency_maps(image):
        for score, threshold in zip(scores, thresholds, strict=True):
            is_salient = saliency >= threshold
            score += sums(saliency * is_salient) * sums(is_salient)
    return scores / areas(windows) / (len(SALIENCY_SCALES) * image.size)


def colour_bins(image: np.ndarray) -> np.ndarray:
    """Each pixel's bin of CIELAB. Grey is in the middle of a bin, so noise does not split it."""
    lightness, a, b = np.moveaxis(np.rint(rgb2lab(image) / _LAB_STEPS).astype(int), 2, 0)
    return (lightness * 16 + a) * 16 + b


def colour_contrast(image: np.ndarray, windows: np.ndarray, growths: Sequence[float]) -> np.ndarray:
    """The chi-squared distance, from 0 to 1, between the colours of a window and of its surround.

    The surround is the ring that the window gains when its sides grow by a factor. A window with
    no surround scores 0.
    """
    grown = _scaled(windows, growths, image.shape)
    sums = WindowSums(np.concatenate([windows[None], grown]), image.shape)
    window_areas, ring_areas = areas(windows), areas(grown) - areas(windows)
    ring_weights, distances = 1 / ring_areas.clip(min=1), np.zeros(ring_areas.shape)
    bins = colour_bins(image)
    for colour in np.unique(bins):
        counts = sums(bins == colour)
        inside, around = counts[0] / window_areas, (counts[1:] - counts[0]) * ring_weights
        distances += (inside - around) ** 2 / (inside + around).clip(min=1e-12)
    return np.where(ring_areas > 0, distances / 2, 0)


def edge_map(image: np.ndarray) -> np.ndarray:
    return canny(rgb2gray(image), sigma=2, mode="nearest")


def edge_density(image: np.ndarray, windows: np.ndarray, shrinks: Sequence[float]) -> np.ndarray:
    """The edge pixels in a window's inner ring, for each pixel of the window's perimeter.

    The inner ring is what the window loses when its sides are scaled by a factor below 1.
    """
    cores = _scaled(windows, shrinks, image.shape)
    counts = WindowSums(np.concatenate([windows[None], cores]), image.shape)(edge_map(image))
    perimeters = 2 * (windows[:, 2:] - windows[:, :2]).sum(axis=1)
    return (counts[0] - counts[1:]) / perimeters


def superpixels(image: np.ndarray, scale: float) -> np.ndarray:
    """The segments of Felzenszwalb and Huttenlocher (2004). A larger scale gives larger ones."""
    min_size = image.shape[0] * image.shape[1] // _MAX_SUPERPIXELS + 1
    return felzenszwalb(image, scale, sigma=0.5, min_size=min_size)


def superpixel_straddling(
    image: np.ndarray, windows: np.ndarray, scales: Sequence[float]
) -> np.ndarray:
    """1 for a window that cuts no superpixel, and less for each one that it cuts.

    A superpixel costs the smaller of its areas inside and outside, as a share of the window.
    """
    sums, straddling = WindowSums(windows, image.shape), np.zeros((len(scales), len(windows)))
    for cost, scale in zip(straddling, scales, strict=True):
        segments = superpixels(image, scale)
        for segment, area in enumerate(np.bincount(segments.ravel())):
            inside = sums(segments == segment)
            cost += np.minimum(inside, area - inside)
    return 1 - straddling / areas(windows)
