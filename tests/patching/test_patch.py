"""What patching promises about the model and about everything else."""

import copy
import functools
import inspect
import io
import pickle
import sys
import textwrap

import pytest
import torch
import torchvision
from torchvision.models.detection import roi_heads, rpn, transform
from torchvision.ops import boxes

import pyops
from pyops.patching import libraries
from tests.helpers import assert_same, on_two_ranks, run_python
from tests.patching import detectors
from tests.patching.examples.torchvision import rcnn

IMAGES, TARGETS = detectors.generated()
RPN, TRANSFORM = rpn.RegionProposalNetwork, transform.GeneralizedRCNNTransform


@pytest.fixture
def model():
    return rcnn().requires_grad_(False)


def test_the_report(model):
    assert str(pyops.patch(model)).splitlines() == [
        "pyops: swapped 6 of 6",
        "  transform                mask paste",
        "  rpn                      NMS",
        "  roi_heads                RoIAlign of mask targets",
        "  roi_heads                NMS",
        "  roi_heads.box_roi_pool   multi-scale RoIAlign",
        "  roi_heads.mask_roi_pool  multi-scale RoIAlign",
    ]
    model.roi_heads.mask_roi_pool = model.roi_heads.mask_predictor = None  # Faster R-CNN
    assert len(pyops.patch(model).changed) == 3


def test_with_nothing_to_swap_it_names_the_families_that_it_knows():
    report = str(pyops.patch(torch.nn.Linear(1, 1)))
    assert report.startswith("pyops: nothing was swapped")
    assert all(family in report for family in ("RetinaNet", "Deformable DETR", "PanopticFPN"))


def test_an_option_without_effect_is_named(model):
    assert pyops.patch(model, masks="rle").notes == ()
    report = pyops.patch(model, logits="low_res")
    assert str(report).splitlines()[-1] == "logits='low_res' has no effect on this model."
    assert "masks='rle' has no effect" in str(pyops.patch(model.rpn, masks="rle"))


@pytest.mark.parametrize("version", ["0.15.2", "0.99.0+cu130", "1.0.0"])
def test_a_release_that_was_not_tested_is_named(model, monkeypatch, version):
    monkeypatch.setattr(torchvision, "__version__", version)
    (note,) = pyops.patch(model).notes
    assert note.endswith(f"and this is torchvision {version}.")


@pytest.mark.parametrize(
    ("function", "old", "new", "difference"),
    [
        (RPN.filter_proposals, "box_ops.batched_nms", "box_ops.class_nms", "does not call"),
        (boxes.batched_nms, "iou_threshold: float,", "iou_threshold, soft=False,", "parameters"),
        (TRANSFORM.postprocess, "original_image_sizes", "sizes", "parameters"),
    ],
)
def test_a_release_with_other_code_is_left_alone(
    model, monkeypatch, function, old, new, difference
):
    source, module = textwrap.dedent(inspect.getsource(function)), inspect.getmodule(function)
    assert old in source
    defined = {}
    exec(source.replace(old, new), vars(module), defined)
    owner = {"filter_proposals": RPN, "postprocess": TRANSFORM}.get(function.__name__, module)
    monkeypatch.setattr(owner, function.__name__, defined[function.__name__])
    reason = pyops.patch(model).skipped[0].reason
    assert reason.startswith(f"pyops does not recognise torchvision {torchvision.__version__}: ")
    assert difference in reason


def test_a_method_that_a_release_has_renamed(model, monkeypatch):
    monkeypatch.delattr(RPN, "filter_proposals")
    (entry,) = pyops.patch(model).skipped
    assert entry.reason.endswith(f"it has no {RPN.__module__}.{RPN.__name__}.filter_proposals")


@pytest.mark.parametrize(
    ("module", "name"), [(RPN.__module__, "Proposer"), ("torchvision.moved.rpn", RPN.__name__)]
)
def test_a_class_that_a_release_has_renamed_is_reported(model, monkeypatch, module, name):
    renamed = type(name, RPN.__bases__, {**vars(RPN), "__module__": module})
    monkeypatch.setattr(inspect.getmodule(RPN), RPN.__name__, renamed)
    model.rpn.__class__ = renamed
    (entry,) = pyops.patch(model).skipped
    assert (entry.module, entry.what) == ("rpn", "NMS")
    assert entry.reason.endswith(f"{module}.{name}, and no {RPN.__module__}.{RPN.__name__}")


def test_a_release_without_a_name_that_some_swaps_import(model, monkeypatch):
    monkeypatch.delattr(torchvision.ops.poolers, "LevelMapper")
    monkeypatch.delitem(sys.modules, "pyops.patching.torchvision.poolers", raising=False)
    monkeypatch.setattr(libraries, "_load", libraries._load.__wrapped__)
    report = pyops.patch(model)
    assert "rpn" in [entry.module for entry in report.changed]
    (note,) = report.notes
    assert note.startswith("Some swaps were not tried")
    assert "'LevelMapper'" in note


def test_nothing_outside_the_instance_changes(model):
    def snapshot():
        owners = roi_heads, transform, torchvision.ops, torchvision.ops.poolers
        return [dict(vars(owner)) for owner in (*owners, *classes)]

    classes = [type(module) for module in model.modules()]
    before, keys = snapshot(), list(model.state_dict())
    pyops.patch(model)
    model(IMAGES)
    assert snapshot() == before
    assert list(model.state_dict()) == keys


def test_unpatch_leaves_no_trace(model):
    def snapshot():
        return [(type(module), set(vars(module))) for module in model.modules()]

    before, expected = snapshot(), model(IMAGES)
    pyops.patch(model, masks="bool")
    assert len(pyops.unpatch(model).changed) == 6
    assert snapshot() == before
    assert_same(model(IMAGES), expected)
    assert pyops.unpatch(model).entries == ()


