"""How an op is called, apart from its sizes: type, layout, passes and interface."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from pyops._nested import leaves, map_leaves
from pyops.bench.case import (
    COMPILED,
    OURS,
    PLAIN,
    Call,
    backward_only,
    compiled,
    forward_and_backward,
)

Function = Callable[..., Any]

#: Each returns a tensor with the same values in that memory layout.
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": Tensor.contiguous,
    "channels_last": lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1),
    "cropped": lambda t: t.new_empty(*t.shape[:-1], t.shape[-1] + 3)[..., 1:-2].copy_(t),
    "transposed": lambda t: t.mT.contiguous().mT,
}


@dataclass(frozen=True)
class Style:
    dtype: torch.dtype = torch.float32
    layout: str = "contiguous"
    passes: Literal["forward", "backward", "both"] = "forward"
    interface: Literal["function", "module", "compiled"] = "function"
    #: The factor on a scalar result before backward, as when gradients are accumulated.
    loss_scale: float = 1

    @property
    def is_16_bit(self) -> bool:
        return self.dtype.itemsize == 2

    def place(self, values: Tensor, device: torch.device) -> Tensor:
        """`values` in this style's dtype and layout, with requires_grad if backward is timed."""
        placed = LAYOUTS[self.layout](values.to(device, self.dtype))
        return placed.requires_grad_(self.passes != "forward")

    def tolerance(self, usual: float) -> float:
        return max(usual, 3e-2) if self.is_16_bit else usual

    def either(self, function: Function, module: Function) -> Function:
        """Chooses the form of an op that this style's interface calls."""
        return module if self.interface == "module" else function

    def calls(self, functions: Mapping[str, Function], *args: Any) -> dict[str, Call]:
        """Binds each of `functions` to `args`. One of them must be named OURS.

        COMPILED is always compiled, and the others are if that is the style's interface.
        """
        calls: dict[str, Call] = {}
        for name, function in functions.items():
            bind = compiled if name == COMPILED or self.interface == "compiled" else partial
            calls[name] = bind(function, *args)
        return self._with_passes(calls, *args)

    def _with_passes(self, calls: Mapping[str, Call], *args: Any) -> dict[str, Call]:
        """Adds the backward pass, if the style has one, for the `args` that require a gradient."""
        if self.passes == "forward":
            return dict(calls)
        inputs = [leaf for leaf in leaves(args) if getattr(leaf, "requires_grad", False)]
        with torch.compiler.set_stance("force_eager"):
            output = calls[OURS]()
        # Float16 training scales its loss, or the gradients would underflow.
        loss_scale = 1024 if self.dtype == torch.float16 else self.loss_scale
        upstream = torch.randn_like(output) if output.dim() else output.new_tensor(loss_scale)
        wrap = backward_only if self.passes == "backward" else forward_and_backward
        return {name: wrap(call, inputs, upstream) for name, call in calls.items()}

    def widened(self, peer: Function, *, narrow_result: bool = True) -> Function:
        """Runs a peer in float32, as autocast would, if it refuses 16 bits or sums them wrongly."""
        if not self.is_16_bit:
            return peer

        def in_float32(first: Any, *rest: Any) -> Any:
            result = peer(map_leaves(Tensor, Tensor.float, first), *rest)
            return result.to(self.dtype) if narrow_result else result

        return in_float32

    def uncompiled(self, peer: Function) -> Function:
        """Keeps torch.compile out of a peer that loops over its data or calls another library."""
        return torch.compiler.disable(peer) if self.interface == "compiled" else peer

    def torch_peers(self, plain: Function) -> dict[str, Function]:
        """A job in torch's own operations, both eager and compiled, since either may be quicker."""
        return {PLAIN: self.uncompiled(plain), COMPILED: plain}


USUAL = Style()
TRAINING = Style(passes="both")
