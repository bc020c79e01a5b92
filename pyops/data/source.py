"""Where a data set is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pyops.data import folders
from pyops.data.coco import CocoFile, Entry
from pyops.data.images import upright_size

T = TypeVar("T")


@dataclass(frozen=True)
class Source:
    #: A folder, or a pattern with one `*` in the file name.
    images: str
    #: The same for maps, or a COCO file.
    labels: str
    #: The photos to take, as START:STOP.
    items: str = ":"

    @property
    def is_coco(self) -> bool:
        return self.labels.lower().endswith(".json")

    def _chosen(self, everything: Sequence[T]) -> Sequence[T]:
        try:
            start, stop = [int(part) if part else None for part in self.items.split(":")]
        except ValueError:
            raise ValueError(
                f"items must be START:STOP, such as 0:24, got {self.items!r}"
            ) from None
        if not everything[start:stop]:
            raise ValueError(
                f"{self.labels} has {len(everything)} photos, and none in {self.items}"
            )
        return everything[start:stop]

    def pairs(self) -> Sequence[tuple[Path, Path]]:
        """Each photo and its map, which have one size."""
        if self.is_coco:
            raise ValueError(f"the labels must be a folder of maps, got {self.labels}")
        pairs = self._chosen(folders.pairs(Path(self.images), Path(self.labels)))
        for photo, labels in pairs:
            require_size(photo, upright_size(labels), labels)
        return pairs

    def coco(
        self, read: Callable[[Path], CocoFile] = CocoFile.read
    ) -> tuple[CocoFile, list[tuple[Path, Entry]]]:
        """The file, and each photo with its entry, which have one size."""
        if not self.is_coco:
            raise ValueError(f"the labels must be a COCO .json file, got {self.labels}")
        file = read(Path(self.labels))
        photos = [(Path(self.images, entry.name), entry) for entry in self._chosen(file.entries)]
        for photo, entry in photos:
            require_size(photo, entry.size, file.path)
        return file, photos


def require_size(photo: Path, size: tuple[int, int], labels: Path) -> None:
    if (own := upright_size(photo)) != size:
        turned = ". They seem to disagree on its EXIF rotation" if own == size[::-1] else ""
        raise ValueError(
            f"{photo} is {own[1]} x {own[0]} when upright, and {labels} is for "
            f"{size[1]} x {size[0]}{turned}"
        )