def test_patching_again_replaces_the_options(model):
    pyops.patch(model, masks="bool")
    assert len(pyops.patch(model).changed) == 6
    assert model(IMAGES)[0]["masks"].dtype == torch.float32


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, through_torch_save])
def test_a_copy_is_patched_and_independent(model, clone):
    pyops.patch(model, masks="bool")
    expected, twin = model(IMAGES), clone(model)
    pyops.unpatch(model)
    assert_same(twin(IMAGES), expected)
    assert len(pyops.unpatch(twin).changed) == 6


def test_a_pickle_loads_in_a_process_that_has_imported_nothing(model, tmp_path):
    pyops.patch(model, masks="bool")
    (tmp_path / "model").write_bytes(pickle.dumps((model, IMAGES)))
    script = (
        "import pickle, sys; model, images = pickle.load(open(sys.argv[1], 'rb'));"
        "print(model(images)[0]['masks'].dtype)"
    )
    assert run_python("-c", script, tmp_path / "model") == "torch.bool\n"


def test_no_library_is_imported_for_a_model_without_its_classes():
    script = (
        "import sys, torch, pyops; pyops.patch(torch.nn.Linear(1, 1));"
        "print({'torchvision', 'transformers', 'detectron2'} & set(sys.modules))"
    )
    assert run_python("-c", script) == "set()\n"


def test_a_replaced_nms_is_kept(model, monkeypatch):
    pyops.patch(model)
    monkeypatch.setattr(torchvision.ops.boxes, "batched_nms", lambda *args: torch.tensor([0]))
    assert len(model(IMAGES)[0]["boxes"]) == 1


def test_a_users_own_behaviour_is_kept(model):
    class Doubled(torchvision.ops.MultiScaleRoIAlign):
        def forward(self, *args):
            return 2 * super().forward(*args)

    model.roi_heads.box_roi_pool = Doubled(["0", "1"], 4, 2)
    model.transform.postprocess = lambda result, *sizes: result
    expected = model(IMAGES)
    assert [entry.reason.split(".")[-1] for entry in pyops.patch(model).skipped] == [
        "this instance has a postprocess of its own",
        "Doubled overrides forward",
    ]
    torch.testing.assert_close(model(IMAGES), expected)


def test_a_replaced_mask_loss_is_kept(model, monkeypatch):
    """Users change the mask loss by assigning to torchvision's module, as it has no other hook."""
    pyops.patch(model)
    monkeypatch.setattr(roi_heads, "maskrcnn_loss", lambda *args: torch.tensor(7.0))
    monkeypatch.setattr(roi_heads, "fastrcnn_loss", lambda *args: (torch.tensor(8.0),) * 2)
    losses = model.train()(IMAGES, TARGETS)
    assert (losses["loss_mask"], losses["loss_classifier"]) == (7, 8)


def test_replaced_library_code_is_reported(model, monkeypatch):
    aligned = functools.partial(torchvision.ops.roi_align, aligned=True)
    monkeypatch.setattr(torchvision.ops.poolers, "roi_align", aligned)
    monkeypatch.setattr(roi_heads.RoIHeads, "forward", lambda *args: None)
    reasons = [entry.reason for entry in pyops.patch(model).skipped]
    assert [reason.startswith("the program has replaced") for reason in reasons] == [True] * 3


def test_a_name_replaced_after_compiling_is_honoured(monkeypatch):
    module, arguments = torchvision.ops.RoIPool(1, 1), (torch.ones(1, 1, 2, 2), torch.zeros(1, 5))
    pyops.patch(module)
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    assert compiled(*arguments) == 1
    library = inspect.getmodule(torchvision.ops.RoIPool)
    monkeypatch.setattr(library, "roi_pool", lambda input, *rest: input.sum())
    assert compiled(*arguments) == 4


def test_hooks_still_run(model):
    shapes = []
    model.roi_heads.mask_roi_pool.register_forward_hook(lambda *a: shapes.append(a[-1].shape))
    pyops.patch(model)
    model(IMAGES)
    assert shapes == [(5, 4, 4, 4)]


def test_wrong_arguments(model):
    with pytest.raises(TypeError, match=r"^patch: model must be a torch.nn.Module .* got str"):
        pyops.patch("model")
    with pytest.raises(ValueError, match=r"^patch: masks must be .* got 'soft'"):
        pyops.patch(model, masks="soft")


def test_compiled_heads_use_our_ops_and_give_the_same_losses(model):
    operators = set()

    def backend(graph, inputs):
        operators.update(str(node.target) for node in graph.graph.nodes)
        return graph

    pyops.patch(model.train())
    torch.manual_seed(1)
    expected = model(IMAGES, TARGETS)
    torch.compiler.reset()
    model.roi_heads.compile(backend=backend)
    torch.manual_seed(1)
    torch.testing.assert_close(model(IMAGES, TARGETS), expected)
    assert {"pyops.roi_align.default", "pyops.multiscale_roi_align.default"} <= operators


def _distributed_gradient(rank):
    model = rcnn()
    pyops.patch(model)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(2):  # A parameter without a gradient is reported by the second step.
        gradients = detectors.losses_and_gradients(parallel, *detectors.generated(rank))[1]
    return gradients[-2]


@pytest.mark.slow
def test_distributed_data_parallel(tmp_path):
    first, second = on_two_ranks(_distributed_gradient, tmp_path)
    alone = [
        detectors.losses_and_gradients(rcnn(), *detectors.generated(rank))[1][-2]
        for rank in range(2)
    ]
    assert_same(first, second)
    torch.testing.assert_close(first, sum(alone) / 2, rtol=1e-3, atol=1e-4)
