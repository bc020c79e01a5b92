"""Showing how far a long loop is: by a bar on a terminal, and by plain lines in a file."""

import datetime
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Self, TypeVar

import rich.console
import rich.progress

T = TypeVar("T")
#: Takes one line of text for the user.
Log = Callable[[str], None]
_SECONDS_BETWEEN_LINES = 30


def print_now(line: str) -> None:
    print(line, flush=True)


def print_to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class Progress:
    """Counts from `done` to `total`. Without a terminal, `log` gets a line twice a minute."""

    def __init__(self, unit: str, total: int, log: Log, done: int = 0) -> None:
        self.unit, self.total, self.log, self.first = unit, total, log, done
        self.start = self.last_line = time.monotonic()
        console = rich.console.Console(stderr=True)
        self.has_bar = console.is_terminal and sys.stdout.isatty()
        self.bar = rich.progress.Progress(console=console, transient=True)
        self.task = self.bar.add_task("", total=total, completed=done)

    def show(self) -> None:
        if self.has_bar:
            self.bar.start()

    def hide(self) -> None:
        if self.has_bar:
            self.bar.stop()

    def __enter__(self) -> Self:
        self.show()
        return self

    def __exit__(self, *error: object) -> None:
        self.hide()

    def update(self, done: int, detail: str = "", *, force_line: bool = False) -> None:
        text, now = f"{self.unit} {done}/{self.total}  {detail}".strip(), time.monotonic()
        self.bar.update(self.task, completed=done, description=text)
        if not self.has_bar and (force_line or now - self.last_line >= _SECONDS_BETWEEN_LINES):
            seconds_left = (now - self.start) / (done - self.first) * (self.total - done)
            self.log(f"{text}  {datetime.timedelta(seconds=round(seconds_left))} left")
            self.last_line = now


def track(items: Sequence[T]) -> Iterator[T]:
    with Progress("item", len(items), print_to_stderr) as progress:
        for done, item in enumerate(items, 1):
            yield item
            progress.update(done)
