"""Every private name of torch's that pyops uses.

They make a call several times cheaper, and let `torch.func` differentiate an operator. A release of
torch may rename any of them. `HAS_INTERNALS` is then false, and operators are registered through
`torch.library` alone. The functions below work either way, unless they say otherwise.
"""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

try:
    from torch._functorch import utils as functorch_utils
    from torch.autograd.forward_ad import _current_level, _set_fwd_grad_enabled  # noqa: F401
    from torch.fx._symbolic_trace import is_fx_symbolic_tracing
    from torch.utils._python_dispatch import is_in_torch_dispatch_mode
    from torch.utils._pytree import _register_namedtuple

    any_requires_grad = torch._C._any_requires_grad
    are_transforms_active = torch._C._are_functorch_transforms_active
    allow_single_level_functions = functorch_utils.enable_single_level_autograd_function
    below_autograd = torch._C._AutoDispatchBelowAutograd
    SingleLevelFunction = torch.autograd.function._SingleLevelFunction
    _check = torch._check
    _is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
    _keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
except (ImportError, AttributeError):
    HAS_INTERNALS = False
else:
    HAS_INTERNALS = True

T = TypeVar("T", bound=type)


def may_be_in_forward_mode() -> bool:
    """False only if no tensor has a forward-mode tangent."""
    return not HAS_INTERNALS or forward_ad._current_level >= 0


def may_be_in_symbolic_trace() -> bool:
    """False only if `torch.fx` is not tracing."""
    return not HAS_INTERNALS or is_fx_symbolic_tracing()


def is_plain_eager(tensor: Tensor) -> bool:
    """True only if `tensor` has values that may be read, and nothing traces or transforms it."""
    return (
        HAS_INTERNALS
        and not torch.compiler.is_compiling()
        and type(tensor) in (Tensor, torch.nn.Parameter)
        and not tensor.is_meta
        and not torch.jit.is_tracing()
        and not are_transforms_active()
        and not _is_legacy_batched(tensor)
        and not is_in_torch_dispatch_mode()
    )


def is_last_backward() -> bool:
    """True only if this backward pass frees its graph, so that saved tensors may be given away."""
    return HAS_INTERNALS and not torch.is_grad_enabled() and not _keeps_graph()


def assume(condition: bool) -> None:
    """Tells an exporter a fact about a number that it has read from a tensor."""
    if HAS_INTERNALS:
        _check(condition)


def exportable(named_tuple: T) -> T:
    """Lets `torch.export.save` store a program that returns this kind of named tuple."""
    if HAS_INTERNALS:
        _register_namedtuple(named_tuple, serialized_type_name=f"pyops.{named_tuple.__name__}")
    return named_tuple


@contextlib.contextmanager
def outer_transforms_differentiating() -> Iterator[None]:
    """Undoes what a Function turns off for its forward pass. It needs `HAS_INTERNALS`.

    The transforms outside the current one, and autograd outside them all, have yet to see the call.
    Each restores the modes that it had on entry.
    """
    with torch.enable_grad(), _set_fwd_grad_enabled(True):
        yield
