"""The files besides weights that a model is built from, such as a tokenizer's.

A checkpoint holds them, so that it opens without the folder or the hub that they came from.
"""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pyops.models.common.model import Model

#: The contents of a folder, by file name.
Files = dict[str, bytes]


def packed(model: Model) -> dict[str, Files]:
    """The model's files, by the option that loads them. Most models have none."""
    with tempfile.TemporaryDirectory() as root:
        model.save_configuration(Path(root))
        return {
            folder.name: {path.name: path.read_bytes() for path in sorted(folder.glob("*.*"))}
            for folder in Path(root).iterdir()
        }


def _is_plain_name(name: Any) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"\w[\w.-]*", name))


def is_valid(configuration: Any) -> bool:
    """Whether it is what `packed` gives, so that no name in it can lead out of a folder."""
    return isinstance(configuration, dict) and all(
        _is_plain_name(option)
        and isinstance(files, dict)
        and all(_is_plain_name(name) and isinstance(data, bytes) for name, data in files.items())
        for option, files in configuration.items()
    )


@contextlib.contextmanager
def unpacked(configuration: dict[str, Files]) -> Iterator[dict[str, Path]]:
    """A temporary folder for each option."""
    with contextlib.ExitStack() as stack:
        folders = {}
        for option, files in configuration.items():
            folders[option] = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            for name, data in files.items():
                (folders[option] / name).write_bytes(data)
        yield folders
