"""Seeded cases that no kernel was tuned to, for the sweep."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from pyops.bench.case import Case, Drawn, Workload
from pyops.bench.cases import (
    _inputs,
    confusion_matrix,
    cross_entropy,
    deformable_attention,
    heatmaps,
    losses,
    mask_logits,
    nms,
    paste_masks,
    resize_masks,
    rle,
    roi_align,
    roi_pool,
    rotated,
)
from pyops.bench.style import LAYOUTS, Style
from pyops.io.folders import list_images
from pyops.io.images import read_values

T = TypeVar("T")
Build = partial[Workload]

# Multiples of the work of an op's usual case.
_SIZES = (1e-5, 1e-3, 0.004, 0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 1, 2, 10)
_CHANNELS = (1, 3, 17, 96, 256, 2048)
_CLASSES = (2, 3, 7, 21, 59, 171, 1000)
_DTYPES = (torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.float64)
_LABEL_TYPES = (torch.int64, torch.int64, torch.uint8, torch.int32, torch.int16)
_BINS = ((7, 7), (14, 14), (1, 1), (5, 9), (28, 28))
_MAX_LABEL_MAPS = 64


class Dealer:
    """Draws one op's options without replacement, so that a few cases cover every value.

    Each option has a deck of its values, which is shuffled again when it runs out.
    """

    def __init__(self, op: str, seed: int, maps: Sequence[Tensor]) -> None:
        self.random = random.Random(f"{op} {seed}")
        self._maps = maps
        self._decks: dict[str, list[Any]] = {}

    def __call__(self, name: str, *options: T) -> T:
        deck = self._decks.setdefault(name, [])
        if not deck:
            deck.extend(self.random.sample(options, len(options)))
        return deck.pop()

    def flag(self, name: str) -> bool:
        return self(name, False, True)

    def style(
        self, *, backward: bool = False, module: bool = False, compiles: bool = True
    ) -> Style:
        second: Any = "module" if module else "function"
        third: Any = "compiled" if compiles else second
        return Style(
            self("dtype", *_DTYPES),
            self("layout", "contiguous", "channels_last", *LAYOUTS),
            self("passes", "forward", "both") if backward else "forward",
            self("interface", "function", "function", second, second, third),
        )

    def work(self, usual: float, style: Style) -> float:
        """A random multiple of `usual`. It is halved for float64, so that the peers fit memory."""
        size = self("size", *_SIZES) * self.random.uniform(0.75, 1)
        return usual * size / (2 if style.dtype == torch.float64 else 1)

    def sides(self, pixels: float, min_side: int = 1, max_side: int = 4000) -> tuple[int, int]:
        side, aspect = math.sqrt(pixels), self.random.uniform(0.6, 1.25)
        height, width = [
            min(max(round(side * a), min_side), max_side) for a in (aspect, 1 / aspect)
        ]
        return height, width

    def shape(self, values: float, channels: int, min_side: int = 2) -> tuple[int, int, int, int]:
        images = self("images", 1, 2, 3, 8)
        return images, channels, *self.sides(values / images / channels, min_side)

    def labels(self, classes: int) -> dict[str, Any]:
        label_type = self("label_type", *_LABEL_TYPES)
        if label_type == torch.uint8 and classes > 255:
            label_type = torch.int16
        return {"label_type": label_type, "maps": self._maps if self.flag("regions") else ()}


def _count(value: float, limit: int) -> int:
    return min(max(round(value), 1), limit)


def _regions(deal: Dealer, style: Style, ratio: int) -> dict[str, Any]:
    """A map and boxes. The work is counted in samples, or in covered pixels if `ratio` is 0."""
    work, channels = deal.work(1, style), deal("channels", *_CHANNELS)
    shape = deal.shape(34e6 * min(work, work**0.7 / 2) * deal("map", 0.1, 0.5, 1), channels, 5)
    bins = deal("bins", *_BINS)
    samples = bins[0] * bins[1] * max(ratio, 1) ** 2
    if ratio <= 0:
        samples += int((0.4 * shape[2]) ** 2)
    return {
        "count": _count(5e7 * work / channels / samples, 20_000),
        "shape": shape,
        "bins": bins,
        "clustered": deal.flag("clustered"),
    }


def _roi_align(deal: Dealer) -> Build:
    style, ratio = deal.style(backward=True, module=True), deal("ratio", 2, 2, -1, -1, 1, 3)
    options = _regions(deal, style, ratio)
    options |= {"stride": deal("stride", 1, 4, 16, 3.3, 11.7), "aligned": deal.flag("aligned")}
    few_channels = options["shape"][1] <= 3 and ratio > 0  # Else `grid_sample` is far slower.
    return partial(
        roi_align.one_level, style=style, ratio=ratio, plain_peer=few_channels, **options
    )


def _multiscale_roi_align(deal: Dealer) -> Build:
    style = deal.style(backward=True, module=True)
    options = _regions(deal, style, 2)
    images, channels, *sides = options["shape"]
    # Torchvision guesses wrong scales for smaller images.
    options["shape"] = images, channels, *[min(max(4 * side - 1, 65), 3001) for side in sides]
    return partial(roi_align.pyramid, style=style, ratio=deal("ratio", 2, 2, 0), **options)


def _roi_pool(deal: Dealer) -> Build:
    style = deal.style(backward=True, module=True)
    stride = deal("stride", 1, 4, 16, 3.3, 11.7)
    return partial(roi_pool.pooling, style=style, stride=stride, **_regions(deal, style, 0))


def _deformable_attention(deal: Dealer) -> Build:
    style = deal.style(backward=True)
    images, heads = deal("images", 1, 2, 3, 8), deal("heads", 1, 3, 8, 8, 16)
    channels = deal("channels", 3, 16, 24, 32, 32, 64, 128)
    points = deal("points", (4, 4, 4, 4), (4, 4, 4), (2,), (3, 6, 3), (8, 8), (1, 1, 1, 1, 1))
    # The peers hold every sample, so the largest cases are smaller than other ops'.
    samples = min(deal.work(35e6, style), 1e8)
    queries = _count(samples / images / heads / channels / sum(points), 100_000)
    is_decoder = deal("decoder", False, False, True)
    cells = queries
    if is_decoder:
        queries = min(queries, 900)
        cells = min(30 * queries, _count(3e7 / images / heads / channels, 30_000))
    return partial(
        deformable_attention.attention,
        style=style,
        size=deal.sides(0.75 * cells, 2),
        images=images,
        queries=queries if is_decoder else None,
        heads=heads,
        channels=channels,
        points=points,
        placement=deal("placement", "near", "near", "near", "piled"),
    )


def _nms(deal: Dealer, batched: bool = False) -> Build:
    return partial(
        nms.suppression,
        style=deal.style(),
        count=_count(5000 * deal.work(1, Style()) ** 0.6, 50_000),
        classes=deal("classes", *_CLASSES) if batched else None,
        threshold=deal("threshold", 0.3, 0.5, 0.7, 0.9) + 1e-4,  # Peers round a tie in any way.
        clustered=deal.flag("clustered"),
        max_output=deal("max_output", None, None, 100),
    )


def _rotated(deal: Dealer) -> dict[str, Any]:
    longest = deal("longest", 30, 100, 300, 1500)
    return {
        "style": deal.style(),
        "longest": longest,
        "overlap": deal("overlap", "exact", "probiou"),
    }


def _box_iou_rotated(deal: Dealer) -> Build:
    pairs = deal.work(1e6, Style())
    rows = _count(math.sqrt(pairs * deal("aspect", 1, 1, 0.01, 100)), 100_000)
    counts = rows, _count(pairs / rows, 100_000)
    return partial(rotated.overlaps, counts=counts, **_rotated(deal))


def _nms_rotated(deal: Dealer) -> Build:
    return partial(
        rotated.suppression,
        count=_count(math.sqrt(deal.work(2e6, Style())), 5000),
        threshold=deal("threshold", 0.1, 0.3, 0.5, 0.7),
        clustered=deal.flag("clustered"),
        **_rotated(deal),
    )


def _images(deal: Dealer, style: Style) -> dict[str, Any]:
    pixels = deal.work(100 * 800 * 1333, style)
    count = deal("count", 1, 7, 30, 100, 1000)
    size = deal.sides(pixels / count, 16, 3000)
    return {"count": _count(pixels / size[0] / size[1], 2000), "size": size}


def _pasted(deal: Dealer, style: Style) -> dict[str, Any]:
    convention = deal("convention", "torchvision", "detectron2")
    return {"side": deal("side", 14, 28, 33, 112), "convention": convention, **_images(deal, style)}


def _paste_masks(deal: Dealer) -> Build:
    style = deal.style(backward=True)
    options = _pasted(deal, style)
    threshold = deal("threshold", 0.5, 0.5, 0.3, None) if style.passes == "forward" else None
    if threshold is None:
        options["count"] = _count(options["count"] / 4, 2000)
    if style.passes == "both":  # The peers' backward copies every image for every mask.
        options["count"] = min(options["count"], 12)
    # Eager `grid_sample` holds a grid of two floats for each pixel.
    fits = options["count"] * math.prod(options["size"]) < 1.2e8
    return partial(paste_masks.paste, style=style, threshold=threshold, plain_peer=fits, **options)


def _resize_masks(deal: Dealer) -> Build:
    style, padded = deal.style(), deal.flag("padded")
    pixels = deal.work(48 * 480 * 640, style)
    side = min(deal("side", 256, 256, 64, 33), max(round(math.sqrt(pixels / 3)), 4))
    size = deal.sides(min((side * deal("scale", 0.3, 0.7, 1.3, 2, 4, 13)) ** 2, pixels / 3), 4)
    # The peers hold every padded mask.
    prompts = _count(pixels / 3 / max(math.prod(size), side**2 * (8 if padded else 1)), 2000)
    return partial(
        resize_masks.resize, style=style, prompts=prompts, side=side, size=size, padded=padded
    )


def _mask_logits(build: Callable[..., Workload], deal: Dealer, compiles: bool = True) -> Build:
    style, letterbox = deal.style(compiles=compiles), deal.flag("letterbox")
    pixels = deal.work(20 * 480 * 640, style)
    side = min(deal("side", 160, 256, 96, 33), max(round(math.sqrt(pixels / 3)), 4))
    size = deal.sides(min((side * deal("scale", 0.5, 1, 2.5, 4, 9)) ** 2, pixels / 3), 4)
    # The peers hold every padded mask.
    count = _count(pixels / max(math.prod(size), side**2 * (16 if letterbox else 1)), 300)
    return partial(build, style=style, count=count, side=side, size=size, letterbox=letterbox)


def _blobs(deal: Dealer) -> int:
    return deal("blobs", 2, 5, 5, 14)


def _paste_masks_rle(deal: Dealer) -> Build:
    style = deal.style(compiles=False)
    return partial(rle.pasting, style=style, blobs=_blobs(deal), **_pasted(deal, style))


def _encode_rle(deal: Dealer) -> Build:
    style = Style(torch.bool, deal.style().layout)
    return partial(rle.encoding, style=style, blobs=_blobs(deal), **_images(deal, style))


def _decode_rle(deal: Dealer) -> Build:
    style = Style(torch.bool)
    return partial(rle.decoding, style=style, blobs=_blobs(deal), **_images(deal, style))


def _masks_to_boxes(deal: Dealer) -> Build:
    drawn = deal.style()
    dtype = deal("mask_type", torch.bool, torch.bool, torch.uint8, drawn.dtype)
    count, size = _images(deal, Style()).values()
    return partial(
        rle.bounding,
        style=Style(dtype, drawn.layout, "forward", drawn.interface),
        count=_count(count / dtype.itemsize, 2000),
        size=size,
        blobs=_blobs(deal),
    )


def _mask_iou(deal: Dealer) -> Build:
    encoded = deal("encoded", False, False, False, True)
    drawn = deal.style(compiles=not encoded)
    style = Style(torch.bool, drawn.layout, "forward", drawn.interface)
    count, size = _images(deal, Style(torch.float64)).values()
    counts = count, _count(count * deal("share", 0.1, 0.3, 1), count)
    return partial(
        rle.overlaps, style=style, counts=counts, size=size, blobs=_blobs(deal), encoded=encoded
    )


def _logits(deal: Dealer, style: Style, min_side: int) -> tuple[int, int, int, int]:
    return deal.shape(deal.work(40e6, style), deal("classes", *_CLASSES), min_side)


def _stride(deal: Dealer) -> float:
    return deal("stride", 4, 4, 8, 16, 2, 1.3, 3.7, 0.7)


def _cross_entropy(deal: Dealer, resized: bool = False) -> Build:
    style = deal.style(backward=True, module=True)
    shape = _logits(deal, style, 4 if resized else 2)
    options = deal.labels(shape[1])
    if not resized and deal("rows", False, False, False, True):
        shape, options["maps"] = (shape[0] * shape[2] * shape[3], shape[1], 1, 1), ()
    return partial(
        cross_entropy.loss,
        style=style,
        shape=shape,
        stride=_stride(deal) if resized else 1,
        weighted=deal("weighted", False, False, True),
        smoothing=deal("smoothing", 0, 0, 0, 0.1),
        reduction=deal("reduction", "mean", "mean", "mean", "none"),
        **options,
    )


def _class_losses(deal: Dealer) -> dict[str, Any]:
    style = deal.style(backward=True, module=True)
    shape = deal.shape(deal.work(20e6, style), deal("classes", 1, 1, *_CLASSES), 4)
    stride = _stride(deal) if deal.flag("resized") else 1
    return {"style": style, "shape": shape, "stride": stride, **deal.labels(shape[1])}


def _dice_loss(deal: Dealer) -> Build:
    return partial(losses.dice, with_cross_entropy=deal.flag("added"), **_class_losses(deal))


def _binary_cross_entropy(deal: Dealer) -> Build:
    return partial(losses.binary, gamma=deal("gamma", 0, 2, 2, 1.5), **_class_losses(deal))


def _upsample_argmax(deal: Dealer) -> Build:
    style = deal.style()
    shape = _logits(deal, style, 4)
    return partial(confusion_matrix.argmax, style=style, shape=shape, stride=_stride(deal))


def _confusion_matrix(deal: Dealer) -> Build:
    style, stride = deal.style(module=True), deal("source", None, None, 1, 1, 4, 3.7)
    shape = _logits(deal, style, 4)
    if stride is None:
        shape = shape[0], shape[1], *deal.sides(math.prod(shape[1:]) / 19, 4)
    options = {"ignores": deal.flag("ignores"), **deal.labels(shape[1])}
    return partial(confusion_matrix.counting, style=style, stride=stride, shape=shape, **options)


def _heatmaps(deal: Dealer, values: float) -> tuple[int, int, int, int]:
    size = deal.sides(deal("pixels", 400, 3072, 3072, 7000, 70_000), 19)
    channels = _count(values / size[0] / size[1], deal("channels", 1, 3, 17, 17, 133, 2048))
    return _count(values / channels / size[0] / size[1], 20_000), channels, *size


def _decode_heatmaps(deal: Dealer) -> Build:
    style = deal.style()
    shape, refined = _heatmaps(deal, deal.work(13e6, style)), deal("refined", True, True, False)
    return partial(heatmaps.decoding, style=style, shape=shape, refined=refined)


def _soft_argmax(deal: Dealer) -> Build:
    style = deal.style(backward=True)
    return partial(heatmaps.expectation, style=style, shape=_heatmaps(deal, deal.work(13e6, style)))


def _heatmaps_to_keypoints(deal: Dealer) -> Build:
    style, max_side = deal.style(), deal("max_side", 30, 150, 600)
    maps = deal.work(340, style) * 600 / max_side
    channels = _count(maps, deal("channels", 1, 3, 17, 17, 133))
    shape = _count(maps / channels, 500), channels, *deal.sides(deal("pixels", 700, 3136, 12e3), 19)
    return partial(heatmaps.keypoints, style=style, shape=shape, max_side=max_side)


def _heatmap_peaks(deal: Dealer) -> Build:
    style = deal.style()
    shape = _heatmaps(deal, deal.work(5e6, style))
    k = _count(math.prod(shape[1:]) / 30, deal("k", 1, 40, 100, 1000))
    return partial(heatmaps.peaks, style=style, shape=shape, k=k)


OPS: dict[str, Callable[[Dealer], Build]] = {
    "roi_align": _roi_align,
    "multiscale_roi_align": _multiscale_roi_align,
    "roi_pool": _roi_pool,
    "deformable_attention": _deformable_attention,
    "nms": _nms,
    "batched_nms": partial(_nms, batched=True),
    "box_iou_rotated": _box_iou_rotated,
    "nms_rotated": _nms_rotated,
    "paste_masks": _paste_masks,
    "paste_masks_rle": _paste_masks_rle,
    "resize_masks": _resize_masks,
    "resize_masks_in_boxes": partial(_mask_logits, mask_logits.cutting),
    "resize_masks_rle": partial(_mask_logits, mask_logits.encoding, compiles=False),
    "mask_statistics": partial(_mask_logits, mask_logits.measuring),
    "merge_masks": partial(_mask_logits, mask_logits.merging),
    "encode_rle": _encode_rle,
    "decode_rle": _decode_rle,
    "masks_to_boxes": _masks_to_boxes,
    "mask_iou": _mask_iou,
    "cross_entropy": _cross_entropy,
    "upsample_cross_entropy": partial(_cross_entropy, resized=True),
    "binary_cross_entropy": _binary_cross_entropy,
    "dice_loss": _dice_loss,
    "upsample_argmax": _upsample_argmax,
    "confusion_matrix": _confusion_matrix,
    "decode_heatmaps": _decode_heatmaps,
    "soft_argmax": _soft_argmax,
    "heatmaps_to_keypoints": _heatmaps_to_keypoints,
    "heatmap_peaks": _heatmap_peaks,
}


def _describe_option(name: str, value: Any) -> str:
    if isinstance(value, Style):
        return f"{value.dtype} {value.layout} {value.passes} {value.interface}"
    if name == "maps":
        return "regions" if value else ""
    if isinstance(value, bool) or value is None:
        return name if value else ""
    return f"{name}={'x'.join(map(str, value)) if isinstance(value, tuple) else value}"


def drawn_cases(seeds: Sequence[int], count: int, labels: Path | None = None) -> list[Case]:
    """`count` cases of each op from each seed.

    Cases that use realistic label maps take them from the folder `labels`, or else generate them.
    """
    torch.manual_seed(0)
    maps = (
        [read_values(p) for p in list_images(labels)[:_MAX_LABEL_MAPS]]
        if labels
        else _inputs.scenes()
    )
    drawn = []
    for (op, draw), seed in itertools.product(OPS.items(), seeds):
        deal = Dealer(op, seed, maps)
        for number in range(count):
            build = draw(deal)
            words = [_describe_option(*item) for item in build.keywords.items()]
            one_thread = deal("one_thread", False, False, True)
            title = " ".join(filter(None, [*words, _describe_option("one_thread", one_thread)]))
            backward = build.keywords["style"].passes != "forward"
            drawn.append(
                Case(
                    f"{op}/{seed}.{number:02}",
                    title.replace("torch.", ""),
                    build,
                    drawn=Drawn(op, seed, backward, one_thread),
                )
            )
    return drawn
