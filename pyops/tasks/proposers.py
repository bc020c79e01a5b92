"""The boxes that fast_rcnn and rcnn choose from."""

import collections
import functools
import os
from pathlib import Path

from torch import Tensor

from pyops import models
from pyops.data.coco import boxes_of, read_json, reading
from pyops.data.folders import listed_under
from pyops.data.images import read_photo

SEARCH = "selective_search"


def proposals_on(photo: Path, proposer: str) -> Tensor:
    """[N, 4], best first, by Selective Search or from a file of records."""
    if proposer == SEARCH:
        return _searched(photo, _stamp(photo))
    return listed_under(_listed(Path(proposer), _stamp(Path(proposer))), photo, Path(proposer))


def _stamp(path: Path) -> int:
    """Keeps a changed file from being answered out of the cache."""
    return path.stat().st_mtime_ns if path.exists() else 0


@functools.lru_cache(maxsize=20_000)
def _searched(photo: Path, stamp: int) -> Tensor:
    return models.create(SEARCH).predict([read_photo(photo)])[0]["boxes"]


@functools.lru_cache(maxsize=2)
def _listed(path: Path, stamp: int) -> dict[str, Tensor]:
    records, by_photo = read_json(path), collections.defaultdict(list)
    with reading(path, "a record"):
        for record in sorted(records, key=lambda record: -record.get("score", 0)):
            parts = Path(os.path.normpath(record["file_name"].replace("\\", "/"))).parts
            by_photo[Path(*[part for part in parts if part != ".."]).as_posix()].append(record)
        return {name: boxes_of(own) for name, own in by_photo.items()}
