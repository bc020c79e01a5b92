"""Photos with the objects that a COCO file has on them."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from pyops.data import panoptic
from pyops.data.coco import CocoFile, Entry, Record, mask_of, reading
from pyops.data.source import Source


@dataclass(frozen=True)
class Scene:
    photo: Path
    file: CocoFile
    entry: Entry

    @classmethod
    def all_of(cls, source: Source) -> list[Self]:
        file, photos = source.coco(cls.read_file)
        return [cls(photo, file, entry) for photo, entry in photos]

    @staticmethod
    def read_file(path: Path) -> CocoFile:
        return CocoFile.read(path)

    def reading(self) -> AbstractContextManager[None]:
        return reading(self.file.path, f"an annotation of {self.entry.name}")

    def masks(self, annotations: Sequence[Record]) -> Iterator[Tensor]:
        return (mask_of(annotation, self.entry.size) for annotation in annotations)


class PanopticScene(Scene):
    """Its annotations are the segments of COCO's panoptic format."""

    @staticmethod
    def read_file(path: Path) -> CocoFile:
        return panoptic.read_as_objects(path)

    def ids(self) -> Tensor:
        """Each pixel's segment id."""
        if not self.entry.annotations:
            return torch.zeros(self.entry.size, dtype=torch.int64)
        ids = panoptic.read_ids(path := self.entry.annotations[0]["map"])
        if ids.shape != self.entry.size:
            raise ValueError(f"{path} must have the size of {self.photo}")
        return ids
