"""Generated calls of the ops that take boxes or masks."""

import itertools

import pytest
import torch
import torchvision

import pyops
from pyops import reference
from pyops.ops._arguments import sum_dtype
from tests.fuzz.compare import assert_agrees, largest, nudged, spread
from tests.fuzz.source import NON_FINITE
from tests.helpers import INTEGERS, assert_same, with_gradient
from tests.ops.oracles import kept_boxes


def _pooling(source, pool, oracle, scale, levels=1):
    """`pool` and `oracle` take `levels` batches of maps in one, [K, 5] boxes and the bins."""
    images, (channels, height, width) = source.randint(1, 3), source.sides(3)
    count, *bins = source.sides(3, room=source.room / channels)
    count *= source.chance(0.97)
    input = source.values(levels * images, channels, height, width)
    corners, wild = source.boxes(count, height / scale, width / scale)
    boxes = torch.cat([torch.randint(images, (count, 1)).to(corners), corners], dim=1)
    if count and source.chance(0.05):
        boxes[source.randrange(count), 0] = source.one_of(-1, images, 0.5, 6e4, *NON_FINITE)
        with source.backend.raises_wrong_value("batch index"):
            with_gradient(lambda x: pool(x, source.place(boxes), bins), source.place(input))
        return

    # A huge box has no digits left for its samples. It must only leave the others alone.
    broken = ~corners.isfinite().all(1)
    upstream = source.values(count, channels, *bins, dtype=input.dtype)
    upstream[wild & ~broken] = 0
    pooled, gradient = with_gradient(
        lambda x: pool(x, source.place(boxes), bins), source.place(input), source.place(upstream)
    )
    assert pooled[broken].isnan().all()
    assert_same(pool(source.place(input), source.place(boxes), bins), pooled)

    def expected(corners):
        tame = torch.cat([boxes[~wild, :1].double(), corners], dim=1)
        return with_gradient(
            lambda x: oracle(x, tame, bins, input), input.double(), upstream[~wild]
        )

    corners = corners[~wild].to(sum_dtype(input)).double()
    magnitude = max(largest(input), largest(upstream)) * max(height, width, 100) / 100
    others = map(expected, nudged(corners))
    assert_agrees((pooled[~wild], gradient), expected(corners), others, magnitude)


def _options(source):
    return source.one_of(-1, 0, 1, 2, 2, 3), source.chance(0.5)


def _layout(source):
    return {"memory_format": source.one_of(torch.contiguous_format, torch.channels_last)}


def roi_align(source):
    options = source.one_of(1, 0.25, 0.3, 2), *_options(source)
    _pooling(
        source,
        lambda x, boxes, bins: pyops.roi_align(x, boxes, bins, *options, **_layout(source)),
        lambda x, boxes, bins, _: reference.roi_align(x, boxes, bins, *options),
        options[0],
    )


def multiscale_roi_align(source):
    steps, options = (1, 2, 4)[: source.randint(1, 3)], _options(source)
    rule = {"canonical_scale": source.one_of(11.3, 40.7), "canonical_level": 2}

    def through(function):
        return lambda x, boxes, bins, *_: function(
            [own[:, :, ::s, ::s] for own, s in zip(x.chunk(len(steps)), steps, strict=True)],
            boxes,
            bins,
            [0.5 / step for step in steps],
            *options,
            **rule,
        )

    _pooling(
        source,
        through(pyops.multiscale_roi_align),
        through(reference.multiscale_roi_align),
        0.5,
        len(steps),
    )


def roi_pool(source):
    scale = source.one_of(1, 0.25, 0.3, 2)

    def oracle(x, boxes, bins, given):
        """Bins are cut in the type of the sums. A bin with no number has no reference."""
        dtype = sum_dtype(given)
        pooled = torchvision.ops.roi_pool(x.to(dtype), boxes.to(dtype), bins, scale)
        return pooled.where(pooled > -3e38, torch.nan).double()

    _pooling(
        source,
        lambda x, boxes, bins: pyops.roi_pool(x, boxes, bins, scale, **_layout(source)),
        oracle,
        scale,
    )


def nms(source):
    count = source.sides(1)[0] * source.chance(0.97)
    boxes, scores = source.boxes(count, 30, 30)[0], source.values(count, scale=3)
    classes = torch.randint(source.one_of(1, 1, 3, 40), (count,))
    threshold, most = source.one_of(-1, 0, 0.25, 0.5, 0.7, 1), source.one_of(None, 0, 5, 2**62)
    arguments = source.place(boxes), source.place(scores)
    if classes.any():
        given = source.place(classes.to(source.one_of(*INTEGERS, torch.float32)))
        kept = pyops.batched_nms(*arguments, given, threshold, max_output=most)
    else:
        kept = pyops.nms(*arguments, threshold, max_output=most)
    assert_same(kept.cpu(), kept_boxes(boxes, scores, classes, threshold)[:most])


