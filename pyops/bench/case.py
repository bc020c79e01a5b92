"""What a benchmark case consists of."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pyops._nested import leaves

Call = Callable[[], Any]

OURS, STOCK = "pyops", "stock model"
#: The names of the peers that are written in torch operations, eager and compiled.
PLAIN, COMPILED = "plain torch", "torch.compile"


@dataclass(frozen=True)
class Agreement:
    ok: bool
    detail: str


def within(tolerance: float) -> Callable[[Any, Any], Agreement]:
    """A comparison of two results with a relative tolerance.

    Floats may differ by `tolerance` times the peer's largest magnitude. For integers and booleans,
    `tolerance` is the fraction of elements that may differ.
    """

    def error(ours: Tensor, theirs: Tensor) -> float:
        if ours.shape != theirs.shape:
            return torch.inf
        if not ours.is_floating_point():
            return ours.ne(theirs).count_nonzero().item() / ours.numel()
        largest = theirs.abs().max().item() or 1
        return (ours - theirs).abs_().max().float().nan_to_num(torch.inf).item() / largest

    def compare(ours: Any, theirs: Any) -> Agreement:
        pairs = zip(leaves(ours), leaves(theirs), strict=True)
        worst = max(error(a.detach(), torch.as_tensor(b).detach().to(a.device)) for a, b in pairs)
        return Agreement(worst <= tolerance, f"differs by {worst:.1e}; {tolerance:.0e} is allowed")

    return compare


@dataclass(frozen=True)
class Workload:
    """Calls that do the same job on the same inputs."""

    ours: Call
    peers: Mapping[str, Call]
    #: The fewest bytes that the job must read and write, where that is known.
    bytes_moved: int | None = None
    compare: Callable[[Any, Any], Agreement] = field(default=within(1e-4))

    @classmethod
    def of(cls, calls: Mapping[str, Call], *rest: Any) -> "Workload":
        """Takes the call named OURS as pyops', and all the others as peers."""
        return cls(calls[OURS], {name: call for name, call in calls.items() if name != OURS}, *rest)


@dataclass(frozen=True)
class Drawn:
    """How a case of the sweep was drawn."""

    op: str
    seed: int
    backward: bool
    one_thread: bool


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    build: Callable[[torch.device], Workload]
    #: Whether call overhead dominates its time. A GPU is then timed by the host's clock.
    is_small: bool = False
    is_model: bool = False
    #: Whether a run that names no cases includes it.
    is_default: bool = True
    drawn: Drawn | None = None

    def workload(self, device: torch.device) -> Workload:
        torch.manual_seed(0)
        return self.build(device)


class Lazy(functools.partial):
    """A call that compiles or loads something on its first run. That run is never measured."""


def compiled(function: Callable[..., Any], *args: Any) -> Lazy:
    """`function(*args)` under torch.compile, specialised to these shapes."""

    def entry(*arguments: Any) -> Any:
        return function(*arguments)

    entry.__code__ = entry.__code__.replace()  # torch.compile caches by code object.
    return Lazy(torch.compile(entry, dynamic=False), *args)


def forward_and_backward(
    forward: Call, leaves: Sequence[Tensor], upstream: Tensor | None = None
) -> Call:
    def call() -> Any:
        output = forward()
        return output.detach(), torch.autograd.grad(output, leaves, upstream)

    return Lazy(call) if isinstance(forward, Lazy) else call


def backward_only(forward: Call, leaves: Sequence[Tensor], upstream: Tensor) -> Call:
    return functools.partial(torch.autograd.grad, forward(), leaves, upstream, retain_graph=True)
