"""The options with which a labelled dataset is opened."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from pyops.data.source import Source

#: The value of `proposals` that stands for no file.
SELECTIVE_SEARCH = "selective_search"


@dataclass(frozen=True)
class DatasetOptions:
    """Each field is a keyword of `train` and `evaluate`. A run's recipe saves them as JSON."""

    #: A folder, or a pattern with one `*` in the file name.
    images: str
    #: The same for maps, or a COCO file.
    labels: str
    #: The photos to take, as START:STOP.
    items: str = ":"
    class_names: Sequence[str] = ()
    #: The labels that are no class. With None, the maps decide whether 255 is one.
    ignore_label: Sequence[int] | None = None
    proposals: str | None = None
    depths: str | None = None

    def __post_init__(self) -> None:
        """Makes paths absolute, so that a run can be resumed from any folder."""
        for name in "images", "labels", "proposals", "depths":
            if (path := getattr(self, name)) not in (None, SELECTIVE_SEARCH):
                object.__setattr__(self, name, os.path.abspath(path))

    @property
    def source(self) -> Source:
        return Source(self.images, self.labels, self.items)
