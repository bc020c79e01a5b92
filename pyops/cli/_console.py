"""Where commands print. Markup is off, so that file names and messages come out as they are."""

import contextlib
from collections.abc import Iterator

import typer
from rich.console import Console

_PIPED_WIDTH = 110


def console(*, stderr: bool = False) -> Console:
    result = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not result.is_terminal:
        result.width = _PIPED_WIDTH
    return result


def print_line(text: str, *, stderr: bool = False) -> None:
    console(stderr=stderr).print(text, soft_wrap=True)


@contextlib.contextmanager
def user_errors() -> Iterator[None]:
    """Ends the command with one line, and no traceback, for what the user can put right."""
    try:
        yield
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print_line(f"error: {error}", stderr=True)
        raise typer.Exit(2) from None
