"""Compares your model with a patched copy of it: outputs, time and peak memory.

docs/guides/speed-up.md explains how to use it. It needs torchvision and Pillow.
"""

import runpy
import statistics
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import torchvision
import typer
from torch import Tensor

import pyops
from pyops.bench import measure
from pyops.bench.table import memory_text, time_text
from pyops.io.images import read_photo
from pyops.io.weights import read_state_dict
from pyops.models.engine.devices import select_device

#: What to give `pyops.patch`, and a function that runs it once and returns its outputs.
Job = tuple[Any, Callable[[], Any]]

DETECTORS = torchvision.models.list_models(torchvision.models.detection)


def torchvision_job(
    name: str, weights: Path | None, classes: int | None, photo: Tensor, device: torch.device
) -> Job:
    images = [photo.to(device)]
    # With few classes, an untrained detector's scores still pass its threshold.
    classes = classes or (None if weights else 3)
    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=classes)
    model.to(device)
    if weights:
        try:
            model.load_state_dict(read_state_dict(weights))
        except RuntimeError as error:
            reason = " ".join(str(error).split())[:300]
            raise ValueError(f"{weights} does not fit {name}. Check --classes. {reason}") from None
    else:
        # Without statistics for its batch norms, an untrained backbone gives every box one score.
        batch, _ = model.transform(images * 2)
        torch.optim.swa_utils.update_bn([batch.tensors], model.backbone)
    model.eval()
    return model, torch.no_grad()(lambda: model(images)[0])


def job_from_file(path: Path, device: torch.device) -> Job:
    build = runpy.run_path(str(path)).get("build")
    if build is None:
        raise ValueError(f"{path} has no function build(device)")
    return build(device)


def named_tensors(outputs: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors in any nesting of lists, tuples and dicts."""
    if isinstance(outputs, Tensor):
        yield name or "output", outputs.detach()
    elif isinstance(outputs, Mapping | list | tuple):
        for key, value in outputs.items() if isinstance(outputs, Mapping) else enumerate(outputs):
            yield from named_tensors(value, f"{name}.{key}" if name else str(key))


def agreement(stock: Tensor, patched: Tensor | None) -> str:
    if patched is None or patched.shape != stock.shape:
        return "the patched model's has another shape"
    if stock.numel() == 0:
        return "empty in both"
    differing = int((~torch.isclose(patched, stock, 1e-3, 1e-3, equal_nan=True)).count_nonzero())
    return f"{differing:,} of {stock.numel():,} values differ" if differing else "equal to rounding"


def print_agreement(stock_outputs: Any, patched_outputs: Any) -> None:
    stock, patched = dict(named_tensors(stock_outputs)), dict(named_tensors(patched_outputs))
    if not stock:
        print("No outputs were compared, because the model returned no tensors.")
    for name, tensor in stock.items():
        print(f"{name} {list(tensor.shape)}: {agreement(tensor, patched.get(name))}")


def compare(build: Callable[[], Job], device: torch.device, seconds: float) -> None:
    """Builds the model twice from one seed, and patches the second."""
    runs = {}
    for name in "stock", "patched":
        torch.manual_seed(0)
        model, runs[name] = build()
    report = pyops.patch(model)
    print(report, end="\n\n")
    if not report.changed:
        return

    outputs, peak_bytes = {}, {}
    for name, run in runs.items():
        torch.manual_seed(0)  # For dropout and sampling.
        outputs[name] = run()
        peak_bytes[name] = measure.steady_peak_bytes(run, device)
    print_agreement(outputs.pop("stock"), outputs.pop("patched"))

    print(f"\n{device!s:8}{'median':>10}{'peak memory':>14}")
    medians = {}
    for name, timings in measure.times(runs, device, seconds, latency=True).items():
        medians[name] = statistics.median(timing.seconds for timing in timings)
        print(f"{name:8}{time_text(medians[name]):>10}{memory_text(peak_bytes[name]):>14}")
    print(f"The patched model is {medians['stock'] / medians['patched']:.2f} times as fast.")


def main(
    model: Annotated[
        str, typer.Argument(help="A detector of torchvision, or a .py file with build(device).")
    ] = "fasterrcnn_mobilenet_v3_large_fpn",
    weights: Annotated[
        Path | None, typer.Option(help="That detector's checkpoint. By default, random weights.")
    ] = None,
    classes: Annotated[
        int | None, typer.Option(min=2, help="Its num_classes, which counts the background.")
    ] = None,
    image: Annotated[Path | None, typer.Option(help="A photo for it. By default, noise.")] = None,
    device: Annotated[str | None, typer.Option(help="By default, a GPU if there is one.")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to time each model.")] = 2,
) -> None:
    """Compare a model with a patched copy of it."""
    chosen_device = select_device(device)
    if model in DETECTORS:
        torch.manual_seed(0)
        photo = read_photo(image) if image else torch.rand(3, 480, 640)
        build = partial(torchvision_job, model, weights, classes, photo, chosen_device)
    elif not Path(model).is_file():
        raise ValueError(f"{model} is neither a file nor one of {', '.join(DETECTORS)}")
    elif weights or classes or image:
        raise ValueError(f"--weights, --classes and --image have no effect on {model}")
    else:
        build = partial(job_from_file, Path(model), chosen_device)
    compare(build, chosen_device, seconds)


if __name__ == "__main__":
    try:
        typer.run(main)
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None
