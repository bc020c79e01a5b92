"""Every op under torch's function transforms and tracers. The oracle is the plain call."""

import io

import pytest
import torch
from torch.func import functionalize, grad, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx

import pyops
from pyops._nested import leaves
from tests.helpers import HAS_JIT_TRACE, Recorder, assert_same, needs_jit_trace
from tests.ops.samples import SAMPLES, random_boxes, results

pytestmark = [
    pytest.mark.filterwarnings("error:There is a performance drop"),  # Torch's own loop for vmap.
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore:`torch.jit"),
]


def _ops(condition):
    chosen = {name: sample for name, sample in SAMPLES.items() if condition(sample)}
    return pytest.mark.parametrize("sample", chosen.values(), ids=chosen)


every_op = _ops(lambda sample: True)
fixed_size_ops = _ops(lambda sample: not sample.synchronises)
differentiable_ops = _ops(lambda sample: sample.differentiable)

real_backends = pytest.mark.backends("cpu", "cuda")

#: Operators with no axis to fold samples into, which take a kernel call for each.
SAMPLE_BY_SAMPLE = {"confusion_counts"}


def assert_close(actual, expected):
    torch.testing.assert_close(leaves(actual), leaves(expected), rtol=1e-9, atol=1e-11)


def three_samples(tensor):
    """Three valid and different values for an argument: its rows in other orders."""
    first = tensor * 0.5 if tensor.dtype == torch.float64 else tensor.flip(0)
    return torch.stack([first, tensor, tensor.roll(1, 0)])


def in_a_loop(function, tensors, dims):
    outputs = [
        leaves(
            function(
                *[t if d is None else t.select(d, i) for t, d in zip(tensors, dims, strict=True)]
            )
        )
        for i in range(3)
    ]
    return [torch.stack(column) for column in zip(*outputs, strict=True)]


def choices_of_batched(tensors):
    """The arguments and their `in_dims`: each batched alone along its last axis, and then all."""
    for index, tensor in enumerate(tensors):
        batched, dims = list(tensors), [None] * len(tensors)
        batched[index], dims[index] = three_samples(tensor).movedim(0, -1), tensor.dim()
        yield batched, tuple(dims)
    yield [three_samples(tensor) for tensor in tensors], (0,) * len(tensors)


def scalar_of(sample):
    """A scalar whose gradient depends on the op's result."""
    return lambda *tensors: sample.function(*tensors).sin().sum()


def plain_gradient(function):
    def gradient(first, *rest):
        first = first.detach().requires_grad_()
        return torch.autograd.grad(function(first, *rest), first)[0]

    return gradient


@fixed_size_ops
def test_vmap(backend, sample):
    for tensors, dims in choices_of_batched(sample.tensors(backend, torch.float64)):
        expected = in_a_loop(sample.function, tensors, dims)
        assert_close(vmap(sample.function, dims)(*tensors), expected)


@real_backends
@fixed_size_ops
def test_vmap_takes_one_kernel_call(backend, sample):
    first, *rest = sample.tensors(backend)
    function = grad(scalar_of(sample)) if sample.differentiable else sample.function
    with Recorder("pyops") as recorder:
        vmap(lambda x: function(x, *rest))(three_samples(first))
    names = [operator.name().removeprefix("pyops::") for operator, _ in recorder.calls]
    assert names
    if sample.prepares and "mask_iou" in names:
        return  # Both of its sets vary, so there are no shared masks to fold against.
    assert all(names.count(name) == 1 for name in set(names) - SAMPLE_BY_SAMPLE), names


@real_backends
@fixed_size_ops
def test_nested_and_empty_vmap(backend, sample):
    first, *rest = sample.tensors(backend, torch.float64)
    mapped = vmap(lambda x: sample.function(x, *rest))
    grid = three_samples(three_samples(first))
    assert_close(vmap(mapped)(grid), in_a_loop(mapped, [grid], [0]))
    assert_same(leaves(mapped(grid[0, :0])), [result[:0] for result in leaves(mapped(grid[0]))])


@real_backends
@differentiable_ops
def test_gradients_inside_and_outside_vmap(backend, sample):
    scalar = scalar_of(sample)
    for tensors, dims in choices_of_batched(sample.tensors(backend, torch.float64)):
        (each,) = in_a_loop(plain_gradient(scalar), tensors, dims)
        assert_close(vmap(grad(scalar), dims)(*tensors), each)

        def total(*tensors, dims=dims):
            return vmap(scalar, dims)(*tensors).sum()

        expected = each.sum(0) if dims[0] is None else each.movedim(0, dims[0])
        assert_close(plain_gradient(total)(*tensors), expected)
        assert_close(grad(total)(*tensors), expected)


@differentiable_ops
def test_jacobians(backend, sample):
    first, *rest = sample.tensors(backend, torch.float64)

    def few(x):
        result = sample.function(x, *rest)
        return torch.stack([result.sum(), result.sin().sum(), result.square().sum()])

    expected = torch.autograd.functional.jacobian(few, first)
    assert_close(jacrev(few)(first), expected)
    output, basis = few(first.requires_grad_()), torch.eye(3).to(first)
    rows = vmap(lambda row: torch.autograd.grad(output, first, row, retain_graph=True)[0])(basis)
    assert_close(rows, expected)


@real_backends
@differentiable_ops
def test_each_samples_jacobian(backend, sample):
    """Backward then folds more samples than forward did, so saved tensors must split by sample."""
    first, *rest = sample.tensors(backend, torch.float64)

    def two(x):
        result = sample.function(x, *rest)
        return torch.stack([result.sin().sum(), result.square().sum()])

    samples = three_samples(first)
    expected = [torch.autograd.functional.jacobian(two, x) for x in samples]
    assert_close(vmap(jacrev(two))(samples), torch.stack(expected))


@real_backends
@differentiable_ops
def test_a_tensor_from_outside_func_grad_keeps_its_gradient(backend, sample):
    first, *rest = sample.tensors(backend, torch.float64)
    scalar = scalar_of(sample)

    def through_grad(x, *rest):
        return grad(lambda factor: factor * scalar(x, *rest))(x.new_ones(()))

    expected = plain_gradient(scalar)(first, *rest)
    assert_close(plain_gradient(through_grad)(first, *rest), expected)
    assert_close(grad(through_grad)(first, *rest), expected)


@real_backends
@differentiable_ops
def test_no_grad_holds_inside_transforms(backend, sample):
    first, *rest = sample.tensors(backend, torch.float64)

    def constant_term(x):
        with torch.no_grad():
            constant = scalar_of(sample)(x, *rest)
        return x.sum() + constant

    assert_same(grad(constant_term)(first), torch.ones_like(first))
    with torch.no_grad():
        assert not grad(scalar_of(sample))(first.requires_grad_(), *rest).requires_grad


@real_backends
@differentiable_ops
def test_higher_and_forward_derivatives_raise_in_any_nesting(backend, sample):
    first, *rest = sample.tensors(backend, torch.float64)

    def scalar(x):
        return scalar_of(sample)(x, *rest)

    with pytest.raises(NotImplementedError, match="second derivatives"):
        grad(lambda x: grad(scalar)(x).sum())(first)
    for function, x in (grad(scalar), first), (vmap(scalar), three_samples(first)):
        with pytest.raises(NotImplementedError, match="forward-mode"):
            torch.func.jvp(function, (x,), (x,))
    with torch.autograd.forward_ad.dual_level():
        assert_same(scalar(first), scalar(first.clone()))
        with pytest.raises(NotImplementedError, match="forward-mode"):
            scalar(torch.autograd.forward_ad.make_dual(first, first))


@real_backends
@every_op
def test_functionalize(backend, sample):
    tensors = sample.tensors(backend)

    def after_a_write(first, *rest):
        copy = torch.zeros_like(first)
        copy[:].add_(first)
        return sample.function(copy, *rest)

    expected = results(sample, tensors)
    assert_same(results(sample, tensors, functionalize(after_a_write)), expected)
    if sample.differentiable:
        assert_same(
            grad(functionalize(scalar_of(sample)))(*tensors), grad(scalar_of(sample))(*tensors)
        )


def _saved_and_loaded(traced):
    buffer = io.BytesIO()
    torch.jit.save(traced, buffer)
    return torch.jit.load(io.BytesIO(buffer.getvalue()))


TRACERS = {
    "make_fx": lambda function, tensors: make_fx(function)(*tensors),
    "make_fx_symbolic": lambda function, tensors: make_fx(function, tracing_mode="symbolic")(
        *tensors
    ),
}
if HAS_JIT_TRACE:
    TRACERS["jit_trace"] = lambda function, tensors: _saved_and_loaded(
        torch.jit.trace(function, tuple(tensors))
    )


@real_backends
@every_op
@pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)
def test_a_graph_traced_without_gradients_gives_them(backend, sample, tracer):
    first, *rest = sample.tensors(backend)
    with torch.no_grad():
        graph = tracer(lambda *tensors: sample.function(*tensors), [first.flip(0) * 0.5, *rest])
    assert_same(results(sample, [first, *rest], graph), results(sample, [first, *rest]))
    if sample.differentiable:
        found = grad(lambda x: graph(x, *rest).sin().sum())(first)
        assert_same(found, plain_gradient(scalar_of(sample))(first, *rest))


@real_backends
@differentiable_ops
def test_without_torch_func(backend, sample):
    """What must hold also where operators are registered through `torch.library` alone."""
    first, *rest = sample.tensors(backend, torch.float64)
    scalar = scalar_of(sample)
    expected = plain_gradient(scalar)(first, *rest)
    with torch.no_grad():
        graph = make_fx(scalar)(first, *rest)
    assert_same(plain_gradient(graph)(first, *rest), expected)
    mapped = plain_gradient(lambda x: vmap(lambda one: scalar(one, *rest))(x).sum())
    assert_close(mapped(first[None])[0], expected)
    (gradient,) = torch.autograd.grad(
        scalar(first.requires_grad_(), *rest), first, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="second derivatives"):
        gradient.sum().backward()
    with (
        torch.autograd.forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match="forward-mode"),
    ):
        scalar(torch.autograd.forward_ad.make_dual(first.detach(), first.detach()), *rest)


@real_backends
@differentiable_ops
def test_a_traced_backward_pass(backend, sample):
    first, *rest = sample.tensors(backend)
    gradient = plain_gradient(scalar_of(sample))
    graph = make_fx(gradient)(first * 0.5, *rest)
    assert_same(graph(first, *rest), gradient(first, *rest))


@real_backends
@every_op
def test_symbolic_trace(backend, sample):
    tensors = sample.tensors(backend)

    class Model(torch.nn.Module):
        def forward(self, tensors):
            return sample.function(*[tensors[index] for index in range(count)])

    count = len(tensors)
    graph = torch.fx.symbolic_trace(Model())
    assert_same(results(sample, tensors, lambda *given: graph(given)), results(sample, tensors))


@real_backends
@differentiable_ops
def test_compiled_transforms(backend, sample):
    torch.compiler.reset()
    first, *rest = sample.tensors(backend, torch.float64)
    each = vmap(grad(lambda x: scalar_of(sample)(x, *rest)))
    compiled = torch.compile(each, fullgraph=True, backend="aot_eager")
    assert_close(compiled(three_samples(first)), each(three_samples(first)))


def test_every_public_op_is_one_node_of_a_symbolic_trace():
    for name in set(pyops.__all__) - {"check", "nn", "patch", "to_coco", "unpatch"}:
        function = getattr(pyops, name)
        graph = torch.fx.symbolic_trace(_calling(function)).graph
        assert [node.target for node in graph.nodes][1:-1] == [function], name


def _calling(function):
    return lambda x: function([x])


def test_each_op_can_be_compiled_on_its_own():
    """The compiler keeps eight graphs for a code object, so ops must not share one."""
    functions = [getattr(pyops, name) for name in pyops.__all__ if name != "nn"]
    assert len({function.__code__ for function in functions}) == len(functions)


SIZED = {
    "paste_masks": lambda x, size: pyops.paste_masks(
        x[0], torch.tensor([[1.0, 2, 9, 8]] * 3), size, convention="detectron2"
    ),
    "paste_probabilities": lambda x, size: pyops.paste_masks(
        x[0], torch.tensor([[1.0, 2, 9, 8]] * 3), size, None, convention="torchvision"
    ),
    "upsample_argmax": pyops.upsample_argmax,
    "resize_masks": lambda x, size: pyops.resize_masks(x, size, 0.5),
    "resize_padded_masks": lambda x, size: pyops.resize_masks(
        x, 7, 0.5, padded_size=20, input_size=size
    ),
    "mask_statistics": pyops.mask_statistics,
    "merge_masks": lambda x, size: pyops.merge_masks(x, x[..., 0, 0], size),
    "roi_align": lambda x, size: pyops.roi_align(x, torch.tensor([[0.0, 1, 1, 4, 5]]), size),
    "multiscale_roi_align": lambda x, size: pyops.multiscale_roi_align(
        [x], [torch.tensor([[1.0, 1, 4, 5]])], size, [1.0]
    ),
    "roi_pool": lambda x, size: pyops.roi_pool(x, torch.tensor([[0.0, 1, 1, 4, 5]]), size),
    "heatmap_peaks": lambda x, size: pyops.heatmap_peaks(x, size[0]),
    "nms": lambda x, size: pyops.nms(
        torch.arange(80.0).view(20, 4), x.flatten()[:20], 0.5, max_output=size[0]
    ),
    "confusion_matrix": lambda x, size: pyops.confusion_matrix(x.argmax(1), x.argmin(1), size[0]),
    "render_heatmaps": lambda x, size: pyops.render_heatmaps(x[0, :, :, :2], size, 1.0),
    "keypoints_to_image": lambda x, size: pyops.keypoints_to_image(
        x[0, :, :, :2], x[0, :, 0, :4], size, convention="udp"
    ),
}


@needs_jit_trace
@pytest.mark.parametrize("function", SIZED.values(), ids=SIZED)
def test_jit_trace_follows_sizes(function):
    def model(x, image):
        return function(x, image.shape[-2:])

    x = torch.rand(1, 3, 6, 6)
    traced = _saved_and_loaded(torch.jit.trace(model, (x, torch.empty(10, 14))))
    assert_same(traced(x, torch.empty(12, 9)), model(x, torch.empty(12, 9)))


RLE = {
    "encode_rle": lambda x: pyops.encode_rle(x > 0.5),
    "resize_masks_rle": lambda x: pyops.resize_masks_rle(x, 12, 0.5),
    "paste_masks_rle": lambda x: pyops.paste_masks_rle(
        x, torch.tensor([[1.0, 2, 9, 8]] * 3), 12, convention="detectron2"
    ),
}


@pytest.mark.parametrize("encode", RLE.values(), ids=RLE)
def test_rle_is_right_or_refused(encode):
    masks = torch.rand(3, 6, 6)
    expected, found = encode(masks), []

    def model(x):
        found.append(encode(x))
        return x.sum()

    grad(model)(masks)
    functionalize(model)(masks)
    assert found == [expected, expected]
    with pytest.raises(NotImplementedError, match="vmap cannot batch"):
        vmap(model)(masks[None])
    for tracer in TRACERS.values():
        with pytest.raises(RuntimeError, match="cannot be traced"):
            tracer(model, [masks])


def test_nms_under_vmap_needs_results_of_one_length():
    boxes, scores = random_boxes(90, 20, 20).view(3, 30, 4), torch.rand(3, 30)

    def best(count):
        return lambda boxes, scores: pyops.nms(boxes, scores, 0.1, max_output=count)

    assert_same([vmap(best(3))(boxes, scores)], in_a_loop(best(3), [boxes, scores], [0, 0]))
    with pytest.raises(ValueError, match="nms: under vmap every sample's result must have one"):
        vmap(best(None))(boxes, scores)


@pytest.mark.parametrize("dims", [(0, None), (None, 0)])
def test_mask_iou_folds_the_set_that_varies(dims):
    sets = [torch.rand(count, 5, 9) > 0.5 for count in (2, 4)]
    sets = [
        masks if dim is None else three_samples(masks)
        for masks, dim in zip(sets, dims, strict=True)
    ]
    with Recorder("pyops") as recorder:
        found = vmap(pyops.mask_iou, dims)(*sets)
    assert len(recorder.calls) == 1
    assert_same([found], in_a_loop(pyops.mask_iou, sets, dims))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "mean_all"])
@pytest.mark.parametrize("shape", [(5,), (4, 5), (2, 5, 3, 4)])
def test_per_sample_losses_are_torchs(reduction, shape):
    logits, weight = torch.randn(3, *shape).double(), torch.rand(5).double()
    labels = torch.randint(5, (3, *shape[:1], *shape[2:]) if len(shape) > 1 else (3,))
    labels[0] = 1  # A sample in which every pixel is ignored.
    options = {"ignore_index": 1, "label_smoothing": 0.1}

    def ours(x, target):
        return pyops.cross_entropy(x, target, weight, reduction=reduction, **options).sum()

    def torchs(x, target):
        kind = "mean" if reduction == "mean" and (target != 1).any() else "sum"
        loss = torch.nn.functional.cross_entropy(x, target, weight, reduction=kind, **options)
        return loss / target.numel() if reduction == "mean_all" else loss

    found = vmap(torch.func.grad_and_value(ours))(logits, labels)
    assert_close(found, in_a_loop(torch.func.grad_and_value(torchs), [logits, labels], [0, 0]))


@pytest.mark.parametrize("name", ["weight", "pixel_weight"])
def test_weights_that_want_a_gradient_are_refused_inside_transforms(name):
    logits, labels = torch.randn(4, 4), torch.arange(4)

    def loss(factors):
        return pyops.cross_entropy(logits, labels, **{name: factors})

    with pytest.raises(ValueError, match=f"{name} must not require a gradient"):
        vmap(loss)(torch.rand(3, 4, requires_grad=True))
    with pytest.raises(ValueError, match=f"{name} must not require a gradient"):
        grad(loss)(torch.rand(4))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(loss, (torch.rand(4),), (torch.rand(4),))


@pytest.mark.parametrize("pool", [pyops.roi_align, pyops.roi_pool])
@pytest.mark.parametrize("index", [2, -1, 0.5])
def test_a_wrong_batch_index_reaches_no_other_sample(pool, index):
    boxes = torch.tensor([[0, 0, 0, 4.0, 4]]).repeat(3, 1, 1)
    boxes[1, 0, 0] = index
    with pytest.raises(ValueError, match=rf"row 0 must be an integer in \[0, 2\), got {index}"):
        vmap(lambda x, boxes: pool(x, boxes, 2))(torch.rand(3, 2, 1, 8, 8), boxes)


def test_errors_under_vmap_describe_one_sample():
    with pytest.raises(ValueError, match=r"must have shape \[N, K, H, W\], got \[5, 6\]"):
        vmap(pyops.soft_argmax)(torch.rand(3, 5, 6))
