import torch

import pyops
from pyops import reference
from tests.helpers import assert_matches

OPTIONS = {"weight": torch.tensor([1, 2, 0.5]), "ignore_index": 1, "label_smoothing": 0.1}


def test_it_stands_in_for_torchs_module():
    input, target = torch.randn(2, 3, 5, 5), torch.randint(3, (2, 5, 5))
    ours, theirs = [
        lib.CrossEntropyLoss(**OPTIONS, reduction="none") for lib in (pyops.nn, torch.nn)
    ]
    ours.load_state_dict(theirs.state_dict())
    assert_matches(ours(input, target), theirs(input, target))
    assert_matches(ours.half()(input.half(), target), theirs(input.half().float(), target))


def test_upsampling_with_pixel_weights():
    input, target, weights = (
        torch.randn(2, 3, 5, 5),
        torch.randint(3, (2, 9, 11)),
        torch.rand(2, 9, 11),
    )
    options = {**OPTIONS, "align_corners": True, "reduction": "mean_all"}
    assert_matches(
        pyops.nn.UpsampleCrossEntropyLoss(**options)(input, target, weights),
        reference.upsample_cross_entropy(input, target, pixel_weight=weights, **options),
    )
