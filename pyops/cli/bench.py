import tempfile
import traceback
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

from pyops._extras import require
from pyops._libraries import CUDA_PROBLEM
from pyops.bench import allocator
from pyops.cli import _options
from pyops.cli._console import console, user_errors
from pyops.models.engine.devices import select_device

_SEEDS = range(5)
_SHARING = "To share this run, send {} alone. It holds no path, host name or user name."


def bench(
    only: Annotated[
        list[str] | None,
        typer.Option(help="Run only the cases whose name contains this. May be repeated."),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Add the other sizes, layouts and types, and every model.")
    ] = False,
    models: Annotated[
        bool, typer.Option("--models", help="Time whole models, and no ops.")
    ] = False,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Time seeded cases of every size, type and layout.")
    ] = False,
    seed: Annotated[
        list[int] | None,
        typer.Option(help="Which cases a sweep draws. May be repeated. By default, 0 to 4."),
    ] = None,
    draws: Annotated[
        int, typer.Option(min=1, max=1000, help="A sweep's cases for each op and seed.")
    ] = 3,
    labels: Annotated[
        Path | None,
        typer.Option(help="A folder of label maps for a sweep. By default, generated ones."),
    ] = None,
    device: _options.Device = None,
    threads: Annotated[
        int | None, typer.Option(min=1, max=1024, help="CPU threads, for pyops and every peer.")
    ] = None,
    image: Annotated[
        Path | None, typer.Option(help="A photo for Mask R-CNN. By default, scikit-image's.")
    ] = None,
    weights: Annotated[
        Path | None,
        typer.Option(help="A maskrcnn_resnet50_fpn or _v2 checkpoint. By default, seeded weights."),
    ] = None,
    seconds: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=600,
            help="Time each contender for this long, and at least six times: 0.3, or 0.1 in a "
            "sweep.",
        ),
    ] = None,
    output: Annotated[Path, typer.Option(help="The folder for the JSON file and chart.")] = Path(
        "results"
    ),
) -> None:
    """Time each op beside its peers, and a stock Mask R-CNN beside a patched one.

    Exits with 1 if any results disagree, or if a case fails.
    """
    allocator.give_torch_huge_pages()  # Before any import that makes a tensor.
    seeds = list(dict.fromkeys(seed or _SEEDS))
    # Whatever the user can get wrong is found before anything is timed.
    with user_errors():
        require("bench", "torchvision", "matplotlib", "skimage")
        from pyops.bench import cases, results, table
        from pyops.bench.draws import drawn_cases

        chosen_device = select_device(device)
        if sweep and (models or everything):
            raise ValueError("--sweep draws its own cases, and cannot go with --models or --all")
        if sweep:
            chosen = cases.named(drawn_cases(seeds, draws, labels), only)
        else:
            chosen = cases.select(only, image, weights)
        if models:
            chosen = [case for case in chosen if case.is_model]
        elif not (only or everything):
            chosen = [case for case in chosen if case.is_default]
        if not chosen:
            raise ValueError(f"no model's name contains any of {only}")
        output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output).close()
    if threads:
        torch.set_num_threads(threads)

    if seconds is None:
        seconds = 0.1 if sweep else 0.3
    run = results.start(chosen_device, [case.name for case in chosen], seconds)
    run |= {"seeds": seeds} if sweep else {}
    status = console(stderr=True)
    if device is None and CUDA_PROBLEM and torch.cuda.is_available():
        status.print(f"Timing the CPU and not the GPU, because {CUDA_PROBLEM}.", soft_wrap=True)
    columns = SpinnerColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"
    try:
        with Progress(
            *columns, console=status, transient=True, disable=not status.is_terminal
        ) as progress:
            task = progress.add_task("", total=len(chosen))
            for index, case in enumerate(chosen):
                progress.update(task, description=case.name, completed=index, refresh=True)
                if not status.is_terminal:
                    status.print(f"{index + 1}/{len(chosen)} {case.name}")
                try:
                    results.add(run, case, seconds)
                except Exception:  # Such as too little memory. The run has it, and goes on.
                    status.print(traceback.format_exc(), soft_wrap=True)
    finally:  # An interrupted run keeps the cases that it finished.
        if run["cases"] or run["errors"]:
            paths = results.save(run, output)
            console().print(table.render(run))
            console().print("Saved", *map(str, paths), soft_wrap=True)
            console().print(_SHARING.format(paths[0].name), soft_wrap=True)
    if not (run["cases"] or run["errors"]):
        status.print(*table.missing_cases(run), sep="\n", soft_wrap=True)
        raise typer.Exit(2)
    if run["errors"] or not results.all_agree(run):
        raise typer.Exit(1)
