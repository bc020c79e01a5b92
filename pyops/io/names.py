"""Files that name classes, and may give their numbers or colours."""

import csv
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from pyops.io.classes import Colour, clean_name, loose_name
from pyops.io.text import read_json, read_lines, read_yaml, validated

SUFFIXES = (".txt", ".names", ".csv", ".tsv", ".json", ".yaml", ".yml")

_GAP = r"\s*[,;:=\s]\s*"
_COLOUR = rf"(?P<colour>#[0-9a-fA-F]{{6}}|[(\[]?\d{{1,3}}{_GAP}\d{{1,3}}{_GAP}\d{{1,3}}[)\]]?)"
_VALUE, _NAME = r"(?P<value>-?\d{1,9})", r"(?P<name>.+?)"
# The first of these that fits every line is taken. CVAT ends its lines with two more fields.
_LINE_FORMS = [
    re.compile(_GAP.join(fields) + end)
    for fields, end in [
        ((_VALUE, _NAME, _COLOUR), ""),
        ((_VALUE, _COLOUR, _NAME), ""),
        ((_NAME, _COLOUR), "(?::.*)?"),
        ((_COLOUR, _NAME), ""),
        ((_VALUE + r"\s*[,;:=\t]\s*" + _NAME,), ""),
        ((_NAME + r"\s*[,;:=\t]\s*" + _VALUE,), ""),
    ]
]
_NUMBERED_LINE = re.compile(rf"{_VALUE}[.)]?\s+{_NAME}")
_COLUMNS = {
    "name": ("name", "class name", "class names", "label name", "class", "label", "category"),
    "value": ("id", "value", "pixel value", "index", "class id", "label id", "number"),
    "colour": ("colour", "color", "rgb", "hex", "color rgb"),
    "red": ("r", "red"),
    "green": ("g", "green"),
    "blue": ("b", "blue"),
}

_Channel = Annotated[int, msgspec.Meta(ge=0, le=255)]


@dataclass(frozen=True)
class ClassName:
    name: str
    #: Its number in the labels, if the file says. Otherwise the order of the names does.
    value: int | None = None
    colour: Colour | None = None


def parse_colour(value: Any, place: str) -> Colour:
    """From "#ff8000", "255, 128, 0" or a list of three numbers."""
    if isinstance(value, str):
        if re.fullmatch(r"#?[0-9a-fA-F]{6}", value.strip()):
            value = list(bytes.fromhex(value.strip().removeprefix("#")))
        else:
            value = re.findall(r"[^\s,;:=()\[\]]+", value)
    if not value:
        raise ValueError(f"{place} has no colour. In YAML, #rrggbb needs quotes round it")
    try:
        return msgspec.convert(value, tuple[_Channel, _Channel, _Channel], strict=False)
    except msgspec.ValidationError:
        raise ValueError(
            f"{place}: colour must be #rrggbb or three numbers from 0 to 255, got {value!r}"
        ) from None


def _entry(fields: dict[str, Any], place: str) -> ClassName:
    name = clean_name(str(validated(fields.get("name"), str | int, f"{place}: name")))
    if not name:
        raise ValueError(f"{place}: the name is empty")
    value, colour = fields.get("value"), fields.get("colour")
    if {"red", "green", "blue"} <= fields.keys():
        colour = [fields["red"], fields["green"], fields["blue"]]
    return ClassName(
        name,
        None if value is None else validated(value, int, f"{place}: value"),
        None if colour is None else parse_colour(colour, place),
    )


def _known_columns(row: dict[str, Any]) -> dict[str, Any]:
    given = {loose_name(str(key)): value for key, value in row.items()}
    fields = {}
    for field, spellings in _COLUMNS.items():
        if spelling := next((spelling for spelling in spellings if spelling in given), None):
            fields[field] = given[spelling]
    return fields


def _header(lines: list[tuple[int, str]], path: Path) -> tuple[int, str, list[str]] | None:
    """Its place, delimiter and columns, if the file is a table. A title may be above it."""
    for place, (_, line) in enumerate(lines[:5]):
        delimiter = max("\t;,|", key=line.count)
        columns = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        known = _known_columns(dict.fromkeys(columns))
        if "name" in known and (len(known) > 1 or path.suffix.lower() in (".csv", ".tsv")):
            return place, delimiter, columns
    return None


