"""Times a detector's ops beside their peers, at the sizes that your own model uses.

docs/guides/benchmark.md explains how to use it. It needs the `bench` extra, and saves the same
files as `pyops bench`. To time another op, add one of the workloads in pyops/bench/cases/.
"""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import rich
import torch
import typer

from pyops.bench import allocator
from pyops.models.engine.devices import select_device


def main(
    size: Annotated[
        tuple[int, int], typer.Option(min=64, help="The height and width of the model's input.")
    ] = (512, 672),
    batch_size: Annotated[int, typer.Option(min=1)] = 2,
    channels: Annotated[int, typer.Option(min=1, help="Of the feature pyramid.")] = 256,
    proposals: Annotated[int, typer.Option(min=1, help="Boxes pooled for each image.")] = 256,
    candidates: Annotated[int, typer.Option(min=1, help="Boxes that reach NMS.")] = 3000,
    classes: Annotated[int, typer.Option(min=1, help="Of those boxes.")] = 80,
    masks: Annotated[int, typer.Option(min=1, help="Masks pasted into an image.")] = 100,
    dtype: Annotated[
        Literal["float32", "float16", "bfloat16"], typer.Option(help="Of features and masks.")
    ] = "float32",
    channels_last: Annotated[bool, typer.Option(help="The features' layout.")] = False,
    device: Annotated[str | None, typer.Option(help="By default, a GPU if there is one.")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to time each call.")] = 0.3,
    output: Annotated[Path, typer.Option(help="The folder for the results.")] = Path("results"),
) -> None:
    """Time RoIAlign, NMS and mask pasting at your detector's sizes."""
    allocator.give_torch_huge_pages()  # Before any import that makes a tensor.
    from pyops.bench import results, table
    from pyops.bench.case import Case
    from pyops.bench.cases import nms, paste_masks, roi_align
    from pyops.bench.style import Style

    layout = "channels_last" if channels_last else "contiguous"
    pixels = f"{size[0]}x{size[1]}"
    cases = [
        Case(
            "multiscale_roi_align",
            f"forward and backward, {batch_size} images of {pixels} with {proposals} boxes each, "
            f"{channels} channels, {dtype}, {layout}",
            partial(
                roi_align.pyramid,
                style=Style(getattr(torch, dtype), layout, passes="both"),
                count=batch_size * proposals,
                shape=(batch_size, channels, *size),
                clustered=True,
            ),
        ),
        Case(
            "batched_nms",
            f"{candidates} boxes of {classes} classes",
            partial(nms.suppression, count=candidates, classes=classes, clustered=True),
        ),
        Case(
            "paste_masks",
            f"{masks} masks into {pixels}, {dtype}",
            partial(
                paste_masks.paste,
                style=Style(getattr(torch, dtype)),
                count=masks,
                size=size,
                plain_peer=False,
            ),
        ),
    ]

    output.mkdir(parents=True, exist_ok=True)
    run = results.start(select_device(device), [case.name for case in cases], seconds)
    for case in cases:
        results.add(run, case, seconds)
    rich.print(table.render(run))
    print("Saved", *results.save(run, output))
    if not results.all_agree(run):
        raise typer.Exit(1)


if __name__ == "__main__":
    try:
        typer.run(main)
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None
