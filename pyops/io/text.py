"""Text, JSON and YAML files, and checking what they hold against a schema."""

import contextlib
import json
from pathlib import Path
from typing import Any

import msgspec

from pyops._collector import collector_paused
from pyops._extras import require


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"{path} could not be read: {error.strerror}") from None


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The number and the stripped text of each line that is not blank."""
    try:
        text = read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not text in UTF-8: {error}. Save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} is not text in UTF-8: it has zero bytes. Save it as UTF-8")
    lines = enumerate(map(str.strip, text.splitlines()), 1)
    return [(number, line) for number, line in lines if line]


def read_json(path: Path) -> Any:
    content = read_bytes(path)
    with collector_paused():
        with contextlib.suppress(ValueError, RecursionError):
            return msgspec.json.decode(content)
        # Python's parser is slower. It takes the NaN that Python writes, so that a check can name
        # the record, and its errors give the line.
        try:
            return json.loads(content)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not JSON in UTF-8 or UTF-16: {error}") from None


def read_yaml(path: Path) -> Any:
    """Every value is text, so a class called "no" or "010" keeps its name."""
    require("models", "yaml")
    import yaml

    try:
        return yaml.load(read_bytes(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not YAML: {' '.join(str(error).split())}") from None


def explain(error: msgspec.ValidationError) -> str:
    """The place first, as in "images[3].id: expected `int | str`, got `null`"."""
    cause, _, place = str(error).partition(" - at ")
    cause = cause[0].lower() + cause[1:]
    place = place.replace("`", "").replace("$.", "").replace("$", "")
    return f"{place}: {cause}" if place else cause


def validated(content: Any, schema: Any, source: Path | str) -> Any:
    """`content` as an instance of `schema`. Numbers may be written as text, and 3 as 3.0."""
    try:
        return msgspec.convert(content, schema, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"{source}: {explain(error)}") from None
