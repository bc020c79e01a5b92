"""Which calls the kernels can take. The rest go to the library's own function."""

from typing import Any

import torch
from torch import Tensor, nn

from pyops._libraries import lacks_kernels
from pyops._nested import leaves
from pyops.ops import _torch

_FLOATS = torch.float32, torch.float64, torch.float16, torch.bfloat16
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


def _is_readable(tensor: Tensor) -> bool:
    if tensor.is_quantized or tensor.is_nested or tensor.layout != torch.strided:
        return False
    return (tensor.is_cpu or tensor.is_cuda) and not lacks_kernels(tensor)


def kernels_take(*values: Any) -> bool:
    """Whether every tensor in these lists, tuples and dicts is one that a kernel can read.

    It is asked on every call, because a model can move to another device after it is patched.
    """
    if _torch.HAS_INTERNALS and _torch.may_be_in_forward_mode():
        return False
    for leaf in leaves(values):
        if isinstance(leaf, Tensor):
            if not _is_readable(leaf):
                return False
        elif isinstance(leaf, torch.fx.Proxy):
            return False
    return True


def are_floating(*values: Any) -> bool:
    """Whether all are tensors of the floating types that the kernels have."""
    return all(isinstance(value, Tensor) and value.dtype in _FLOATS for value in values)


def are_logits_and_labels(logits: Any, labels: Any) -> bool:
    """Whether the losses' kernels take these two: not empty, and on one device."""
    if not (are_floating(logits) and isinstance(labels, Tensor)) or labels.requires_grad:
        return False
    return logits.dim() > 1 and logits.numel() > 0 and logits.device == labels.device


def is_observed(module: nn.Module) -> bool:
    """Whether to call `module` does more than its class's `forward`, so it cannot be bypassed."""
    if "forward" in vars(module):
        return True
    everywhere = nn.modules.module
    return any(getattr(module, name) or getattr(everywhere, f"_global{name}") for name in _HOOKS)
