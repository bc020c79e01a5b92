"""One step of training, for a stock model and a patched one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pyops.bench.case import STOCK, Agreement, Call, Workload
from pyops.bench.cases._models import patched_copy


def step(model: nn.Module, loss: Callable[[Any], Tensor]) -> Call:
    optimiser = torch.optim.SGD(model.train().parameters(), lr=1e-4, momentum=0.9)

    def call() -> tuple[Tensor, list[Any]]:
        torch.manual_seed(0)  # For dropout, and for the boxes that a detector samples.
        value = loss(model)
        value.backward()
        optimiser.step()
        gradients = [parameter.grad for parameter in model.parameters()]
        optimiser.zero_grad()  # Here, so that each step's peak memory counts its own gradients.
        return value.detach(), [gradient for gradient in gradients if gradient is not None]

    return call


def same_step(ours: Any, theirs: Any) -> Agreement:
    loss = float((ours[0] / theirs[0] - 1).abs())
    our_grads, their_grads = [
        torch.cat([grad.flatten() for grad in grads]) for _, grads in (ours, theirs)
    ]
    gradient = float((our_grads - their_grads).norm() / their_grads.norm())
    detail = f"the loss differs by {loss:.0e} of itself, and the gradient by {gradient:.0e}"
    return Agreement(loss < 1e-3 and gradient < 1e-2, detail)


def beside_patched(stock: nn.Module, loss: Callable[[Any], Tensor]) -> Workload:
    """A step of `stock`, and the same step of a patched copy."""
    patched = patched_copy(stock)
    return Workload(step(patched, loss), {STOCK: step(stock, loss)}, compare=same_step)
