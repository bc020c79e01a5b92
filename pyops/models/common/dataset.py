"""The options with which a labelled dataset is opened."""

import os
from dataclasses import dataclass

from pyops.io.source import Source

#: The value of `proposals` that stands for no file.
SELECTIVE_SEARCH = "selective_search"
#: The options of the tasks whose labels may be maps, and of those whose labels may be objects too.
MAP_OPTIONS = "class_names", "ignore_label", "mask_threshold"
OBJECT_OPTIONS = *MAP_OPTIONS, "crowds"


@dataclass(frozen=True)
class DatasetOptions(Source):
    """Each field is a keyword of `train` and `evaluate`. A run's recipe saves them as JSON."""

    proposals: str | None = None
    depths: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "proposals", "depths":
            if (path := getattr(self, name)) not in (None, SELECTIVE_SEARCH):
                object.__setattr__(self, name, os.path.abspath(path))
