"""The `pyops` command."""

from typing import Annotated

import typer

import pyops
from pyops.cli.bench import bench
from pyops.cli.evaluate import evaluate
from pyops.cli.info import info
from pyops.cli.predict import predict
from pyops.cli.train import train

app = typer.Typer(
    help="Fast, deterministic kernels for detection and segmentation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"pyops {pyops.__version__}")
        raise typer.Exit


@app.callback()
def _options_of_pyops(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


app.command()(info)
app.command()(bench)
app.command()(train)
app.command()(predict)
app.command("eval")(evaluate)


def main() -> None:
    app(prog_name="pyops")
