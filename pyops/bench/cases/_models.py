"""What the cases of whole models share: seeded weights, a photo and a patched copy."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import skimage.data
import torch
from PIL import Image
from torch import Tensor, nn

import pyops
from pyops.bench.case import STOCK, Agreement, Call, Case, Workload

T = TypeVar("T")
Size = tuple[int, int]

HD = (1080, 1920)

model_case = partial(Case, is_model=True, is_default=False)


def astronaut(size: Size) -> Image.Image:
    """Scikit-image's photo, resized to (height, width)."""
    return Image.fromarray(skimage.data.astronaut()).resize(size[::-1])


@torch.no_grad()
def calibrate(model: nn.Module, std_by_layer: Mapping[str, float], run: Call) -> None:
    """Makes random weights give outputs that spread, as a trained model's do.

    During `run`, which calls the model, batch norms take the statistics of their input. Each named
    layer that the model has is scaled until its output has the given standard deviation.
    """

    def standardise(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        factor = target_std[layer] / output.std()
        for parameter in layer.parameters():
            parameter.mul_(factor)
        return output * factor

    layers = dict(model.named_modules())
    target_std = {layers[name]: std for name, std in std_by_layer.items() if name in layers}
    hooks = [layer.register_forward_hook(standardise) for layer in target_std]
    model.eval()
    for layer in layers.values():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train().momentum = 1.0
    run()
    model.eval()
    for hook in hooks:
        hook.remove()


def patched_copy(stock: T, **options: Any) -> T:
    """Raises if `patch` swaps nothing, because the case would then time the stock model twice."""
    patched = copy.deepcopy(stock)
    if not (report := pyops.patch(patched, **options)).changed:
        raise RuntimeError(" ".join(repr(report).split()))
    return patched


def inference(
    stock: T, predict: Callable[[T], Any], compare: Callable[[Any, Any], Agreement]
) -> Workload:
    """`predict` without gradients, for `stock` and for a patched copy."""
    run = torch.no_grad()(predict)
    return Workload(
        partial(run, patched_copy(stock)), {STOCK: partial(run, stock)}, compare=compare
    )
