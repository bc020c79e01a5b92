"""The contrastive loss against sums that are written out, in one process and on two ranks."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pyops.models.prompted.contrastive import contrastive_loss
from tests.helpers import on_two_ranks

# With the first three on one rank, "a" is repeated within a rank and "b" only across the ranks.
CAPTIONS = "abacbad"
PARTS = slice(0, 3), slice(3, None)


def written_out(photos, texts, captions, scale):
    logits, total = scale * photos @ texts.T, 0
    for pair, caption in enumerate(captions):
        others = [index for index, other in enumerate(captions) if other != caption]
        other_texts = list({captions[index]: index for index in others}.values())
        total += logits[pair, [pair, *other_texts]].logsumexp(dim=0) - logits[pair, pair]
        total += logits[[pair, *others], pair].logsumexp(dim=0) - logits[pair, pair]
    return total / 2 / len(captions)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.photo, self.text = nn.Linear(5, 4).double(), nn.Embedding(128, 4).double()
        self.logit_scale = nn.Parameter(torch.tensor(2.0).double())
        self.pixels = torch.randn(len(CAPTIONS), 5).double()

    def forward(self, captions, part=slice(None), loss=contrastive_loss):
        photos = F.normalize(self.photo(self.pixels[part]))
        texts = F.normalize(self.text(torch.tensor(list(map(ord, captions[part])))))
        return loss(photos, texts, captions[part], self.logit_scale.exp())


def with_gradients(loss, towers):
    loss.backward()
    return [loss.detach(), *[parameter.grad for parameter in towers.parameters()]]


def expected(captions):
    towers = Towers()
    return with_gradients(towers(captions, loss=written_out), towers)


@pytest.mark.parametrize("captions", [CAPTIONS, "abcdefg", "aaaaaaa"])
def test_loss_and_gradients(captions):
    towers = Towers()
    torch.testing.assert_close(with_gradients(towers(captions).mean(), towers), expected(captions))


def test_autocast_does_not_round_the_logits():
    photos, texts = F.normalize(torch.randn(2, 7, 16), dim=2)
    exact = contrastive_loss(photos, texts, CAPTIONS, torch.tensor(100.0))
    with torch.autocast("cpu"):
        assert contrastive_loss(photos, texts, CAPTIONS, torch.tensor(100.0)) == exact


def on_a_rank(rank):
    towers = nn.parallel.DistributedDataParallel(Towers())
    total, _ = towers(CAPTIONS, PARTS[rank])
    return with_gradients(
        total / (len(CAPTIONS) / 2), towers
    )  # By the mean weight, as in training.


@pytest.mark.slow
def test_two_ranks_have_the_loss_and_gradients_of_one_process(tmp_path):
    (first, *first_gradients), (second, *second_gradients) = on_two_ranks(on_a_rank, tmp_path)
    loss, *gradients = expected(CAPTIONS)
    torch.testing.assert_close((first + second) / 2, loss)
    torch.testing.assert_close(first_gradients, gradients)
    torch.testing.assert_close(second_gradients, gradients)
