"""Joins a schema, its kernels, a fake kernel, a gradient and a batching rule into one operator."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from pyops._libraries import CUDA_PROBLEM
from pyops._nested import leaves
from pyops.ops import _torch
from pyops.ops._batching import Batch, Rule, run_rule
from pyops.ops._gradient import Derivative, Gradient, autograd_kernel, register_publicly
from pyops.ops._schema import Schema
from pyops.ops._tracing import call_in_jit_trace, outside_graphs

_LIBRARY = torch.library.Library("pyops", "DEF")
# Words of the errors from csrc/common/torch/call.cpp.
_INVALID, _NO_MEMORY = "Invalid call of ", " out of memory. Tried to allocate "
# What torch 2.16 says in a RuntimeError, where earlier releases raise a MemoryError.
_NO_HEAP_MEMORY = "std::bad_alloc"


def out_of_memory(op: str) -> Exception:
    """What to raise for the `MemoryError` that C++ gives when its own allocation fails."""
    return torch.OutOfMemoryError(f"{op}: CPU out of memory")


class Operator:
    """An operator in `torch.ops.pyops`, and the quickest correct way to call it.

    No operator has an autocast rule, on purpose: kernels read 16-bit inputs as they are and sum in
    float32, so a cast would only cost a copy.

    Args:
        schema: in torch's syntax. The compiled libraries register kernels under its name.
        fake: makes results of the right shapes, types and strides, for tracing.
        batching: the rule for `torch.vmap`.
        gradient: without it, differentiating the operator raises.
    """

    def __init__(
        self,
        schema: str,
        fake: Callable[..., Any],
        *,
        batching: Rule,
        gradient: Gradient | None = None,
        tags: tuple[torch.Tag, ...] = (),
    ) -> None:
        self.name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        self.overload = getattr(torch.ops.pyops, self.name).default
        self._schema, self._fake, self._batching = Schema(schema), fake, batching
        self._derivative = Derivative(self._schema, gradient)
        torch.library.register_fake(self.overload, self._run_fake, lib=_LIBRARY)
        torch.library.register_vmap(self.overload, self._run_batched, lib=_LIBRARY)
        if _torch.HAS_INTERNALS:
            self._run_with_autograd = autograd_kernel(self._derivative, self._run_below_autograd)
            # Where the operator breaks a graph, torch.compile goes on to try its Python kernel.
            kernel = outside_graphs(lambda *args: self._run_with_autograd(args))
            _LIBRARY.impl(self.name, kernel, "Autograd")
        elif not self._schema.returns_nothing:
            register_publicly(self._derivative, self.overload, _LIBRARY)
        if CUDA_PROBLEM:
            _LIBRARY.impl(self.name, self._refuse_cuda, "CUDA")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            args = self._schema.bind(*args, **kwargs)
        if torch.compiler.is_compiling():
            return self.overload(*args)
        if torch.jit.is_tracing():
            return call_in_jit_trace(self._schema, self.overload, args)
        if not _torch.HAS_INTERNALS:
            return self._run_publicly(args)
        if _torch.are_transforms_active():
            return self.overload(*args)
        # What the dispatcher would call first, without the trip from Python to C++ and back.
        return self._run_with_autograd(args)

    def _run_below_autograd(self, args: tuple[Any, ...]) -> Any:
        with _torch.below_autograd():
            return self._dispatch(args)

    def _run_publicly(self, args: tuple[Any, ...]) -> Any:
        self._derivative.refuse_tangents(args)  # Torch would drop them without a word.
        if self._derivative.has_for_backward and torch.is_grad_enabled():
            args = self._schema.bind(*args)._replace(for_backward=True)
        return self._dispatch(args)

    def _dispatch(self, args: tuple[Any, ...]) -> Any:
        """Also restores the types of the kernels' errors, which the stable ABI cannot throw."""
        try:
            return self.overload(*args)
        except MemoryError:
            raise out_of_memory(self.name) from None
        except (RuntimeError, ValueError) as error:
            message = str(error)
            if message.startswith(_INVALID):
                raise ValueError(message.removeprefix(_INVALID)) from None
            if _NO_MEMORY in message:
                raise torch.OutOfMemoryError(message) from None
            if message == _NO_HEAP_MEMORY:
                raise out_of_memory(self.name) from None
            raise

    def _run_batched(self, info: Any, dims: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
        batch = Batch(self, info.batch_size, self._schema.bind(*args), dims)
        return run_rule(self._batching, batch)

    def _run_fake(self, *args: Any) -> Any:
        # One tensor on the meta device sends the call here, and its result would be uninitialised.
        devices = [str(leaf.device) for leaf in leaves(args) if isinstance(leaf, Tensor)]
        if len(set(devices)) > 1:
            raise ValueError(f"{self.name}: the tensors must be on one device, got {devices}")
        return self._fake(*args)

    def _refuse_cuda(self, *args: Any) -> NoReturn:
        raise RuntimeError(f"{self.name}: got a CUDA tensor, but {CUDA_PROBLEM}.")
