"""Generated calls of the ops that take logits or heatmaps."""

import torch
import torch.nn.functional as F

import pyops
from pyops import reference
from pyops.ops._arguments import sum_dtype
from tests.fuzz.compare import assert_agrees, largest, spread
from tests.helpers import FLOATS, assert_same, with_gradient
from tests.ops.oracles import assert_peaks


def _logits(source, dims):
    classes, *spatial = source.sides(dims + 1)
    images = source.items(3 if dims else 40)
    return source.values(images, max(classes, 2), *spatial, scale=source.one_of(1, 4))


def _other_size(source, logits):
    return source.sides(2, room=4 * source.room / logits.shape[1])


def _loss(source, function, oracle, logits, size, **options):
    classes, shape = logits.shape[1], (len(logits), *size)
    options |= {
        "ignore_index": source.one_of(-100, 255, 0),
        "reduction": source.one_of("none", "none", "mean", "sum", "mean_all"),
        "label_smoothing": source.one_of(0, 0, 0.1, 1),
    }
    if not options["label_smoothing"] and not source.is_hostile:
        options["gamma"] = source.one_of(0, 0, 2, 1.5)
    target, wrong = source.labels(shape, classes, options["ignore_index"])
    weight = (torch.rand(classes) + 0.1).to(source.choice(FLOATS)) if source.chance(0.4) else None
    factors = (torch.rand(shape) * 4).floor().to(source.choice(FLOATS))
    factors = source.one_of(None, None, factors, factors > 1)
    upstream = torch.randn(shape if options["reduction"] == "none" else ())

    def forward(x):
        labels, per_class, per_pixel = map(source.place, (target, weight, factors))
        return function(x, labels, per_class, pixel_weight=per_pixel, **options)

    def ours():
        return with_gradient(forward, source.place(logits), source.place(upstream))

    if wrong:
        with source.backend.raises_wrong_value("target"):
            ours()
        return

    def expected(dtype, logits=logits):
        per_class, per_pixel = [t if t is None else t.to(dtype) for t in (weight, factors)]
        return with_gradient(
            lambda x: oracle(x, target, per_class, pixel_weight=per_pixel, **options),
            logits.to(dtype),
            upstream,
        )

    (loss, gradient), exact = ours(), expected(torch.float64)
    assert_same(forward(source.place(logits)), loss)
    others = [expected(sum_dtype(logits))]
    steepness = max(*logits.shape[2:], 30, 30) / 30 if tuple(size) != logits.shape[2:] else 0
    if steepness:
        others.append(expected(torch.float64, spread(logits)))
    assert_agrees(
        loss, exact[0], [other[0] for other in others], 0.01 + largest(logits) * steepness
    )
    if steepness and largest(logits) > 1e3:
        # The rounding of a resized logit decides which class wins, but cannot make a gradient huge.
        assert gradient[exact[1].isfinite()].isfinite().all()
        return
    share = largest(upstream) / (max(target.numel(), 1) if "mean" in options["reduction"] else 1)
    assert_agrees(
        gradient, exact[1], [other[1] for other in others], share + largest(exact[1]) * steepness
    )


def cross_entropy(source):
    logits = _logits(source, source.one_of(0, 1, 2, 2, 3))
    _loss(source, pyops.cross_entropy, reference.cross_entropy, logits, logits.shape[2:])


def upsample_cross_entropy(source):
    logits = _logits(source, 2)
    functions = pyops.upsample_cross_entropy, reference.upsample_cross_entropy
    _loss(source, *functions, logits, _other_size(source, logits), align_corners=source.chance(0.5))


def _checked_argmax(source, logits, size, align_corners):
    """The chosen class's logit is the largest, to rounding."""
    classes = pyops.upsample_argmax(source.place(logits), size, align_corners=align_corners).cpu()
    if tuple(size) == logits.shape[2:]:
        assert_same(classes, logits.double().argmax(1))
    elif len(logits):
        resized = reference.upsample(logits.double(), size, align_corners)
        # A position that rounds into the next cell brings in that cell's values.
        near = F.max_pool2d(logits.double().abs().amax(1, keepdim=True), 3, 1, 1)
        spread = reference.upsample(near, size, align_corners) * max(*logits.shape[2:], 30)
        behind = resized.amax(1, keepdim=True) - resized.gather(1, classes[:, None])
        assert not (behind > 1e-6 * spread).any()
    return classes


