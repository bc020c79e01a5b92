from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from pyops import models
from pyops.cli import _options
from pyops.cli._console import print_line, user_errors
from pyops.cli._dataset import with_dataset_options


@with_dataset_options
def train(
    context: typer.Context,
    dataset: dict[str, Any],
    model: Annotated[str | None, typer.Argument(help=", ".join(models.available()))] = None,
    val_images: Annotated[
        Path | None, typer.Option(help="Photos to validate on. The best checkpoint is then kept.")
    ] = None,
    val_labels: Annotated[Path | None, typer.Option(help="Their labels.")] = None,
    val_items: Annotated[
        str | None,
        typer.Option(help="The photos to validate on, as START:STOP. Alone, it is of --images."),
    ] = None,
    val_proposals: Annotated[
        str | None, typer.Option(help="For fast_rcnn: as --proposals.")
    ] = None,
    validate_every: Annotated[
        int | None,
        typer.Option(min=1, help="Steps between validations. By default, a tenth of all."),
    ] = None,
    init: Annotated[
        Path | None, typer.Option(help="An earlier run or checkpoint, whose weights to start from.")
    ] = None,
    augment: Annotated[
        bool, typer.Option(help="For detectors and clip: vary the examples at random.")
    ] = True,
    model_options: _options.Settings = None,
    steps: Annotated[int, typer.Option(min=1)] = 1000,
    batch_size: Annotated[
        int | None,
        typer.Option(min=1, help="Over all devices together. By default 8, and 64 for clip."),
    ] = None,
    crop: Annotated[
        int | None,
        typer.Option(min=64, max=4096, help="An example's longer side, a multiple of 32."),
    ] = None,
    learning_rate: Annotated[
        float | None,
        typer.Option(min=0, help="AdamW's, at its peak. By default 0.002, and less for clip."),
    ] = None,
    freeze_norm: Annotated[
        bool, typer.Option("--freeze-norm", help="Keep batch normalisation's statistics.")
    ] = False,
    precision: Literal["32-true", "bf16-mixed", "16-mixed"] = "32-true",
    seed: Annotated[int, typer.Option(min=0, max=2**32)] = 0,
    output: _options.Output = Path("runs"),
    prepare_only: Annotated[
        bool, typer.Option("--prepare-only", help="Make the run's folder, and stop.")
    ] = False,
    resume: Annotated[Path | None, typer.Option(help="A run's folder, to go on with.")] = None,
    device: _options.Device = None,
    devices: Annotated[int, typer.Option(min=1, help="GPUs or processes on each machine.")] = 1,
    nodes: Annotated[int, typer.Option(min=1, help="Machines.")] = 1,
    workers: Annotated[int, typer.Option(min=0, help="Processes that load examples.")] = 0,
    save_every: Annotated[int, typer.Option(min=1, help="Steps between checkpoints.")] = 100,
) -> None:
    """Train a reference model on your own photos and labels."""
    with user_errors():
        models.train(**_options.given(context) | dataset, log=print_line)