def paste_masks(source):
    count, size = source.items(), source.sides(2)
    masks = source.values(count, *source.sides(2, room=900), scale=0.5)
    boxes, wild = source.boxes(count, *size)
    convention = {"convention": source.one_of("detectron2", "torchvision")}
    broken = ~boxes.isfinite().all(1)
    upstream = source.values(count, *size, dtype=masks.dtype)
    pasted, gradient = with_gradient(
        lambda x: pyops.paste_masks(x, source.place(boxes), size, None, **convention),
        source.place(masks),
        source.place(upstream),
    )
    assert not pasted[broken].any()
    assert not gradient[broken].any()

    def expected(boxes, change=lambda maps: maps):
        return with_gradient(
            lambda x: reference.paste_masks(x, boxes, size, None, **convention),
            change(masks[~wild]).double(),
            change(upstream[~wild]),
        )

    if not wild.all():
        tame = boxes[~wild].to(sum_dtype(boxes))
        # A float32 position is this uncertain in mask cells, and as many pixels share a cell.
        magnitude = max(largest(masks), largest(upstream)) * max(*size, *masks.shape[1:], 30) / 30
        exact = expected(tame)
        wider = [list(map(spread, exact))], map(expected, [tame], [spread])
        others = itertools.chain(*wider, map(expected, nudged(tame.double())))
        assert_agrees((pasted[~wild], gradient[~wild]), exact, others, magnitude)

    # The other forms are cut from these probabilities, before they are rounded to 16 bits.
    threshold = source.one_of(0.5, 0.125, 0, -1)
    wide = source.backend(masks.to(sum_dtype(masks)), boxes)
    exact = pyops.paste_masks(*wide, size, None, **convention).cpu()
    cut = exact > threshold if convention["convention"] == "torchvision" else exact >= threshold
    cut[broken] = False
    arguments = source.place(masks), source.place(boxes), size, threshold
    settled = ~((exact != 0) & (exact.abs() < 1e-37))  # Subnormals may count as 0.
    dense = pyops.paste_masks(*arguments, **convention).cpu()
    assert_same(dense & settled, cut & settled)
    assert pyops.paste_masks_rle(*arguments, **convention) == pyops.encode_rle(source.place(dense))


def _dense_masks(source, count, size):
    masks = torch.rand(count, *size) < source.one_of(0, 0.02, 0.5, 0.98, 1)
    masks[:, : source.randint(0, size[0] // 2)] = False
    return masks * torch.randint(1, 256, masks.shape).byte() if source.chance(0.3) else masks


def _decoded(strings, size):
    decode = pytest.importorskip("pycocotools.mask").decode
    planes = [torch.from_numpy(decode(string)).bool() for string in strings]
    return torch.stack(planes) if planes else torch.zeros(0, *size, dtype=torch.bool)


def encode_rle(source):
    size = source.sides(2)
    masks = _dense_masks(source, source.items(20), size)
    assert_same(_decoded(pyops.encode_rle(source.place(masks)), size), masks.bool())


def decode_rle(source):
    masks = _dense_masks(source, source.randint(1, 20), source.sides(2)).bool()
    rles = pyops.encode_rle(source.backend(masks))
    assert_same(pyops.decode_rle(rles, source.backend.device).cpu(), masks)


def masks_to_boxes(source):
    masks = _dense_masks(source, source.items(20), source.sides(2))
    if source.chance(0.4):
        masks = source.values(*masks.shape).where(masks.bool(), -0.0)
    assert_same(pyops.masks_to_boxes(source.place(masks)).cpu(), reference.masks_to_boxes(masks))


def mask_iou(source):
    size = source.sides(2)
    a, b = [_dense_masks(source, source.items(20), size) for _ in range(2)]
    given = [source.place(masks) for masks in (a, b)]
    given = [pyops.encode_rle(masks) if source.chance(0.2) else masks for masks in given]
    assert_agrees(pyops.mask_iou(*given), reference.mask_iou(a, b))


CALLS = (
    roi_align,
    multiscale_roi_align,
    roi_pool,
    nms,
    paste_masks,
    encode_rle,
    decode_rle,
    masks_to_boxes,
    mask_iou,
)
