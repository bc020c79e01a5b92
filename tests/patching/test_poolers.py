"""A patched pooler follows its settings, its strides and its inputs as the stock one does."""

import pytest
import torch
import torchvision
from torchvision.ops import MultiScaleRoIAlign, RoIAlign, RoIPool
from torchvision.ops.poolers import LevelMapper

from tests.helpers import assert_same
from tests.patching.pairs import called_operators, stock_and_patched

SIZE = 192, 288
BOXES = torch.tensor([[2.0, 3, 2 + side, 3 + side] for side in (9, 30, 60, 120, 180, 230, 500)])


def pyramid(strides):
    torch.manual_seed(0)
    strides = [stride if isinstance(stride, tuple) else (stride, stride) for stride in strides]
    return {
        str(level): torch.randn(1, 2, SIZE[0] // down, SIZE[1] // across, requires_grad=True)
        for level, (down, across) in enumerate(strides)
    }


def check(poolers, maps):
    results = []
    for pooler in poolers:
        pooled = pooler(maps, [BOXES], [SIZE])
        leaves = list(maps.values())
        gradients = torch.autograd.grad(pooled.square().sum(), leaves, materialize_grads=True)
        results.append((pooled, gradients))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert "pyops::multiscale_roi_align" in called_operators(poolers[1], maps, [BOXES], [SIZE])


def pair():
    return stock_and_patched(MultiScaleRoIAlign(list("0123"), 3, 2))


@pytest.mark.parametrize(
    "strides",
    [[4, 8, 16, 32], [8, 32], [4, 32], [(16, 4)], [(4, 16), (8, 32)], [12], [24], [6, 12], [16, 8]],
    ids=str,
)
def test_any_strides(strides):
    check(pair(), pyramid(strides))


class Alternating(LevelMapper):
    def __call__(self, boxes):
        return torch.arange(sum(map(len, boxes))) % 4


@pytest.mark.parametrize("is_set_later", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"map_levels": LevelMapper(2, 5, canonical_scale=56)},
        {"map_levels": LevelMapper(3, 4)},
        {"map_levels": LevelMapper(2, 5, eps=0.5)},
        {"map_levels": Alternating(2, 5)},
        {"scales": [1 / 8, 1 / 16, 1 / 32, 1 / 64]},
        {"scales": [0.3, 0.125, 0.07, 0.03]},
        {"scales": None, "canonical_scale": 56, "canonical_level": 3},
        {"output_size": (2, 5), "sampling_ratio": 0},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_the_users_settings(settings, is_set_later):
    maps = pyramid([4, 8, 16, 32])
    poolers = pair() if is_set_later else pair()[:1]
    for pooler in poolers:
        pooler(maps, [BOXES], [SIZE])
        vars(pooler).update(settings)
    check(poolers if is_set_later else stock_and_patched(poolers[0]), maps)


@pytest.mark.filterwarnings("ignore:.*quantize_per_tensor")
def test_quantized_maps():
    maps, rois = [
        torch.quantize_per_tensor(values, 0.5, 0, torch.quint8)
        for values in (9 * torch.rand(1, 2, 8, 8), torch.tensor([[0, 1, 1, 6, 7.0]]))
    ]
    stock, patched = stock_and_patched(RoIAlign(2, 0.5, 2))
    assert_same(patched(maps, rois).int_repr(), stock(maps, rois).int_repr())


@pytest.mark.parametrize("module", [RoIAlign(1, 0.5, 1025), RoIAlign(2, 0.0, 2), RoIPool(2, 0.0)])
def test_options_past_the_kernels_limits(module):
    arguments = torch.randn(1, 1, 8, 8), torch.tensor([[0, 1, 1, 6, 7.0]])
    assert_same(*[own(*arguments) for own in stock_and_patched(module)])


@pytest.mark.parametrize("rois", [torch.zeros(1, 4), [torch.zeros(1, 5)], "boxes"])
def test_wrong_boxes_get_torchvisions_error(rois):
    with pytest.raises(AssertionError, match="boxes"):
        stock_and_patched(RoIAlign(2, 0.5, 2))[1](torch.zeros(1, 1, 4, 4), rois)


def test_symbolic_tracing_records_the_stock_op():
    maps, rois = pyramid([4, 8]), torch.tensor([[0, 1, 1, 6, 7.0]])
    for stock, patched, arguments in [
        (*stock_and_patched(RoIAlign(2, 0.5, 2)), (maps["0"], rois)),
        (*stock_and_patched(RoIPool(2, 0.5)), (maps["0"], rois)),
        (*pair(), (maps, [BOXES], [SIZE])),
    ]:
        assert_same(torch.fx.symbolic_trace(patched)(*arguments), stock(*arguments))


def test_another_pooler_of_the_same_type_is_a_stock_one():
    _, patched = pair()
    assert type(type(patched)(["0"], 2, 2)) is torchvision.ops.MultiScaleRoIAlign
