"""Writing files so that none is overwritten, and none is left half written."""

import contextlib
import itertools
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

#: The ending of a file or folder that is still being written.
PARTIAL = ".partial"
#: A hidden file that marks a folder as ours, so that its pictures are not taken for photos.
OUTPUT_MARKER = ".pyops-output"


def partial_beside(path: Path) -> Path:
    """A hidden, unique name under which `path` can be prepared."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")


def _taken(path: Path) -> ValueError:
    return ValueError(f"{path} is there already. Give a new name")


def require_new(path: Path) -> None:
    """Fails before long work whose result `creating` would refuse to write."""
    if os.path.lexists(path):
        raise _taken(path)


@contextlib.contextmanager
def _writing(path: Path, *, exist_ok: bool) -> Iterator[IO[bytes]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_beside(path)
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not exist_ok:
            try:
                path.touch(exist_ok=False)  # Claims the name, also against other processes.
            except FileExistsError:
                raise _taken(path) from None
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def creating(path: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    """A new file, which gets its name only when it is whole. If the name is taken, this raises.

    Give libraries the open file and not the path, to which some of them add an ending.
    """
    require_new(path)
    return _writing(path, exist_ok=False)


def replacing(path: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    """For a file of our own that is updated, such as a checkpoint.

    Whenever the process dies, `path` has either all of its old content or all of the new.
    """
    return _writing(path, exist_ok=True)


def numbered(folder: Path, name: str) -> Iterator[Path]:
    """Those of name-1, name-2 and so on that are not taken."""
    paths = (folder / f"{name}-{number}" for number in itertools.count(1))
    return (path for path in paths if not os.path.lexists(path))


def mark_as_output(folder: Path) -> None:
    (folder / OUTPUT_MARKER).touch()


def new_folder(parent: Path, name: str) -> Path:
    """Makes the first of `numbered` that no other process takes, and marks it as output."""
    parent.mkdir(parents=True, exist_ok=True)
    candidates = numbered(parent, name)
    while True:
        folder = next(candidates)
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            mark_as_output(folder)
            return folder
