"""`patch` and `unpatch` find a model inside whatever holds it."""

import copy
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torch import nn

import pyops
from tests.helpers import assert_same
from tests.patching.examples.torchvision import detect, rcnn
from tests.patching.examples.transformers import segment, segmenter
from tests.patching.pairs import called_operators

transformers = pytest.importorskip("transformers")


def places(report):
    return [entry.module for entry in report.changed]


def test_a_pipeline():
    processor = transformers.SegformerImageProcessor(size={"height": 32, "width": 32})
    pipeline = transformers.pipeline(
        "image-segmentation", segmenter().float(), image_processor=processor, device="cpu"
    )
    photo = Image.effect_noise((40, 30), 80).convert("RGB")
    expected = pipeline(photo)
    assert sorted(places(pyops.patch(pipeline))) == ["(pipeline)", "image_processor", "model"]
    assert "pyops::upsample_argmax" in called_operators(pipeline, photo)
    assert pipeline(photo) == expected
    assert len(pyops.unpatch(pipeline).changed) == 3


def test_transformers_trainer(tmp_path):
    pytest.importorskip("accelerate")
    arguments = transformers.TrainingArguments(tmp_path, report_to="none", use_cpu=True)
    processor = transformers.SegformerImageProcessor()
    trainer = transformers.Trainer(segmenter(), arguments, processing_class=processor)
    assert places(pyops.patch(trainer)) == ["model", "processing_class"]


def test_lightnings_trainer_and_a_module_that_keeps_a_processor():
    lightning = pytest.importorskip("lightning")
    module = lightning.LightningModule()
    module.net, module.processor = segmenter(), transformers.SegformerImageProcessor()
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.strategy.connect(module)
    assert places(pyops.patch(trainer)) == ["lightning_module.net", "lightning_module.processor"]


@pytest.mark.parametrize("make_holder", [nn.Module, SimpleNamespace])
def test_processors_in_a_holders_lists_and_dicts(make_holder):
    first, second, third = [transformers.SegformerImageProcessor() for _ in range(3)]
    holder = make_holder()
    holder.stages = [first, "resize", {"val": (second,)}]
    holder.stages.append(holder.stages)
    holder.by_size = {512: third, 1024: first}
    expected = ["stages.0", "stages.2.val.0", "by_size.512"]
    assert places(pyops.patch(holder)) == expected
    assert places(pyops.unpatch(holder)) == expected


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: SimpleNamespace(detector=model),
        lambda model: SimpleNamespace(ensemble=[model]),
        lambda model: [model, model],
        lambda model: {"student": model, "steps": 3},
        lambda model: [nn.Identity(), {"teachers": [model]}],
        lambda model: [nn.Identity(), SimpleNamespace(model=model)],
        lambda model: torch.compile(model, backend="eager"),
        nn.DataParallel,
    ],
)
def test_wrappers_and_containers(wrap):
    model = rcnn()
    holder = wrap(model)
    assert len(pyops.patch(holder).changed) == 6
    assert "pyops::nms" in called_operators(detect, model.cpu())
    assert len(pyops.unpatch(holder).changed) == 6


def test_a_model_that_a_module_only_refers_to_is_not_patched():
    student = nn.Linear(1, 1)
    vars(student)["teacher"] = rcnn()
    student.teachers = [rcnn()]
    assert not pyops.patch(student).entries


def test_a_method_that_a_wrapper_has_kept_is_unpatched_too():
    """Accelerate's mixed precision keeps a model's `forward` in a closure."""
    model = segmenter()
    pyops.patch(model)
    kept = model.forward
    model.forward = lambda **inputs: kept(**inputs)
    assert "pyops::cross_entropy" in called_operators(segment, model)
    pyops.unpatch(model)
    assert "pyops::cross_entropy" not in called_operators(segment, model)
    assert pyops.patch(model).skipped[0].reason == "this instance has a forward of its own"


def test_data_parallels_replicas_stay_patched():
    model = rcnn()
    pyops.patch(model)
    assert type(model.rpn._replicate_for_data_parallel()) is type(model.rpn)


@pytest.fixture
def _one_rank(tmp_path):
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), None, 1, 0)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("_one_rank")
@pytest.mark.parametrize("is_patched_first", [True, False])
def test_fully_shard(is_patched_first):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FSDPModule, fully_shard

    model = rcnn()
    expected = detect(copy.deepcopy(model))
    steps = [pyops.patch, lambda model: fully_shard(model.rpn, mesh=init_device_mesh("cpu", (1,)))]
    for step in steps if is_patched_first else steps[::-1]:
        step(model)
    assert "torchvision::nms" not in called_operators(detect, model)
    assert len(pyops.unpatch(model).changed) == 6
    assert isinstance(model.rpn, FSDPModule)
    assert "pyops::nms" not in called_operators(detect, model)
    assert_same(detect(model), expected)
