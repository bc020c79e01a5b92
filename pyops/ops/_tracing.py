"""Ops under the tracers that do not go by an operator's schema alone."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
import torch.fx
from torch import Tensor

from pyops._nested import leaves
from pyops.ops._schema import Schema
from pyops.ops._torch import may_be_in_symbolic_trace

P = ParamSpec("P")
R = TypeVar("R")

# The TorchScript type of each type in a schema.
_SCRIPT_TYPES = {
    "Tensor": "Tensor",
    "SymInt": "int",
    "int": "int",
    "float": "float",
    "bool": "bool",
    "str": "str",
}


def _with_its_own_code(wrapper: Any, function: Callable[P, R]) -> Callable[P, R]:
    """torch.compile keeps only a few graphs for a code object, so wrappers must not share one."""
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    return functools.update_wrapper(wrapper, function)


def fx_leaf(function: Callable[P, R]) -> Callable[P, R]:
    """Makes a public op one node under `torch.fx.symbolic_trace`, however it was imported."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and may_be_in_symbolic_trace():
            for leaf in leaves((args, kwargs)):
                if isinstance(leaf, torch.fx.Proxy):
                    return leaf.tracer.create_proxy("call_function", call, args, kwargs)
        return function(*args, **kwargs)

    return _with_its_own_code(call, function)


def outside_graphs(function: Callable[P, R]) -> Callable[P, R]:
    """For a function that torch.compile would trace slowly and in vain.

    `torch.compiler.disable` alone would import the compiler along with pyops.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        traced = torch.compiler.is_dynamo_compiling()
        return (torch.compiler.disable(function) if traced else function)(*args, **kwargs)

    return _with_its_own_code(call, function)


def refuse_tracing(op: str) -> None:
    """For an op whose result is no tensor. A trace would keep that result for every input."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # It imports SymPy.

    if torch.jit.is_tracing() or get_proxy_mode() is not None:
        raise RuntimeError(
            f"{op}: cannot be traced, because RLE is a list of dicts, which the trace would keep "
            "for every input. Call it on the traced function's result"
        )


def call_in_jit_trace(schema: Schema, overload: Any, args: Sequence[Any]) -> Any:
    """Calls an operator so that `torch.jit.trace` follows the sizes among its arguments.

    That tracer hands out a tensor's sizes as tensors. A plain call would read them as numbers, and
    fix them in the trace. A scripted function that reads them is recorded whole.
    """
    values: list[Any] = []
    parameters, expressions = [], []
    has_traced_numbers = False
    for kind, argument in zip(schema.types.values(), args, strict=False):
        item_type = _SCRIPT_TYPES[kind.rstrip("[]?")]
        is_list = isinstance(argument, list | tuple)
        items = []
        for value in argument if is_list else [argument]:
            name = f"value_{len(values)}"
            if value is None:
                items.append("None")
                continue
            is_traced_number = isinstance(value, Tensor) and item_type != "Tensor"
            has_traced_numbers |= is_traced_number
            parameters.append(f"{name}: {'Tensor' if is_traced_number else item_type}")
            items.append(f"{item_type}({name})" if is_traced_number else name)
            values.append(value)
        listed = f"torch.jit.annotate(List[{item_type}], [{', '.join(items)}])"
        expressions.append(listed if is_list else items[0])
    if not has_traced_numbers:
        return overload(*args)
    call = f"torch.ops.pyops.{schema.name}({', '.join(expressions)})"
    return _script(f"def call({', '.join(parameters)}):\n    return {call}\n")(*values)


@functools.cache
def _script(source: str) -> Any:
    """A trace can be saved only if each function that it calls has a qualified name of its own."""
    unit = torch.jit.CompilationUnit(source)
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    return unit.create_function(f"__torch__.pyops.call_{digest}", unit.call.graph)
