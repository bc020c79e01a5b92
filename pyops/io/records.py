"""Lists of JSON records that are kept on disk, so that their length costs next to no memory."""

import json
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pyops.io import writing


class RecordFile(Sequence[dict[str, Any]]):
    """The records of a file with one on each line. Each is read when it is asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        #: Where each record starts.
        self.offsets = array("q")

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        with self.path.open("rb") as file:
            file.seek(self.offsets[index])
            return json.loads(file.readline().rstrip(b",\n"))

    def __repr__(self) -> str:
        return f"<{len(self)} records in {self.path}>"


class Journal(RecordFile):
    """A new JSON Lines file. Each record is in it at once, so it outlasts a killed process."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.path.touch(exist_ok=False)

    def append(self, record: dict[str, Any]) -> None:
        with self.path.open("ab") as file:
            offset = file.tell()
            file.write(json.dumps(record).encode() + b"\n")
        self.offsets.append(offset)


def write_records(path: Path, records: Iterable[dict[str, Any]]) -> RecordFile:
    """A new file with one JSON list."""
    written = RecordFile(path)
    with writing.creating(path) as file:
        file.write(b"[")
        for record in records:
            file.write(b",\n" if written else b"\n")
            written.offsets.append(file.tell())
            file.write(json.dumps(record).encode())
        file.write(b"\n]\n")
    return written
