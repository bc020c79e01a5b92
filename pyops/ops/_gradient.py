"""How an operator is differentiated, and the two ways to tell torch about it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pyops._nested import leaves
from pyops.ops import _torch
from pyops.ops._arguments import refuse_gradient
from pyops.ops._schema import Schema

#: A schema that ends in this argument can leave out the results that only backward needs. Callers
#: pass False, which becomes True wherever a gradient is wanted, also in a traced graph.
FOR_BACKWARD = "bool for_backward=True"


@dataclass(frozen=True)
class Gradient:
    """The reverse-mode derivative of an operator's first result."""

    #: The arguments that get a gradient. Each is a tensor or a list of tensors.
    of: tuple[str, ...]
    #: Takes the operator's results and a named tuple of its arguments. Returns what to keep.
    save: Callable[[Any, Any], dict[str, Any]]
    #: Takes the upstream gradient and, as keywords, what was kept. Returns the gradients in the
    #: order of `of`. If that has several names it also takes `wanted`, with a bool for each, and
    #: what it returns for the others is dropped.
    backward: Callable[..., Any]
    #: Arguments that the result depends on, but that get no gradient. Asking for one is an error.
    refused: tuple[str, ...] = ()


class Derivative:
    """What both kinds of registration do for autograd.

    Without a `Gradient`, differentiating raises. That is how a backward operator refuses a second
    derivative.
    """

    def __init__(self, schema: Schema, gradient: Gradient | None) -> None:
        self.schema, self.gradient = schema, gradient
        self.tracked = gradient.of if gradient else tuple(schema.tensors)
        watched = (*self.tracked, *(gradient.refused if gradient else ()))
        #: The positions of the arguments whose `requires_grad` or tangent matters.
        self.watched = [list(schema.types).index(name) for name in watched]
        self.has_for_backward = "for_backward" in schema.types

    def watched_values(self, args: Sequence[Any]) -> list[Any]:
        # The dispatcher drops trailing arguments that have their default values.
        return [args[position] for position in self.watched if position < len(args)]

    def refuse_constants(self, arguments: Any) -> None:
        for name in self.gradient.refused if self.gradient else ():
            refuse_gradient(self.schema.name, name, getattr(arguments, name))

    def refuse_tangents(self, args: Sequence[Any]) -> None:
        for value in leaves(self.watched_values(args)):
            if isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None:
                raise NotImplementedError(
                    f"{self.schema.name}: forward-mode derivatives are not supported"
                )

    def save(self, ctx: Any, arguments: Any, output: Any) -> None:
        if self.gradient is None:
            return
        saved = self.gradient.save(output, arguments)
        ctx.tensor_names = [name for name, value in saved.items() if isinstance(value, Tensor)]
        ctx.save_for_backward(*[saved.pop(name) for name in ctx.tensor_names])
        ctx.constants = saved
        if len(self.tracked) > 1:
            ctx.constants["wanted"] = [
                any(tensor.requires_grad for tensor in leaves(getattr(arguments, name)))
                for name in self.tracked
            ]

    def mark_outputs(self, ctx: Any, output: Any) -> None:
        if self.gradient and isinstance(output, tuple):
            ctx.mark_non_differentiable(*output[1:])
            ctx.set_materialize_grads(False)  # Or each would get a tensor of zeros.

    def backward(self, ctx: Any, grad: Tensor) -> list[Any]:
        """For each tracked argument a gradient, a list of them, or None."""
        if self.gradient is None:
            raise NotImplementedError(f"{self.schema.name}: second derivatives are not supported")
        tensors = dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
        gradients = self.gradient.backward(grad, **tensors, **ctx.constants)
        if len(self.tracked) == 1:
            return [gradients]
        pairs = zip(gradients, ctx.constants["wanted"], strict=True)
        return [gradient if wanted else None for gradient, wanted in pairs]


def autograd_kernel(derivative: Derivative, run: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """An operator's kernel for torch's Autograd key. It takes the arguments as one tuple.

    `run` calls the operator below that key. Inside `torch.func` the dispatcher comes here once for
    each `grad` or `jvp`, innermost first, and then for autograd outside them all. So it does for
    torch's own operators, which is why the transforms combine in any order.
    """
    schema, watched_values = derivative.schema, derivative.watched_values

    def forward(ctx: Any, arguments: Any, *tracked: Tensor) -> Any:
        output = run(arguments)
        derivative.mark_outputs(ctx, output)
        derivative.save(ctx, arguments, output)
        return tuple(output) if schema.returns_list else output  # Autograd passes over lists.

    def forward_in_transform(ctx: Any, arguments: Any, *tracked: Tensor) -> Any:
        with _torch.outer_transforms_differentiating():
            return forward(ctx, arguments)

    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        return None, *leaves(derivative.backward(ctx, grad))

    def function(base: type, forward: Callable[..., Any]) -> Any:
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type(schema.name.title().replace("_", ""), (base,), methods)

    plain = function(torch.autograd.Function, forward)
    in_transform = function(_torch.SingleLevelFunction, forward_in_transform)

    def kernel(args: tuple[Any, ...]) -> Any:
        if _torch.may_be_in_forward_mode():
            derivative.refuse_tangents(args)
        if not (torch.is_grad_enabled() and _torch.any_requires_grad(*watched_values(args))):
            return run(args)
        arguments = schema.bind(*args)
        if derivative.has_for_backward:
            arguments = schema.bind(*arguments[:-1], for_backward=True)
        derivative.refuse_constants(arguments)
        tracked = leaves([getattr(arguments, name) for name in derivative.tracked])
        if _torch.are_transforms_active():
            with _torch.allow_single_level_functions():
                output = in_transform.apply(arguments, *tracked)
        else:
            output = plain.apply(arguments, *tracked)
        return list(output) if schema.returns_list else output

    return kernel


def register_publicly(derivative: Derivative, overload: Any, library: Any) -> None:
    """The same derivative through `torch.library`, which is slower and fails in `torch.func`."""

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        arguments = derivative.schema.bind(*inputs)
        derivative.refuse_constants(arguments)
        derivative.mark_outputs(ctx, output)
        if derivative.has_for_backward and not arguments.for_backward:
            # A traced graph has left out what backward needs.
            output = overload(*arguments._replace(for_backward=True))
        derivative.save(ctx, arguments, output)

    def backward(ctx: Any, grad: Any, *_: Any) -> tuple[Any, ...]:
        gradients = derivative.backward(ctx, grad) if grad is not None else []
        by_name = dict(zip(derivative.tracked, gradients, strict=False))
        # The dispatcher drops trailing arguments that have their default values.
        pairs = zip(derivative.schema.types, ctx.needs_input_grad, strict=False)
        return tuple(by_name.get(name) for name, _ in pairs)

    torch.library.register_autograd(overload, backward, setup_context=setup_context, lib=library)
