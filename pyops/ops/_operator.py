"""Joins a schema, its compiled kernels, a fake kernel and a gradient into one torch operator."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils._pytree import tree_leaves

from pyops._libraries import CUDA_PROBLEM

P = ParamSpec("P")
R = TypeVar("R")
_LIBRARY = torch.library.Library("pyops", "DEF")
FOR_BACKWARD = "bool for_backward=True"


def outside_graphs(function: Callable[P, R]) -> Callable[P, R]:
    """For a function that torch.compile would trace slowly and in vain.

    `torch.compiler.disable` alone would import the compiler along with pyops.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        traced = torch.compiler.is_dynamo_compiling()
        return (torch.compiler.disable(function) if traced else function)(*args, **kwargs)

    return call


def is_plain_eager(tensor: Tensor) -> bool:
    """Whether `tensor` has values that may be read, and nothing traces or transforms its use."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor) in (Tensor, torch.nn.Parameter)
        and not tensor.is_meta
        and not torch.jit.is_tracing()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._functorch.is_legacy_batchedtensor(tensor)
        and not is_in_torch_dispatch_mode()
    )


def is_last_backward() -> bool:
    """Whether this backward pass frees its graph, so that saved tensors may be given away."""
    return not (torch.is_grad_enabled() or torch._C._autograd._get_current_graph_task_keep_graph())


class Operator:
    """An operator in `torch.ops.pyops`, and the quickest correct way to call it.

    Only the first argument, a tensor or a list of tensors, has a gradient. `save(output, *args)`
    returns the tuple of values to keep for `backward(grad, *saved)`. Without them, differentiating
    the operator raises, which is how a backward operator refuses a second derivative.

    A schema that ends in FOR_BACKWARD can leave out the results that only backward needs.

    No operator has an autocast rule, on purpose: kernels read 16-bit inputs as they are and sum in
    float32, so a cast would only cost a copy.
    """

    def __init__(
        self,
        schema: str,
        fake: Callable[..., Any],
        *,
        save: Callable[..., tuple[Any, ...]] | None = None,
        backward: Callable[..., Any] | None = None,
        tags: tuple[torch.Tag, ...] = (),
    ) -> None:
        self.name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        self.overload = getattr(torch.ops.pyops, self.name).default
        self._fake, self._save, self._backward = fake, save, backward
        self._returns_list = schema.endswith("[]")
        self._no_backward = (False,) if FOR_BACKWARD in schema else ()
        self._function, self._transformable_function = _autograd_functions(self)
        torch.library.register_fake(self.overload, self._run_fake, lib=_LIBRARY)
        _LIBRARY.impl(self.name, self._run_with_autograd, "Autograd")
        if CUDA_PROBLEM:
            _LIBRARY.impl(self.name, self._refuse_cuda, "CUDA")

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return self.overload(*args)
        # What the dispatcher would call first, without the trip from Python to C++ and back.
        return self._run_with_autograd(*args, unless_tracked=self._no_backward)

    @outside_graphs  # Where the operator breaks a graph, torch.compile goes on to try this.
    def _run_with_autograd(self, *args: Any, unless_tracked: tuple[bool, ...] = ()) -> Any:
        candidates = args if self._backward is None else args[:1]
        # Under forward-mode AD only the Function can raise; skipping it would drop the tangent.
        if forward_ad._current_level < 0 and not (
            torch.is_grad_enabled() and torch._C._any_requires_grad(*candidates)
        ):
            return self._run(args + unless_tracked)
        if self._backward is None:
            inputs = [arg for arg in args if isinstance(arg, Tensor)]
        else:
            inputs = args[0] if isinstance(args[0], list) else [args[0]]
        transformed = torch._C._are_functorch_transforms_active()
        function = self._transformable_function if transformed else self._function
        output = function.apply(args, *inputs)
        return list(output) if self._returns_list else output

    def _run(self, args: tuple[Any, ...]) -> Any:
        try:
            with torch._C._AutoDispatchBelowAutograd():
                return self.overload(*args)
        except RuntimeError as error:
            if " out of memory. Tried to allocate " in str(error):
                raise torch.OutOfMemoryError(str(error)) from None
            raise

    def _run_fake(self, *args: Any) -> Any:
        # One tensor on the meta device sends the call here, and its result would be uninitialised.
        devices = [str(leaf.device) for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        if len(set(devices)) > 1:
            raise ValueError(f"{self.name}: the tensors must be on one device, got {devices}")
        return self._fake(*args)

    def _refuse_cuda(self, *args: Any) -> NoReturn:
        raise RuntimeError(f"{self.name}: got a CUDA tensor, but {CUDA_PROBLEM}.")


def _autograd_functions(operator: Operator) -> tuple[Any, Any]:
    """Two equal autograd Functions: a quick one, and one in the slower style of `torch.func`.

    Both take the operator's arguments as one tuple, followed by the tensors that autograd tracks.
    """

    def run(args: tuple[Any, ...], *inputs: Tensor) -> Any:
        output = operator._run(args)
        return tuple(output) if operator._returns_list else output  # Lists are not tracked.

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        saved = operator._save(output, *inputs[0]) if operator._save else ()
        ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in saved])
        ctx.constants = [None if isinstance(value, Tensor) else value for value in saved]
        if operator._backward and isinstance(output, tuple):
            ctx.mark_non_differentiable(*output[1:])
            ctx.set_materialize_grads(False)  # Or each would get a tensor of zeros.

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = run(*inputs)
        setup_context(ctx, inputs, output)
        return output

    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        if operator._backward is None:
            raise NotImplementedError(f"{operator.name}: second derivatives are not supported")
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
        grads = operator._backward(grad, *[a if a is not None else b for a, b in pairs])
        return (None, *grads) if isinstance(grads, list | tuple) else (None, grads)

    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError(f"{operator.name}: forward-mode derivatives are not supported")

    def function(**methods: Callable[..., Any]) -> type:
        members = {name: staticmethod(method) for name, method in methods.items()}
        return type(operator.name.title().replace("_", ""), (torch.autograd.Function,), members)

    return (
        function(forward=forward, backward=backward, jvp=jvp),
        function(forward=run, setup_context=setup_context, backward=backward, jvp=jvp),
    )
