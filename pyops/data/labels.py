"""Each pixel's label, from a map or from COCO's outlines."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from pyops.data.coco import Entry, mask_of, name_of, reading
from pyops.data.images import read_values
from pyops.data.source import Source

#: The label of a pixel that is in no outline. A category's id can be 0.
BACKGROUND = -1


@dataclass(frozen=True)
class Labelled:
    photo: Path
    #: The map, or the COCO file that `entry` is from.
    labels: Path
    entry: Entry | None = None

    def read(self) -> tuple[Tensor, Tensor | None]:
        """[H, W] labels, and from a COCO file also each pixel's object, counted from 1."""
        if self.entry is None:
            values = read_values(self.labels)
            if values.is_floating_point() and (values != values.long()).any():
                raise ValueError(f"{self.labels} has labels that are not whole numbers")
            return values.long(), None
        objects = torch.zeros(self.entry.size, dtype=torch.int64)
        smallest = torch.full(self.entry.size, objects.numel() + 1)
        for number, annotation in enumerate(self.entry.annotations, 1):
            with reading(self.labels, f"an annotation of {self.entry.name}"):
                mask = mask_of(annotation, self.entry.size)
            on_top = mask & (smallest > (area := mask.sum()))  # A tie is in front of its wearer.
            objects[on_top], smallest[on_top] = number, area
        categories = [BACKGROUND, *[int(own["category_id"]) for own in self.entry.annotations]]
        return torch.tensor(categories)[objects], objects


def labelled_photos(source: Source) -> tuple[list[Labelled], dict[int, str] | None]:
    """With each label's name, if the source has them."""
    if not source.is_coco:
        return [Labelled(*pair) for pair in source.pairs()], None
    file, photos = source.coco()
    names = {key: name_of(own) for key, own in sorted(file.categories.items())}
    items = [Labelled(photo, file.path, entry) for photo, entry in photos]
    return items, {BACKGROUND: "background", **names}
