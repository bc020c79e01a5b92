"""Patched models that earlier releases pickled.

stored/format_1.pt.gz has tiny models that commit 42577ba patched, each with its arguments and the
results that it gave then. It must never be made again.
"""

import gzip
import io
from pathlib import Path

import pytest
import torch
import torchvision

import pyops
from pyops.patching import libraries
from pyops.patching.parts import find_parts
from pyops.patching.swap import restore
from tests.patching.examples import all_examples, built
from tests.patching.pairs import called_operators

STORED = Path(__file__).with_name("stored") / "format_1.pt.gz"


def load():
    return torch.load(io.BytesIO(gzip.decompress(STORED.read_bytes())), weights_only=False)


@torch.no_grad()
def test_they_give_the_same_results_through_the_kernels():
    for name, (model, arguments, expected) in load().items():
        torch.testing.assert_close(model(*arguments), expected, rtol=1e-4, atol=1e-4, msg=name)
        operators = called_operators(model, *arguments)
        assert not [own for own in operators if own.startswith("torchvision::")], name
        assert pyops.unpatch(model).changed
        assert not [part for part in model.modules() if hasattr(part, "_pyops")]


@torch.no_grad()
def test_an_option_holds_where_the_program_has_replaced_the_swapped_step(monkeypatch):
    heads = torchvision.models.detection.roi_heads
    monkeypatch.setattr(heads, "paste_mask_in_image", lambda mask, box, h, w: torch.ones(h, w))
    model, arguments, _ = load()["mask_rcnn"]
    masks = model(*arguments)[0]["masks"]
    assert masks.dtype == torch.bool
    assert masks.all()


@pytest.mark.parametrize(
    ("library", "names"),
    [
        (
            "torchvision",
            "roi_align roi_pool multiscale_roi_align mask_targets keypoints paste_masks "
            "proposal_nms final_nms retinanet_nms fcos_nms ssd_nms simple_logits lraspp_logits",
        ),
        (
            "transformers",
            "segformer_loss segformer_labels segformer_labels_pil vitpose_keypoints "
            "vitpose_keypoints_pil sam_masks sam_masks_pil sam2_masks",
        ),
        ("detectron2", "pooler roi_align paste_masks panoptic_paste_masks"),
    ],
    ids=lambda value: value.split()[0],
)
def test_every_key_that_was_stored_is_still_restored(library, names):
    pytest.importorskip(library)
    models = [built(example) for example in all_examples() if example.library == library]
    parts = [part.value for model in models for part in find_parts("patch", model)]
    classes = {swap.key: type(part) for part in parts for swap in libraries.swaps_for(type(part))}
    for key in [f"{library}:{name}" for name in names.split()]:
        assert [swap.key for swap in restore(classes[key], [key])._pyops_swaps] == [key]
