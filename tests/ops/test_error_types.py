"""A kernel's error keeps its type, whichever way torch translates C++ exceptions."""

import pytest
import torch

import pyops
from pyops.ops.roi_pool import _roi_pool

MAP, BOXES = torch.ones(1, 1, 4, 4), torch.tensor([[0.0, 0, 0, 2, 2]])


@pytest.fixture(params=["this torch", "only RuntimeError"])
def translation(request, monkeypatch):
    """The second is how torch 2.16 translates them."""
    if request.param == "this torch":
        return
    overload = _roi_pool.overload

    def translated(*args):
        try:
            return overload(*args)
        except ValueError as error:
            raise RuntimeError(str(error)) from None

    monkeypatch.setattr(_roi_pool, "overload", translated)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_wrong_arguments_and_values(translation, mode):
    with mode(), pytest.raises(ValueError, match=r"^roi_pool: input must have shape"):
        pyops.roi_pool(MAP[0], BOXES, 2)
    with mode(), pytest.raises(ValueError, match=r"^roi_pool: the batch index"):
        pyops.roi_pool(MAP, BOXES + 1, 2)


@pytest.mark.parametrize(
    ("raised", "expected"),
    [
        (MemoryError("std::bad_alloc"), torch.OutOfMemoryError),
        (RuntimeError("std::bad_alloc"), torch.OutOfMemoryError),
        (RuntimeError("roi_pool: an error of another kind"), RuntimeError),
    ],
)
def test_other_errors(monkeypatch, raised, expected):
    def fail(*args):
        raise raised

    monkeypatch.setattr(_roi_pool, "overload", fail)
    with pytest.raises(expected) as caught:
        pyops.roi_pool(MAP, BOXES, 2)
    assert caught.type is expected