def confusion_matrix(source):
    logits, align_corners = _logits(source, 2), source.chance(0.5)
    classes, ignore_index = logits.shape[1], source.one_of(None, 255, -1, 0)
    size = source.one_of(logits.shape[2:], _other_size(source, logits))
    target, wrong = source.labels((len(logits), *size), classes, ignore_index)
    prediction, predicted = logits, _checked_argmax(source, logits, size, align_corners)
    if source.chance(0.5):
        prediction = source.labels(target.shape, classes, None)[0]
        predicted = prediction.long()
        counted = predicted if ignore_index is None else predicted[target.long() != ignore_index]
        wrong |= bool(((counted < 0) | (counted >= classes)).any())

    def count():
        arguments = source.place(prediction), source.place(target), classes
        options = {"ignore_index": ignore_index, "align_corners": align_corners}
        return pyops.confusion_matrix(*arguments, **options).cpu()

    if wrong:
        with source.backend.raises_wrong_value("target|prediction"):
            count()
    else:
        expected = reference.confusion_matrix(predicted, target, classes, ignore_index=ignore_index)
        assert_same(count(), expected)


def _maps(source, room=None):
    return source.values(source.items(), *source.sides(3, room=room))


def decode_heatmaps(source):
    maps, radius = _maps(source), source.one_of(0, 1, 5, 15)
    refine = source.one_of("none", "gaussian", "quarter", "dark", "udp", "vitpose")
    sigma = source.one_of(None, 1.5, 1e-300, 1e300)
    options = {"refine": refine, "blur_kernel": 2 * radius + 1, "blur_sigma": sigma}
    xy, scores = [t.cpu().double() for t in pyops.decode_heatmaps(source.place(maps), **options)]
    pixel, best = reference.largest_pixels(maps.double())
    assert_same(scores, best)
    if refine not in ("none", "gaussian"):
        assert (xy[best <= 0] == -1).all()
        pixel[best <= 0] = -1
    reach = {"none": 0, "gaussian": 1, "quarter": 0.25}.get(refine, 1e308)
    assert ((xy - pixel).abs() <= reach).all()


def decode_clear_peaks(source):
    """Only on these is the refinement well conditioned."""
    radius, count = source.one_of(1, 3, 5), source.one_of(1, 3, 17)
    size = [2 * radius + 6 + side for side in source.sides(2, room=200)]
    centres = radius + 2.5 + torch.rand(2, count, 2) * (torch.tensor(size[::-1]) - 2 * radius - 6)
    maps = pyops.render_heatmaps(centres, size, 2)[0] + 0.01 * torch.rand(2, count, *size)
    maps = maps.to(source.choice(FLOATS))
    found = pyops.decode_heatmaps(source.place(maps), blur_kernel=2 * radius + 1, blur_sigma=1.5)
    assert_agrees(found, reference.decode_heatmaps(maps.double(), 1.5, radius))


def soft_argmax(source):
    maps, temperature = _maps(source), source.one_of(1, 0.25, 7)
    upstream = torch.randn(*maps.shape[:2], 2)
    xy, gradient = with_gradient(
        lambda x: pyops.soft_argmax(x, temperature), source.place(maps), source.place(upstream)
    )
    expected = with_gradient(
        lambda x: reference.soft_argmax(x, temperature), maps.double(), upstream
    )
    assert_same(xy.isnan().cpu(), expected[0].isnan())
    assert_agrees((xy, gradient), expected, magnitude=max(maps.shape[2:]) / 10 / temperature)


def heatmaps_to_keypoints(source):
    maps = _maps(source, 600)
    rois, wild = source.boxes(len(maps), *source.sides(2, room=2000))
    broken, sides = ~rois.isfinite().all(1), (rois[:, 2:].to(sum_dtype(rois)) - rois[:, :2])
    if (sides[~broken] > 16384).any():
        with source.backend.raises_wrong_value("side of rois"):
            pyops.heatmaps_to_keypoints(source.place(maps), source.place(rois))
        return
    found = pyops.heatmaps_to_keypoints(source.place(maps), source.place(rois))
    points, scores = [t.cpu().double() for t in found]
    assert scores[broken].isnan().all()
    for n in (~wild).nonzero()[:, 0].tolist():
        extent = sides[n].clamp(min=1).double()
        size = extent.ceil().long()
        resized = F.interpolate(maps[n, None].double(), size.tolist()[::-1], mode="bicubic")[0]
        x, y = ((points[n, :, :2] - rois[n, :2]) / extent * size - 0.5).round().long().T
        clean = maps[n].isfinite().flatten(1).all(1)
        best = resized.amax((1, 2))[clean]
        there = resized[torch.arange(len(x)), y, x][clean]
        magnitude = largest(maps[n]) * max(*maps.shape[2:], 30) / 30
        assert_agrees((scores[n, clean].float(), there.float()), (best, best), (), magnitude)


def heatmap_peaks(source):
    maps, k = _maps(source, source.room / 3), source.one_of(0, 1, 7, 100, 1024)
    assert_peaks(pyops.heatmap_peaks(source.place(maps), k), maps, k)


CALLS = (
    cross_entropy,
    upsample_cross_entropy,
    confusion_matrix,
    decode_heatmaps,
    decode_clear_peaks,
    soft_argmax,
    heatmaps_to_keypoints,
    heatmap_peaks,
)
