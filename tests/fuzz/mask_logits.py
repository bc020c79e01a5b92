"""Generated calls of the ops on whole-image mask logits."""

import pyops
from tests.helpers import assert_same
from tests.ops.mask_oracles import assert_measured, assert_merged, assert_resized, cut_to_boxes


def _arguments(source):
    """Masks, the image's size, and keywords that all of the ops take."""
    leading = [source.items() for _ in range(source.one_of(1, 2, 2, 3))]
    masks, size = source.values(*leading, *source.sides(2)), source.sides(2)
    if source.chance(0.5):  # Masks far from the threshold, which the kernels need not resize.
        masks += 8 * source.values(*leading, 1, 1, dtype=masks.dtype)
    options = {"threshold": source.one_of(0, 0, 0.5, -1)}
    if source.chance(0.6):
        padded = source.sides(2)
        kept = [source.randint(1, side) for side in padded]
        offset = [source.randint(0, side - part) for side, part in zip(padded, kept, strict=True)]
        options |= {"padded_size": padded, "input_size": kept, "input_offset": offset}
    return source.place(masks), size, options


def resize_masks(source):
    masks, size, options = _arguments(source)
    resized = pyops.resize_masks(masks, size, **options)
    assert_resized(resized, masks, size, **options)
    if source.chance(0.6):
        boxes = source.boxes(masks.shape[:-2].numel(), *size)[0].view(*masks.shape[:-2], 4)
        options["boxes"], expected = source.place(boxes), cut_to_boxes(resized, boxes)
        resized = pyops.resize_masks(masks, size, **options)
        assert_same(resized.cpu(), expected)
    encoded = pyops.resize_masks_rle(masks, size, **options)
    assert encoded == pyops.encode_rle(resized.flatten(0, -3))


def mask_statistics(source):
    masks, size, options = _arguments(source)
    options["stability_offset"] = source.one_of(0, 0.25, 1)
    assert_measured(pyops.mask_statistics(masks, size, **options), masks, size, **options)


def merge_masks(source):
    masks, size, options = _arguments(source)
    scores = source.place(source.values(*masks.shape[:-2]))
    options["activation"] = source.one_of("sigmoid", "sigmoid", "identity", "step")
    assert_merged(pyops.merge_masks(masks, scores, size, **options), masks, scores, size, **options)


CALLS = (resize_masks, mask_statistics, merge_masks)
