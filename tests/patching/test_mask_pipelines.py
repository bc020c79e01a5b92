"""Transformers' image-segmentation and mask-generation pipelines."""

import numpy as np
import pytest
from PIL import Image

import pyops
from tests.helpers import Recorder, assert_same
from tests.network import require_hub
from tests.patching.examples.mask_queries import PHOTO, image_segmentation, mask_generation
from tests.patching.pairs import stock_and_patched

transformers = pytest.importorskip("transformers")


def with_operators(function, *args, **kwargs):
    with Recorder("pyops") as recorder:
        result = function(*args, **kwargs)
    return result, {operator.name() for operator, _ in recorder.calls}


@pytest.mark.parametrize("subtask", [None, "semantic", "instance"])
def test_image_segmentation(subtask):
    stock, patched = stock_and_patched(image_segmentation())
    found, operators = with_operators(patched, PHOTO, subtask=subtask, threshold=0.5)
    wanted = stock(PHOTO, subtask=subtask, threshold=0.5)
    assert operators
    assert len(wanted) > 1
    for segment, other in zip(found, wanted, strict=True):
        assert segment == other | {"score": pytest.approx(other["score"], abs=2e-6)}
    with pytest.raises(ValueError, match="Subtask other is not supported"):
        patched(PHOTO, subtask="other")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SamImageProcessor", {"points_per_crop": 2, "pred_iou_thresh": 0}),
        ("SamImageProcessorPil", {"points_per_crop": 2, "stability_score_thresh": 0}),
        ("Sam2ImageProcessor", {"points_per_batch": 4, "mask_threshold": 0.5}),
        ("Sam2ImageProcessor", {"crops_n_layers": 1, "stability_score_offset": 0.5}),
        ("Sam2ImageProcessor", {"max_hole_area": 3}),
        ("Sam2ImageProcessor", {"pred_iou_thresh": 1}),
    ],
    ids=str,
)
def test_mask_generation(kind, options):
    stock, patched = stock_and_patched(mask_generation(kind))
    options = {"points_per_crop": 3, "output_rle_mask": True, "output_bboxes_mask": True, **options}

    found, operators = with_operators(patched, PHOTO, **options)
    wanted = stock(PHOTO, **options)
    assert "pyops::mask_statistics" in operators
    assert len(wanted["masks"]) > 1 or options["pred_iou_thresh"] == 1
    assert found.pop("rle_mask") == wanted.pop("rle_mask")
    assert list(map(type, found["masks"])) == list(map(type, wanted["masks"]))
    assert_same(found, wanted)


def test_a_processor_with_a_filter_of_its_own_keeps_it():
    class Processor(transformers.Sam2ImageProcessor):
        def filter_masks(self, masks, *args):
            return super().filter_masks(-masks, *args)

    stock = mask_generation("Sam2ImageProcessor")
    stock.image_processor.__class__ = Processor
    wanted = stock(PHOTO, points_per_crop=2)
    assert "has a filter_masks of its own" in str(pyops.patch(stock))
    assert_same(stock(PHOTO, points_per_crop=2), wanted)


def test_sam_2_on_a_real_photo(data):
    checkpoint = "facebook/sam2.1-hiera-tiny"
    require_hub(checkpoint)
    pipeline = transformers.pipeline("mask-generation", checkpoint, device="cpu")
    photo = Image.open(data / "coco/val2017/000000000139.jpg")
    embed, embeddings = pipeline.model.get_image_embeddings, []

    def embed_once(pixels):
        if not embeddings:
            embeddings.append(embed(pixels))
        return embeddings[0]

    pipeline.model.get_image_embeddings = embed_once
    options = {"points_per_crop": 3, "pred_iou_thresh": 0.5, "stability_score_thresh": 0.8}
    wanted = pipeline(photo, **options)
    pyops.patch(pipeline)
    found = pipeline(photo, **options)
    assert len(wanted["masks"]) > 2
    assert_same(found["scores"], wanted["scores"])
    assert np.mean(np.stack(found["masks"]) != np.stack(wanted["masks"])) < 1e-5
