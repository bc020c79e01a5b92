"""An attention function for transformers' models that is quick in bfloat16 on the CPU."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

#: Its name, for `attn_implementation`.
BLOCKED_ATTENTION = "pyops_blocked"
# The queries whose scores are held at once, and the fewest keys for which blocks pay off.
_BLOCK, _MIN_KEYS = 256, 1024


def blocked_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float,
    **options: Any,
) -> tuple[Tensor, None]:
    """Plain matrix products use AVX-512's bfloat16 instructions, and torch's fused kernel does not.

    It is for inference with attention that is not causal. Its result is [N, queries, heads, D].
    """
    if query.device.type != "cpu" or key.shape[2] < _MIN_KEYS or attention_mask is not None:
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, scaling=scaling, **options
        )
    query, key, value = [x.bfloat16().contiguous() for x in (query * scaling, key, value)]
    blocks = [(block @ key.mT).softmax(dim=3) @ value for block in query.split(_BLOCK, dim=2)]
    return torch.cat(blocks, dim=2).transpose(1, 2).contiguous(), None


AttentionInterface.register(BLOCKED_ATTENTION, blocked_attention)
