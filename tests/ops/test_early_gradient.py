"""On a CPU the loss writes its gradient in the forward sweep. No use of it may notice."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import pyops
from pyops.bench.measure import threads, with_peak_bytes
from pyops.bench.style import LAYOUTS

CPU = torch.device("cpu")
# Whole groups of vectors and a tail; few classes in several tiles; many classes; tables.
SHAPES = [(2, 19, 9, 37), (1, 2, 50, 70), (2, 150, 7, 11), (33, 200), (70, 9)]


def inputs(shape, dtype=torch.float32, layout="contiguous"):
    logits = LAYOUTS[layout](torch.randn(shape).mul(4).to(dtype)).requires_grad_()
    target = torch.randint(shape[1], (shape[0], *shape[2:]))
    return logits, target.masked_fill(torch.rand(target.shape) < 0.2, -100)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "cropped"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("upstream", [1, -0.3])
def test_the_last_backward_has_the_bits_of_an_earlier_one(shape, layout, dtype, upstream):
    logits, target = inputs(shape, dtype, layout)
    weight = torch.rand(shape[1]) + 0.5
    loss = pyops.cross_entropy(logits, target, weight, label_smoothing=0.1)
    scale = loss.new_tensor(upstream)
    (earlier,) = torch.autograd.grad(loss, logits, scale, retain_graph=True)
    kept = earlier.clone()
    earlier.zero_()  # It is the caller's to change.
    (last,) = torch.autograd.grad(loss, logits, scale)
    assert torch.equal(last, kept)
    assert last.stride() == earlier.stride()

    exact = logits.detach().double().requires_grad_()
    F.cross_entropy(exact, target, weight.double(), label_smoothing=0.1).backward(scale.double())
    tolerance = 2**-8 if dtype == torch.bfloat16 else 1e-5
    assert (last - exact.grad).abs().max() <= tolerance * exact.grad.abs().max()
    with torch.no_grad():
        assert torch.equal(loss, pyops.cross_entropy(logits, target, weight, label_smoothing=0.1))


@pytest.mark.parametrize("reduction", ["mean", "mean_all", "sum"])
def test_a_gradient_too_large_for_the_caches(reduction):
    logits, target = inputs((1, 9, 1000, 1000))
    options = {"reduction": reduction, "pixel_weight": torch.rand(target.shape)}
    loss = pyops.cross_entropy(logits, target, **options)
    with threads(1):
        (by_backward,) = torch.autograd.grad(loss, logits, retain_graph=True)
    assert torch.equal(torch.autograd.grad(loss, logits)[0], by_backward)


def test_backward_takes_over_forwards_gradient():
    logits, target = inputs((2, 19, 64, 64))
    loss = pyops.cross_entropy(logits, target) * 0.5
    assert with_peak_bytes(loss.backward, CPU)[1] < logits.nbytes / 10


def test_nothing_is_written_without_gradients():
    logits, target = inputs((2, 19, 64, 64))
    with torch.no_grad():
        peak = with_peak_bytes(lambda: pyops.cross_entropy(logits, target), CPU)[1]
    assert peak < logits.nbytes / 5


@pytest.mark.parametrize("upstream", [torch.inf, torch.nan, 0.0])
def test_ignored_pixels_have_no_gradient_whatever_comes_from_upstream(upstream):
    logits, target = inputs(SHAPES[0])
    pyops.cross_entropy(logits, target).backward(torch.tensor(upstream))
    assert logits.grad.movedim(1, -1)[target == -100].eq(0).all()


def batched(loss, logits):
    return torch.autograd.grad(loss(logits), logits, torch.tensor([1, 2.0]), is_grads_batched=True)


def checkpointed(loss, logits):
    return torch.autograd.grad(3 * checkpoint(loss, logits, use_reentrant=False), logits)


def offloaded(loss, logits):
    with torch.autograd.graph.save_on_cpu():
        return torch.autograd.grad(3 * loss(logits), logits)


def with_a_graph(loss, logits):
    return torch.autograd.grad(loss(logits), logits, create_graph=True)


def traced_at_another_scale(loss, logits):
    def gradient(logits, scale):
        return torch.autograd.grad(loss(logits), logits, scale)

    return make_fx(gradient)(logits, torch.tensor(1.0))(logits.detach(), torch.tensor(5.0))


def used_twice(loss, logits):
    value = loss(logits)
    return torch.autograd.grad(value * value + value, logits)


@pytest.mark.parametrize(
    "use", [batched, checkpointed, offloaded, with_a_graph, traced_at_another_scale, used_twice]
)
def test_other_ways_to_ask_for_the_gradient(use):
    logits, target = inputs(SHAPES[0])
    torch.testing.assert_close(
        use(lambda x: pyops.cross_entropy(x, target), logits),
        use(lambda x: F.cross_entropy(x, target), logits),
        rtol=1e-4,
        atol=1e-7,
    )
