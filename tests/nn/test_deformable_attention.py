"""The module and the functions that stand in for mmcv's and Deformable DETR's."""

import pytest
import torch

import pyops.ms_deform_attn as MSDA
from pyops import reference
from pyops.nn import MultiScaleDeformableAttention
from tests.helpers import Recorder, assert_matches, assert_same, export_to_onnx
from tests.ops.test_deformable_attention import SHAPES, inputs

pytestmark = pytest.mark.backends("cpu", "cuda")
CELLS, STARTS = 156, [0, 117, 152]


def trained(**options):
    module = MultiScaleDeformableAttention(24, 4, 3, 2, dropout=0, **options)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return module


def test_state_dict_and_initial_weights_are_mmcvs():
    state = MultiScaleDeformableAttention(value_proj_ratio=0.5).state_dict()
    sizes = {
        "sampling_offsets": (256, 256),
        "attention_weights": (128, 256),
        "value_proj": (128, 256),
        "output_proj": (256, 128),
    }
    expected = {f"{name}.weight": size for name, size in sizes.items()}
    expected |= {f"{name}.bias": size[:1] for name, size in sizes.items()}
    assert {name: tensor.shape for name, tensor in state.items()} == expected
    nonzero = {name for name, tensor in state.items() if tensor.any()}
    assert nonzero == {"sampling_offsets.bias", "value_proj.weight", "output_proj.weight"}
    compass = torch.tensor([[1, 0], [1, 1], [0, 1], [-1, 1], [-1, 0], [-1, -1], [0, -1], [1, -1]])
    offsets = compass[:, None, None] * torch.arange(1.0, 5)[:, None]
    torch.testing.assert_close(state["sampling_offsets.bias"], offsets.repeat(1, 4, 1, 1).flatten())


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("columns", [2, 4])
def test_module_against_the_layer_in_transformers(backend, batch_first, columns):
    """That layer has the same weights under the same names, and no residual connection."""
    modeling = pytest.importorskip("transformers.models.deformable_detr.modeling_deformable_detr")
    config = modeling.DeformableDetrConfig(d_model=24, num_feature_levels=3)
    theirs = modeling.DeformableDetrMultiscaleDeformableAttention(config, 4, 2)
    module = trained(batch_first=batch_first)
    theirs.load_state_dict(module.state_dict())
    module.to(backend.device), theirs.to(backend.device)
    query, position, value, padding, references, shapes, starts = backend(
        *torch.randn(2, 2, 5, 24),
        torch.randn(2, CELLS, 24),
        torch.rand(2, CELLS) < 0.2,
        torch.rand(2, 5, 3, columns),
        torch.tensor(SHAPES),
        torch.tensor(STARTS),
    )
    common = {"reference_points": references, "spatial_shapes": shapes, "level_start_index": starts}
    expected, _ = theirs(
        query + position,
        attention_mask=~padding,
        encoder_hidden_states=value,
        spatial_shapes_list=SHAPES,
        **common,
    )

    def laid_out(tensor):
        return tensor if batch_first else tensor.transpose(0, 1)

    common |= {"query_pos": laid_out(position), "key_padding_mask": padding, "attn_mask": None}
    actual = laid_out(module(laid_out(query), value=laid_out(value), **common))
    assert_matches(actual, (expected + query).double())
    gradients = [
        torch.autograd.grad(output.square().sum(), list(layer.parameters()))
        for output, layer in [(actual, module), (expected + query, theirs)]
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    for name in "identity", "residual":
        zeros = {name: torch.zeros_like(laid_out(query)), "spatial_shapes": SHAPES}
        bare = module(laid_out(query), value=laid_out(value), **common | zeros)
        assert_matches(laid_out(bare), expected.double())


def test_a_16_bit_module_keeps_its_locations_in_float32(backend):
    module = trained(batch_first=True).to(backend.device, torch.bfloat16)
    query, references = backend(torch.randn(1, CELLS, 24), torch.rand(1, CELLS, 1, 2))
    with Recorder("pyops") as recorder:
        output = module(
            query.bfloat16(), reference_points=references.bfloat16(), spatial_shapes=SHAPES
        )
    value, locations = recorder.calls[0][1][:2]
    assert (output.dtype, value.dtype) == (torch.bfloat16, torch.bfloat16)
    assert locations.dtype == torch.float32


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = trained()

    def forward(self, cells, references, shapes):
        return self.attention(cells, reference_points=references, spatial_shapes=shapes)


def test_module_compiles_and_exports(tmp_path):
    model = Encoder().eval()
    arguments = torch.randn(CELLS, 2, 24), torch.rand(2, CELLS, 3, 2), torch.tensor(SHAPES)
    expected = model(*arguments)
    assert_same(torch.compile(model, fullgraph=True, backend="aot_eager")(*arguments), expected)
    axes = {"cells": [0], "references": [1], "shapes": []}
    _, run = export_to_onnx(model, arguments, axes, tmp_path)
    other = torch.randn(30, 2, 24), torch.rand(2, 30, 3, 2), torch.tensor([[4, 5], [3, 2], [2, 2]])
    torch.testing.assert_close(run(*other)[0], model(*other), rtol=1e-4, atol=1e-4)


def test_module_refuses_wrong_arguments():
    with pytest.raises(ValueError, match="num_heads must divide"):
        MultiScaleDeformableAttention(30, 8)
    query = torch.randn(CELLS, 1, 24)
    with pytest.raises(TypeError, match="reference_points and spatial_shapes are required"):
        trained()(query)
    for shape in (1, CELLS, 3, 3), (1, CELLS, 2), (1, CELLS, 2, 2), (1, 7, 3, 2):
        with pytest.raises(ValueError, match="reference_points must have shape"):
            trained()(query, reference_points=torch.rand(shape), spatial_shapes=SHAPES)
    with pytest.raises(ValueError, match="spatial_shapes must have 3 levels"):
        trained()(query, reference_points=torch.rand(1, CELLS, 3, 2), spatial_shapes=[(12, 13)])


def test_the_extensions_functions(backend):
    value, locations, weights = tensors = backend(*inputs())
    arguments = value, *backend(torch.tensor(SHAPES), torch.tensor(STARTS)), locations, weights
    output = MSDA.ms_deform_attn_forward(*arguments, im2col_step=64)
    assert_matches(output, reference.deformable_attention(value.double(), SHAPES, *tensors[1:]))
    for tensor in tensors:
        tensor.requires_grad_()
    upstream = torch.randn_like(output)
    applied = MSDA.MSDeformAttnFunction.apply(*arguments, 2)
    assert_same(applied, output)
    with torch.no_grad():
        gradients = MSDA.ms_deform_attn_backward(*arguments, upstream, 2)
    assert_same(gradients, list(torch.autograd.grad(applied, tensors, upstream)))