def _from_table(lines: list[tuple[int, str]], path: Path) -> list[ClassName] | None:
    if not (header := _header(lines, path)):
        return None
    start, delimiter, columns = header
    names = []
    for number, line in lines[start + 1 :]:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        cells = [cell.strip() for cell in cells] + [""] * len(columns)
        if any(cells):
            fields = _known_columns(dict(zip(columns, cells, strict=False)))
            names.append(_entry(fields, f"{path}: line {number}"))
    return names


def _from_lines(lines: list[tuple[int, str]], path: Path) -> list[ClassName]:
    # "# " starts a comment. "#" alone may be a class, and "#ff0000" a colour.
    lines = [(number, line) for number, line in lines if not re.match(r"#\s+\S", line)]
    if (names := _from_table(lines, path)) is not None:
        return names
    if len(lines) == 1 and not any(form.fullmatch(lines[0][1]) for form in _LINE_FORMS):
        lines = [(lines[0][0], name.strip()) for name in lines[0][1].split(",")]
    rows = [{"name": line} for _, line in lines]
    for form in [*_LINE_FORMS, _NUMBERED_LINE]:
        matches = [match.groupdict() for _, line in lines if (match := form.fullmatch(line))]
        # "0 car" and "1 bus" are numbered, but "30 limit" and "50 limit" are names.
        if form is _NUMBERED_LINE and [row["value"] for row in matches[:1]] not in (["0"], ["1"]):
            continue
        if len(matches) == len(lines):
            rows = matches
            break
    else:
        _refuse_broken_table(lines, path)
    return [
        _entry(row | {"name": re.sub(r'^"(.*)"$', r"\1", row["name"])}, f"{path}: line {number}")
        for (number, _), row in zip(lines, rows, strict=True)
    ]


def _refuse_broken_table(lines: list[tuple[int, str]], path: Path) -> None:
    """If most lines have a colour or a number, the others must not turn them all into names."""
    for form in _LINE_FORMS:
        odd = [(number, line) for number, line in lines if not form.fullmatch(line)]
        if 2 * len(odd) < len(lines):
            raise ValueError(f"{path}: line {odd[0][0]}, {odd[0][1]!r}, is not like the others")


def names_in(content: Any, path: Path) -> list[ClassName]:
    """From JSON or YAML: a list, names by number, or numbers or colours by name."""
    if isinstance(content, dict):
        key = next(
            (k for k in ("names", "categories", "id2label", "classes") if k in content), None
        )
        content = content[key] if key else content
    if isinstance(content, list):
        rows = [_known_columns(own) if isinstance(own, dict) else {"name": own} for own in content]
    elif not isinstance(content, dict):
        raise ValueError(f"{path} must hold a list or a mapping of class names")
    elif all(re.fullmatch(_VALUE, key) for key in content):
        rows = [{"value": key, "name": name} for key, name in content.items()]
    elif all(re.fullmatch(_VALUE, str(value)) for value in content.values()):
        rows = [{"name": name, "value": value} for name, value in content.items()]
    else:
        rows = [{"name": name, "colour": colour} for name, colour in content.items()]
    return [_entry(row, f"{path}: entry {number}") for number, row in enumerate(rows, 1)]


def read_names(path: Path) -> list[ClassName]:
    suffix = path.suffix.lower()
    if suffix in (".json", ".yaml", ".yml"):
        names = names_in(read_json(path) if suffix == ".json" else read_yaml(path), path)
    else:
        names = _from_lines(read_lines(path), path)
    if not names:
        raise ValueError(f"{path} names no class")
    for field in "value", "colour":
        given = [getattr(own, field) for own in names]
        if None in given and set(given) != {None}:
            raise ValueError(f"{path}: {names[given.index(None)].name!r} has no {field}")
    first: dict[int | Colour, str] = {}
    for own in names:
        key = own.colour if own.value is None else own.value
        if key is not None and first.setdefault(key, own.name) != own.name:
            raise ValueError(f"{path}: {first[key]!r} and {own.name!r} are both given as {key}")
    return names


def parse_names(given: str | Sequence[str]) -> list[ClassName]:
    """From a file, from a list, or from text with commas between the names."""
    if isinstance(given, str) and is_names_file(given):
        return read_names(Path(given))
    texts = given.split(",") if isinstance(given, str) else given
    return [_entry({"name": text}, f"--class-names: entry {n}") for n, text in enumerate(texts, 1)]


def is_names_file(text: str) -> bool:
    """A bare word is a class's name, even if a file has that name too."""
    is_path = bool(re.search(r"[./\\]", text)) and os.path.isfile(text)
    return is_path or text.lower().endswith(SUFFIXES)
