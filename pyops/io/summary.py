"""What was found in a set of labels, and what was left out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from rich.cells import cell_len, set_cell_size

T = TypeVar("T")


@dataclass(frozen=True)
class ClassCount:
    name: str
    #: Its id, value or colour in the labels, or "" if they do not have it.
    stored_as: str
    #: In the summary's unit.
    count: int
    #: The photos that have any.
    photos: int


@dataclass(frozen=True)
class LeftOut:
    #: The class, if it is of one.
    name: str
    count: int
    #: A plural, such as "objects", "pixels" or "photos".
    unit: str
    reason: str

    def __str__(self) -> str:
        of_class = f" of {self.name}" if self.name else ""
        return f"{counted(self.count, self.unit)}{of_class}: {self.reason}"


def counted(count: int, plural: str) -> str:
    return f"{count:,} {plural.removesuffix('s') if count == 1 else plural}"


def _table(rows: list[tuple[str, str, str, str]]) -> list[str]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return [
        f"  {set_cell_size(name, widths[0])}  {set_cell_size(stored_as, widths[1])}"
        f"  {count:>{widths[2]}}  {photos:>{widths[3]}}"
        for name, stored_as, count, photos in rows
    ]


@dataclass(frozen=True)
class Summary:
    """`str` gives the text that the commands print."""

    labels: str
    format: str
    photos: int
    #: What `classes` count: "objects", "segments" or "pixels".
    unit: str
    #: All of the model's classes, including those that the labels never use.
    classes: list[ClassCount]
    left_out: Sequence[LeftOut] = ()
    #: What was assumed, or looks odd, in sentences.
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        lines = [f"{self.labels}: {self.format}, {counted(self.photos, 'photos')}"]
        rows = [
            (own.name, own.stored_as, f"{own.count:,}", f"{own.photos:,}")
            for own in self.classes
            if own.count
        ]
        if rows:
            lines += _table([("class", "stored as", self.unit, "photos"), *rows])
        if absent := [own.name for own in self.classes if not own.count]:
            lines.append(f"  No {self.unit} of: {', '.join(absent)}")
        lines += [f"  Left out: {left_out}" for left_out in self.left_out]
        return "\n".join(lines + [f"  {note}." for note in self.notes])


class Samples(list[T]):
    """What a model is trained or scored on, with the summary of the labels that it came from."""

    def __init__(self, samples: Iterable[T], summary: Summary) -> None:
        super().__init__(samples)
        self.summary = summary
