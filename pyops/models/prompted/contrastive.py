"""CLIP's symmetric contrastive loss, over the pairs of all ranks."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from pyops.models.common.model import Loss


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on the sum, so the gradient is a sum over the ranks too."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.apply(gradient)


def _gather(rows: Tensor, captions: Sequence[Hashable]) -> tuple[Tensor, list[Hashable], int]:
    """The rows and captions of all ranks, and the index at which this rank's start."""
    if not (dist.is_available() and dist.is_initialized()):
        return rows, list(captions), 0
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, list(captions))
    all_captions = [caption for part in by_rank for caption in part]
    start = sum(map(len, by_rank[: dist.get_rank()]))
    # Unlike all_gather, a sum of padded rows lets the ranks have batches of different sizes.
    padded = F.pad(rows, (0, 0, start, len(all_captions) - start - len(rows)))
    return _SumOverRanks.apply(padded), all_captions, start


def contrastive_loss(
    photos: Tensor, texts: Tensor, captions: Sequence[Hashable], scale: Tensor
) -> Loss:
    """The mean of two cross-entropies: each photo picks its caption, and each caption its photo.

    Equal captions are not negatives. A photo chooses among the distinct captions. A caption chooses
    among its own photo and the photos that have other captions.

    In a process group the choice is among the pairs of all ranks, and every rank must make the
    call. Each gets the loss of its own pairs.

    Args:
        photos, texts: [N, D] unit vectors. Row n of each is a pair.
        captions: for each pair, a value that is equal where the captions are.
        scale: the inverse of the temperature.
    """
    pairs, all_captions, start = _gather(torch.cat([photos, texts], dim=1), captions)
    all_photos, all_texts = pairs.chunk(2, dim=1)
    first_index: dict[Hashable, int] = {}
    firsts = [first_index.setdefault(caption, index) for index, caption in enumerate(all_captions)]
    # A caption is known by the index of the first pair that has it.
    all_ids = torch.tensor(firsts, device=photos.device)
    all_indices = torch.arange(len(all_ids), device=photos.device)
    ids, indices = all_ids[start : start + len(photos)], all_indices[start : start + len(photos)]

    is_repeat = all_ids != all_indices
    has_same_caption = (ids[:, None] == all_ids) & (indices[:, None] != all_indices)
    # At a scale of 100, the rounding of a 16-bit cosine would move a logit by up to 0.2.
    with torch.autocast(photos.device.type, enabled=False):
        text_logits = (scale * photos @ all_texts.T).masked_fill(is_repeat, -torch.inf)
        photo_logits = (scale * texts @ all_photos.T).masked_fill(has_same_caption, -torch.inf)
        total = F.cross_entropy(text_logits, ids, reduction="sum")
        total = total + F.cross_entropy(photo_logits, indices, reduction="sum")
    return Loss(total / 2, total.new_tensor(len(photos)))
