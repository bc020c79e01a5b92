"""A model beside a patched copy of it."""

import copy

import torch

import pyops
from tests.helpers import Recorder


def stock_and_patched(model, **options):
    patched = copy.deepcopy(model)
    assert pyops.patch(patched, **options).changed
    return model, patched


def called_operators(function, *args, **kwargs):
    with Recorder() as recorder:
        function(*args, **kwargs)
    return {operator.name() for operator, _ in recorder.calls}


def assert_same_training(stock, patched, stock_loss, patched_loss):
    """Thirty steps give one falling loss curve. The losses take (model, step)."""
    curves = []
    for model, loss in (stock, stock_loss), (patched, patched_loss):
        torch.manual_seed(1)
        optimiser = torch.optim.SGD(model.train().parameters(), lr=0.002, momentum=0.5)
        curves.append([])
        for step in range(30):
            optimiser.zero_grad()
            value = loss(model, step)
            value.backward()
            optimiser.step()
            curves[-1].append(value.item())
    torch.testing.assert_close(curves[1], curves[0], rtol=1e-4, atol=0)
    assert sum(curves[0][-3:]) < sum(curves[0][:3])
