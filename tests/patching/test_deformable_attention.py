"""The swap of deformable attention, in every model of the installed transformers that has it."""

import copy
import functools
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn

import pyops
from pyops.patching.checks import names_read
from tests.helpers import assert_same
from tests.patching import deformable
from tests.patching.pairs import assert_same_training, called_operators, stock_and_patched

transformers = pytest.importorskip("transformers")

OPERATOR = "pyops::deformable_attention"
MODELS = ["DeformableDetr", "Mask2Former", "RTDetr", "RTDetrV2", "DFine"]
built = functools.cache(deformable.build)


def files_with_the_op():
    """By their text, and not by the rule that `patch` finds them by."""
    files = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    sources = {file: file.read_text() for file in files}
    return [
        f"transformers.models.{file.parent.name}.{file.stem}"
        for file, source in sources.items()
        if "grid_sample(" in source and re.search(r"self\.sampling_offsets\b", source)
    ]


def attention_layers(module_name):
    """One of each class in that file that predicts sampling offsets, of width 32."""
    module = import_module(module_name)
    name = module_name.rpartition(".modeling_")[2]
    model_type = name if name in transformers.CONFIG_MAPPING else name.replace("_", "-")
    config = transformers.AutoConfig.for_model(model_type)
    config.d_model, config.num_feature_levels = 32, 3
    offers = {"config": config, "embed_dim": 32, "num_heads": 2, "n_levels": 3, "n_points": 4}
    for kind in vars(module).values():
        is_layer = isinstance(kind, type) and issubclass(kind, nn.Module)
        if is_layer and "sampling_offsets" in names_read(kind.__init__):
            wanted = inspect.signature(kind).parameters
            yield kind(**{name: value for name, value in offers.items() if name in wanted})


def output_and_gradients(layer):
    torch.manual_seed(0)
    shapes = [(5, 6), (3, 4), (1, 2)]
    cells = torch.tensor(shapes).prod(1)
    queries, memory = [
        torch.randn(2, count, 32, dtype=torch.float64, requires_grad=True)
        for count in (7, cells.sum())
    ]
    # The form with a count of points for each level takes one box for all levels.
    is_uneven = any("points_list" in name for name in vars(layer))
    offers = {
        "hidden_states": queries,
        "encoder_hidden_states": memory,
        "reference_points": torch.rand(2, 7, 1 if is_uneven else len(shapes), 4).double(),
        "spatial_shapes": torch.tensor(shapes),
        "spatial_shapes_list": shapes,
        "level_start_index": cells.cumsum(0) - cells,
    }
    wanted = inspect.signature(layer.forward).parameters
    output = layer(**{name: value for name, value in offers.items() if name in wanted})[0]
    leaves = [queries, memory, *layer.parameters()]
    return output, torch.autograd.grad(output.square().sum(), leaves)


def test_every_model_that_has_the_op_is_swapped():
    files = files_with_the_op()
    assert len(files) >= 9
    for file in files:
        layers = list(attention_layers(file))
        assert layers, file
        for layer in layers:
            stock, patched = stock_and_patched(layer.double())
            assert OPERATOR in called_operators(output_and_gradients, patched), file
            torch.testing.assert_close(*map(output_and_gradients, (patched, stock)), msg=file)


def loss_and_gradients(model):
    torch.manual_seed(1)  # Mask2Former samples the points of its loss.
    output = model.train()(**deformable.batch(model))
    output.loss.backward()
    tensors = {name: value for name, value in output.items() if torch.is_tensor(value)}
    return tensors, [weights.grad for weights in model.parameters()]


@pytest.mark.parametrize("name", MODELS)
def test_outputs_losses_and_gradients(name):
    stock, patched = stock_and_patched(copy.deepcopy(built(name)))
    (expected, stock_gradients), (actual, gradients) = map(loss_and_gradients, (stock, patched))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    largest = max(own.abs().max() for own in stock_gradients if own is not None)
    torch.testing.assert_close(gradients, stock_gradients, rtol=1e-3, atol=1e-5 * largest)


@pytest.mark.parametrize("name", ["DeformableDetr", "Mask2Former"])
@pytest.mark.slow
def test_thirty_training_steps(name):
    def loss(model, step):
        return model(**deformable.batch(model, step % 3)).loss / 10

    assert_same_training(*stock_and_patched(copy.deepcopy(built(name))), loss, loss)


@pytest.mark.parametrize("name", ["DeformableDetr", "DFine"])
@torch.no_grad()
def test_autocast(name):
    with torch.autocast("cpu", torch.bfloat16):
        expected, actual = [
            model(deformable.images()).logits for model in stock_and_patched(built(name))
        ]
    torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("name", ["deformable_detr", "mask2former", "d_fine"])
def test_a_layer_compiles_whole(name):
    (layer,) = attention_layers(f"transformers.models.{name}.modeling_{name}")
    pyops.patch(layer.double())
    expected, targets = output_and_gradients(layer), set()

    def backend(graph, inputs):
        targets.update(str(node.target) for node in graph.graph.nodes)
        return graph

    layer.compile(fullgraph=True, backend=backend)
    assert_same(output_and_gradients(layer), expected)
    assert "pyops.deformable_attention.default" in targets


@pytest.mark.parametrize(("name", "setting"), [("RTDetrV2", "method"), ("DFine", "decoder_method")])
@torch.no_grad()
def test_discrete_sampling_is_left_alone_even_if_chosen_later(name, setting):
    models = stock_and_patched(copy.deepcopy(built(name)))
    for model in models:
        setattr(model.model.decoder.layers[0].encoder_attn, setting, "discrete")
    assert_same(*[model(deformable.images()).logits for model in models])
    assert "'discrete'" in pyops.patch(models[1]).skipped[0].reason


def test_a_release_that_samples_in_another_way_is_left_alone(monkeypatch):
    module = import_module("transformers.models.mask2former.modeling_mask2former")
    source = inspect.getsource(module.multi_scale_deformable_attention)
    monkeypatch.setattr(module, "multi_scale_deformable_attention", None)  # Restored afterwards.
    exec(source.replace("align_corners=False", "align_corners=True"), vars(module))
    (entry,) = pyops.patch(copy.deepcopy(built("Mask2Former"))).entries
    assert entry.reason.endswith("it samples in another way")
