"""Transformers' semantic segmenters, and ViTPose."""

import inspect
import pickle
from types import SimpleNamespace

import pytest
import torch

import pyops
from pyops.patching import checks, libraries
from tests.helpers import assert_same
from tests.patching.examples.transformers import SEGMENTERS, segmentation_batch, segmenter
from tests.patching.pairs import called_operators, stock_and_patched

transformers = pytest.importorskip("transformers")


def segformer(classes=5):
    return segmenter("Segformer", classes).float()


def batch(classes=5, count=2):
    labels = torch.randint(classes, (count, 40, 36)).where(torch.rand(count, 40, 36) < 0.9, 255)
    return {"pixel_values": torch.rand(count, 3, 32, 32), "labels": labels}


def test_every_semantic_segmenter_of_this_release_is_swapped():
    from transformers.models.auto import modeling_auto

    for name in modeling_auto.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES.values():
        kind = getattr(transformers, name)
        (swap,) = libraries.swaps_for(kind)
        assert checks.check(swap, kind)


@pytest.mark.parametrize("name", SEGMENTERS)
def test_outputs_loss_and_gradients(name):
    inputs, models = segmentation_batch(), stock_and_patched(segmenter(name))
    for options in {}, {"return_dict": False}, {"output_hidden_states": True}, {"labels": None}:
        expected, actual = [model(**inputs | options) for model in models]
        assert type(actual) is type(expected)
        torch.testing.assert_close(actual[:], expected[:])
    for model in models:
        model(**inputs).loss.backward()
    torch.testing.assert_close(*[[own.grad for own in model.parameters()] for model in models])
    operators = called_operators(models[1], **inputs)
    assert "pyops::cross_entropy" in operators
    assert "aten::_log_softmax" not in operators


@pytest.mark.parametrize("name", ["Segformer", "UperNet"])
def test_probabilities_as_labels(name):
    inputs = segmentation_batch() | {"labels": torch.rand(2, 5, 32, 32, dtype=torch.float64)}
    models = stock_and_patched(segmenter(name))
    for model in models:  # Torch takes no ignored label with them.
        model.config.semantic_loss_ignore_index = model.config.loss_ignore_index = -100
    assert_same(*[model(**inputs)[:] for model in models])


def test_a_loss_function_that_is_set_later():
    _, model = stock_and_patched(segmenter("Beit"))
    model.loss_function = lambda *args, **kwargs: torch.tensor(7.0)
    assert model(**segmentation_batch()).loss == 7
    assert pyops.patch(model).skipped[0].reason == "it has a loss_function of its own"


def test_one_class_keeps_its_own_loss():
    model, inputs = segformer(1), batch(2)
    expected = model(**inputs)
    assert "sigmoid" in pyops.patch(model).skipped[0].reason
    assert_same(model(**inputs), expected)


def test_segformer_keeps_its_signature_and_saves_as_the_stock_model(tmp_path):
    stock, patched = stock_and_patched(segformer())
    assert inspect.signature(type(patched).forward) == inspect.signature(type(stock).forward)
    patched.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForSemanticSegmentation.from_pretrained(tmp_path)
    assert type(loaded) is type(stock)
    assert_same(loaded.state_dict(), stock.state_dict())


@pytest.mark.parametrize("name", ["Segformer", "Beit"])
def test_it_compiles_whole_and_runs_under_autocast(name):
    inputs, models = batch(), stock_and_patched(segmenter(name).float())
    expected = models[1](**inputs).loss  # A first call installs hooks, which no graph can hold.
    assert_same(torch.compile(models[1], fullgraph=True, backend="eager")(**inputs).loss, expected)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(*[model(**inputs).loss for model in models], rtol=1e-2, atol=0)


def test_the_trainer_with_gradient_accumulation(tmp_path):
    pytest.importorskip("accelerate")
    data = batch(count=12)
    examples = [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        max_steps=4,
        optim="sgd",
        learning_rate=0.1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    runs = []
    for model in stock_and_patched(segformer()):
        trainer = transformers.Trainer(model, arguments, train_dataset=examples)
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        runs.append((losses, trainer.evaluate(examples)["eval_loss"], model.state_dict()))
    assert len(runs[0][0]) == 4
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "model", ["Segformer", "Beit", "DPT", "MobileViT", "MobileNetV2", "Sapiens2"]
)
@pytest.mark.parametrize("sizes", [None, [(20, 31), (9, 8)], torch.tensor([[20, 31], [9, 8]])])
def test_the_segmenters_post_processing(model, sizes):
    kind = f"{model}ImageProcessor"
    stock, patched = stock_and_patched(getattr(transformers, kind)())
    outputs = SimpleNamespace(logits=torch.randn(2, 5, 8, 8, dtype=torch.float64))
    plain = sizes.tolist() if torch.is_tensor(sizes) else sizes
    process = patched.post_process_semantic_segmentation
    assert_same(process(outputs, sizes), stock.post_process_semantic_segmentation(outputs, plain))
    assert "pyops::upsample_argmax" in called_operators(process, outputs, target_sizes=sizes)
    assert patched.to_json_string() == stock.to_json_string()
    assert pyops.unpatch(pickle.loads(pickle.dumps(patched))).changed


def test_segformers_scores_and_one_class_are_left_to_the_library():
    stock, patched = stock_and_patched(transformers.SegformerImageProcessor())
    for classes, options in (1, {}), (3, {"return_segmentation_scores": True}):
        outputs = SimpleNamespace(logits=torch.randn(1, classes, 4, 4))
        assert_same(
            *[
                p.post_process_semantic_segmentation(outputs, [(9, 9)], **options)
                for p in (stock, patched)
            ]
        )


@pytest.mark.parametrize("kind", ["VitPoseImageProcessor", "VitPoseImageProcessorPil"])
@pytest.mark.parametrize("options", [{}, {"kernel_size": 4, "threshold": 0.5}])
def test_vitposes_decoding(kind, options):
    maps, _ = pyops.render_heatmaps(torch.rand(3, 17, 2) * torch.tensor([47, 63]), (64, 48), 2)
    outputs = SimpleNamespace(heatmaps=maps * (0.1 + torch.rand(3, 17, 1, 1)))
    boxes = [[[10, 20, 100, 200], [50, 5, 300, 90]], [[0, 0, 64, 64]]]
    stock, patched = stock_and_patched(getattr(transformers, kind)())
    expected, actual = [
        p.post_process_pose_estimation(outputs, boxes, **options) for p in (stock, patched)
    ]
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3)
    assert "pyops::decode_heatmaps" in called_operators(
        patched.post_process_pose_estimation, outputs, boxes
    )
