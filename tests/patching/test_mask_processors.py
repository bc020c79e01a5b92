"""The post-processing of DETR, MaskFormer, Mask2Former, OneFormer and EoMT."""

import warnings

import pytest
import torch

from tests.helpers import Recorder, assert_same
from tests.patching.examples.mask_queries import model_outputs, query_processor
from tests.patching.pairs import stock_and_patched

transformers = pytest.importorskip("transformers")

MODELS = ("Detr", "MaskFormer", "Mask2Former", "OneFormer", "Eomt")
TASKS = ("semantic", "instance", "panoptic")
SIZES = [(45, 70), (61, 33)]


def processors(*args, **settings):
    return stock_and_patched(query_processor(*args, **settings))


def check(pair, task, outputs, fused=True, **options):
    """Returns the results, once they are found equal."""
    stock, patched = [getattr(each, f"post_process_{task}_segmentation") for each in pair]
    given = outputs.pred_masks.clone()
    with Recorder("pyops") as recorder:
        actual = patched(outputs, **options)
    assert bool(recorder.calls) == fused
    assert_same(outputs.pred_masks, given)
    expected = stock(outputs, **options)
    if task == "semantic":
        assert_same(actual, expected)
        return actual
    for found, wanted in zip(actual, expected, strict=True):
        assert found["segments_info"] == [
            info | {"score": pytest.approx(info["score"], abs=2e-6)}
            for info in wanted["segments_info"]
        ]
        if isinstance(wanted["segmentation"], list):
            assert found["segmentation"] == wanted["segmentation"]
        else:
            assert_same(found["segmentation"], wanted["segmentation"])
    return actual


@pytest.mark.parametrize("backend_name", ["", "Pil"])
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("model", MODELS)
def test_results_are_the_stock_ones(model, task, backend_name):
    results = check(processors(model, backend_name), task, model_outputs(), target_sizes=SIZES)
    assert task == "semantic" or len(results[0]["segments_info"]) > 1


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("model", MODELS[:-1])
def test_without_target_sizes(model, task):
    check(processors(model), task, model_outputs(1))


@pytest.mark.parametrize("task", TASKS[1:])
@pytest.mark.parametrize("model", MODELS)
def test_an_image_without_objects(model, task):
    pair, outputs = processors(model), model_outputs(1, objects=0)
    stock, patched = [getattr(each, f"post_process_{task}_segmentation") for each in pair]
    found, wanted = [each(outputs, target_sizes=SIZES[:1])[0] for each in (patched, stock)]
    assert found["segments_info"] == wanted["segments_info"] == []
    assert_same(found["segmentation"], wanted["segmentation"])


LENIENT = {"threshold": 0, "mask_threshold": 0, "overlap_mask_area_threshold": 0}


@pytest.mark.parametrize(
    ("model", "task", "options"),
    [
        ("Detr", "panoptic", {"label_ids_to_fuse": {0, 1}, "overlap_mask_area_threshold": 0.1}),
        ("Detr", "panoptic", LENIENT),
        ("Detr", "instance", {"return_coco_annotation": True, "mask_threshold": 0.2}),
        ("MaskFormer", "instance", {"return_coco_annotation": True}),
        ("MaskFormer", "instance", {"return_binary_maps": True, "threshold": 0}),
        ("MaskFormer", "instance", {"target_sizes": [(3, 2), (2, 50)], "threshold": 0}),
        ("MaskFormer", "semantic", {"target_sizes": [(3, 2), (2, 50)]}),
        ("OneFormer", "instance", {"is_demo": False}),
        ("OneFormer", "instance", {"task_type": "panoptic", "return_coco_annotation": True}),
        ("Eomt", "panoptic", {"stuff_classes": [0, 1], "overlap_mask_area_threshold": 0.1}),
        ("Eomt", "panoptic", LENIENT),
        ("Eomt", "panoptic", {"mask_threshold": 0.9}),
        ("Eomt", "instance", {"threshold": 0, "size": {"shortest_edge": 30, "longest_edge": None}}),
    ],
    ids=str,
)
def test_options(model, task, options):
    has_stuff = options.get("task_type") == "panoptic"
    pair = processors(model, **({"metadata": {"thing_ids": [0, 2]}} if has_stuff else {}))
    check(pair, task, model_outputs(), **{"target_sizes": SIZES, **options})


def test_eomt_joins_the_patches_of_an_image():
    pair = processors("Eomt", size={"shortest_edge": 40, "longest_edge": None}, do_split_image=True)
    offsets = pair[0]([torch.zeros(3, *size) for size in SIZES])["patch_offsets"]
    assert len(offsets) == 4
    check(pair, "semantic", model_outputs(4, patch_offsets=offsets), target_sizes=SIZES)


@pytest.mark.parametrize(
    ("model", "task", "options"),
    [
        ("MaskFormer", "semantic", {"return_segmentation_scores": True}),
        ("OneFormer", "panoptic", {"target_sizes": [(9, 70), (9, 70)]}),  # It antialiases.
        ("Detr", "panoptic", {"threshold": torch.tensor(0.5)}),
        ("Eomt", "panoptic", {"mask_threshold": 1}),
    ],
    ids=str,
)
def test_other_options_are_left_to_the_library(model, task, options):
    check(processors(model), task, model_outputs(), False, **{"target_sizes": SIZES, **options})


def test_wrong_arguments_get_the_librarys_errors():
    patched, outputs = processors("MaskFormer")[1], model_outputs()
    with pytest.raises(ValueError, match="as many target sizes"):
        patched.post_process_semantic_segmentation(outputs, SIZES[:1])
    with pytest.raises(ValueError, match="can not be both"):
        patched.post_process_instance_segmentation(
            outputs, return_coco_annotation=True, return_binary_maps=True
        )
    with pytest.raises(TypeError, match="unexpected keyword argument 'size'"):
        patched.post_process_panoptic_segmentation(outputs, size=3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("task", TASKS[1:])
@pytest.mark.parametrize("model", ["Mask2Former", "Eomt"])
def test_narrow_types(model, task, dtype):
    outputs = model_outputs(1, dtype=dtype)
    stock, patched = [
        getattr(each, f"post_process_{task}_segmentation") for each in processors(model)
    ]
    found = patched(outputs, target_sizes=SIZES[:1])[0]["segmentation"]
    assert found.dtype == stock(outputs, target_sizes=SIZES[:1])[0]["segmentation"].dtype
    if model == "Eomt":  # Its 16-bit bids tie wherever two sure masks overlap, and ours do not.
        outputs.masks_queries_logits = outputs.masks_queries_logits.float()
    wanted = stock(outputs, target_sizes=SIZES[:1])[0]["segmentation"]
    assert (found != wanted).float().mean() < (0.01 if dtype == torch.bfloat16 else 0.001)


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("model", MODELS)
def test_a_gpu_gives_the_same_map_and_is_seldom_waited_for(backend, model, task):
    post_process = getattr(processors(model)[1], f"post_process_{task}_segmentation")
    outputs = model_outputs(1)
    wanted = post_process(outputs, target_sizes=SIZES[:1])[0]
    outputs.logits = outputs.class_queries_logits = backend(outputs.logits)
    outputs.pred_masks = outputs.masks_queries_logits = backend(outputs.pred_masks)
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            found = post_process(outputs, target_sizes=SIZES[:1])[0]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) <= 3
    if task != "semantic":
        found, wanted = found["segmentation"], wanted["segmentation"]
    assert_same(found.cpu(), wanted)
