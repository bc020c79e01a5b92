"""The `pyops` command."""

import typer

from pyops.cli.bench import bench
from pyops.cli.info import info

app = typer.Typer(
    help="Fast, deterministic kernels for detection and segmentation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(info)
app.command()(bench)


def main() -> None:
    app(prog_name="pyops")
