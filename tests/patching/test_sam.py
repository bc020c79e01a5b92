"""SAM's and SAM 2's processors."""

import math
import pickle

import pytest
import torch

import pyops
from tests.helpers import assert_same
from tests.patching.pairs import called_operators, stock_and_patched

transformers = pytest.importorskip("transformers")

OPERATOR = "pyops::resize_masks"
SIZES, INPUT_SIZES = [(37, 50), (90, 61)], [(758, 1024), (1024, 694)]
KINDS = ["SamImageProcessor", "SamImageProcessorPil", "Sam2ImageProcessor"]


def processors(kind, wrapped=True):
    processor = getattr(transformers, kind)()
    wrapper = getattr(transformers, f"{kind.partition('Image')[0]}Processor")
    return stock_and_patched(wrapper(processor) if wrapped else processor)


def arguments(kind):
    """In float64, where no logit comes within rounding of the threshold."""
    masks = [torch.randn(prompts, 3, 16, 16, dtype=torch.float64) for prompts in (1, 2)]
    return [masks, SIZES] if "2" in kind else [masks, SIZES, INPUT_SIZES]


def check(pair, *args, fused, **kwargs):
    stock, patched = [processor.post_process_masks for processor in pair]
    assert (OPERATOR in called_operators(patched, *args, **kwargs)) == fused
    assert_same(patched(*args, **kwargs), stock(*args, **kwargs))


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_masks_are_the_stock_ones(kind, wrapped):
    pair, (masks, *sizes) = processors(kind, wrapped), arguments(kind)
    check(pair, masks, *sizes, fused=True)
    check(pair, [own.numpy() for own in masks], *map(torch.tensor, sizes), 0.4, fused=True)
    check(pair, torch.stack([masks[0], -masks[0]]), *sizes, mask_threshold=-1, fused=True)


def test_sams_own_padding_and_a_crop_that_passes_it():
    masks, sizes, _ = arguments("Sam")
    pad_size = {"height": 40, "width": 48}
    check(processors(KINDS[0]), masks, sizes, [(30, 48), (99, 20)], pad_size=pad_size, fused=True)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (KINDS[0], {"binarize": False}),
        (KINDS[0], {"mask_threshold": -math.inf}),
        (KINDS[2], {"binarize": False}),
        (KINDS[2], {"mask_threshold": torch.tensor([0, 0.5, 1])[:, None, None]}),
        (KINDS[2], {"max_hole_area": 4}),
        (KINDS[2], {"apply_non_overlapping_constraints": True}),
    ],
)
def test_other_options_are_left_to_the_library(kind, options):
    check(processors(kind), *arguments(kind), fused=False, **options)


def test_wrong_masks_get_the_librarys_error():
    with pytest.raises(TypeError, match="Input masks should be"):
        processors(KINDS[2])[1].post_process_masks([[0.0]], [(4, 4)])


@pytest.mark.parametrize("kind", KINDS[::2])
def test_a_wrapping_processor_saves_pickles_and_unpatches(kind, tmp_path):
    stock, patched = processors(kind)
    saved = []
    for name, processor in ("stock", stock), ("patched", patched):
        processor.save_pretrained(tmp_path / name)
        saved.append({path.name: path.read_text() for path in (tmp_path / name).iterdir()})
    assert saved[0] == saved[1] != {}
    copy = pickle.loads(pickle.dumps(patched))
    check((stock, copy), *arguments(kind), fused=True)
    assert {entry.module for entry in pyops.unpatch(copy).changed} == {"image_processor"}
    check((stock, copy), *arguments(kind), fused=False)
