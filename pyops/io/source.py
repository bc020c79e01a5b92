"""Where a dataset is, and pairing its photos with their labels."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from pyops.io import folders
from pyops.io.classes import first_few
from pyops.io.dataset import Dataset, Format, Image
from pyops.io.images import Photo, Size, read_header
from pyops.io.names import ClassName, is_names_file, parse_names
from pyops.io.summary import LeftOut

T = TypeVar("T")
#: Whether labels are for a photo as its EXIF tag turns it, or as it is stored.
Exif = Literal["apply", "ignore"]
#: Whether an annotation with iscrowd is one object, or a region that is neither learnt nor scored.
Crowds = Literal["objects", "ignore"]

_SUFFIXES: dict[Format, Sequence[str]] = {
    "YOLO": (".txt",),
    "Pascal VOC": (".xml",),
    "label maps": folders.IMAGE_SUFFIXES,
}
# Text files that tools keep among YOLO's labels.
_NOT_LABELS = ("classes", "readme", "train", "val", "valid", "test")


@dataclass(frozen=True)
class Source:
    #: A folder, or a pattern with one `*` in the file name.
    images: str
    #: The same for files of labels, or a COCO file, or YOLO's data.yaml.
    labels: str
    #: The photos to take, as START:STOP.
    items: str = ":"
    #: The names, or the path of a file of them.
    class_names: Sequence[str] | str = ()
    #: Values, names or colours that are no class. With None, the maps decide whether 255 is one.
    ignore_label: Sequence[int | str] | None = None
    #: With None, a photo whose size leaves it open is asked about.
    exif: Exif | None = None
    #: With None, masks that may not be real crowds are asked about.
    crowds: Crowds | None = None
    #: Makes maps binary: values from this one up are the object.
    mask_threshold: int | None = None

    def __post_init__(self) -> None:
        """Makes paths absolute, so that a run can be resumed from any folder."""
        for name in "images", "labels":
            object.__setattr__(self, name, os.path.abspath(getattr(self, name)))
        names = self.class_names
        if isinstance(names, os.PathLike) or (isinstance(names, str) and is_names_file(names)):
            object.__setattr__(self, "class_names", os.path.abspath(names))
        if isinstance(self.ignore_label, int | str):
            object.__setattr__(self, "ignore_label", [self.ignore_label])
        require_choice("exif", self.exif, "apply", "ignore")
        require_choice("crowds", self.crowds, "objects", "ignore")

    @property
    def is_coco(self) -> bool:
        return self.labels.lower().endswith(".json")

    @property
    def names_file(self) -> Path | None:
        names = self.class_names
        return Path(names) if isinstance(names, str) and is_names_file(names) else None

    def names(self) -> list[ClassName]:
        return parse_names(self.class_names) if self.class_names else []


def require_choice(option: str, value: str | None, *choices: str) -> None:
    if value not in (None, *choices):
        raise ValueError(f"--{option} must be {' or '.join(choices)}, got {value!r}")


def chosen_items(everything: Sequence[T], items: str, labels: Path | str) -> list[T]:
    try:
        start, stop = [int(part) if part else None for part in items.split(":")]
    except ValueError:
        raise ValueError(f"items must be START:STOP, such as 0:24, got {items!r}") from None
    if not everything[start:stop]:
        raise ValueError(f"{labels} has {len(everything)} photos, and none in {items}")
    return list(everything[start:stop])


def with_items(dataset: Dataset, items: str) -> Dataset:
    images = chosen_items(dataset.images, items, dataset.path)
    if len(images) == len(dataset.images):
        return dataset
    others = LeftOut("", len(dataset.images) - len(images), "photos", f"not in the range {items}")
    return dataclasses.replace(dataset, images=images, left_out=[*dataset.left_out, others])


def oriented(
    path: Path, size: Size | None, labels: Path, exif: Exif | None, *, shares_tag: bool = False
) -> tuple[Photo, Size]:
    """A photo the way up that its labels take it, and its size that way.

    `size` is what the labels say. With `shares_tag` they are a map with the photo's EXIF tag.
    """
    header = read_header(path)
    own = header.stored_size if exif == "ignore" else header.upright_size
    if size and size != own:
        state, hint = "as stored" if exif == "ignore" else "when upright", ""
        if size == own[::-1] and header.orientation >= 5:
            other = "apply" if exif == "ignore" else "ignore"
            hint = f". They seem to disagree on its EXIF rotation. If so, give --exif {other}"
        raise ValueError(
            f"{path} is {own[1]} x {own[0]} {state}, and {labels} is for "
            f"{size[1]} x {size[0]}{hint}"
        )
    is_settled = shares_tag or (size and header.upright_size != header.stored_size)
    if header.orientation != 1 and not exif and not is_settled:
        raise ValueError(
            f"{path} has the EXIF orientation {header.orientation}, so viewers turn or mirror it, "
            f"and {labels} could be for either way. Give --exif apply if it was labelled as "
            "viewers show it, or --exif ignore if as it is stored"
        )
    return Photo(path, exif != "ignore"), own


def oriented_by_map(photo: Path, map_file: Path, exif: Exif | None) -> tuple[Photo, Size]:
    header = read_header(map_file)
    size = header.stored_size if exif == "ignore" else header.upright_size
    return oriented(photo, size, map_file, exif, shares_tag=header.orientation != 1)


def require_map_fits(photo: Photo, map_file: Path) -> None:
    oriented_by_map(photo.path, map_file, "apply" if photo.use_exif else "ignore")


def with_sizes(dataset: Dataset, exif: Exif | None) -> Dataset:
    """Settles each photo's size and which way up it is. The labels must agree with them."""
    images = []
    for image in dataset.images:
        path, labels = image.require_photo().path, image.label_file or dataset.path
        if dataset.format in ("label maps", "instance maps"):
            photo, size = oriented_by_map(path, labels, exif)
        else:
            is_empty = not image.annotations and not (dataset.format == "YOLO" and image.label_file)
            choice = exif or ("apply" if is_empty else None)  # Either way is right for no objects.
            photo, size = oriented(path, image.size, labels, choice)
        images.append(dataclasses.replace(image, photo=photo, size=size))
    return dataset.with_images(images)


def _label_files(place: Path, suffixes: Sequence[str], photos: set[Path]) -> dict[str, Path]:
    files = folders.list_place(place, suffixes)
    paths = {path for _, path in files}
    # If all of them are among the photos and others are left, the maps lie among the photos.
    return folders.by_name(files if paths < photos else [f for f in files if f[1] not in photos])


def paired_files(source: Source, place: Path) -> Dataset:
    """Each photo with its file in `place`, in whichever format those are. None is read yet."""
    listed = folders.list_images_at(Path(source.images))
    all_photos, found = {path for _, path in listed}, {}
    for kind, suffixes in _SUFFIXES.items():
        files = _label_files(place, suffixes, all_photos)
        label_paths = set(files.values())
        others = [(name, path) for name, path in listed if path not in label_paths]
        if files and (paired := folders.pair_up(dict(others), files)):
            found[kind] = folders.by_name(others), files, paired
    if not found:
        raise ValueError(
            f"{listed[0][1]} has no map, .txt or .xml file of the same name in {place}. If the "
            "names differ, give patterns such as 'data/*.color.png' and 'data/*.depth.png'"
        )
    if len(found) > 1:
        examples = [next(iter(paired.values())) for _, _, paired in found.values()]
        raise ValueError(
            f"{place} has labels in several formats: {first_few(path.name for path in examples)}. "
            f"Choose with a pattern such as '{place / ('*' + examples[0].suffix)}'"
        )
    ((kind, (photos, files, paired)),) = found.items()
    images = [
        Image(number, path.name, None, label_file=paired.get(name), photo=Photo(path))
        for number, (name, path) in enumerate(photos.items(), 1)
    ]
    used, notes, left_out = set(paired.values()), [], []
    if unlabelled := [image for image in images if image.label_file is None]:
        if kind == "label maps":
            raise ValueError(f"{unlabelled[0].photo} has no map of the same name in {place}")
        names = first_few((image.file_name for image in unlabelled), 3)
        notes.append(f"Photos with no file of labels count as empty: {len(unlabelled)} ({names})")
    if stray := [
        p.name for p in files.values() if p not in used and p.stem.lower() not in _NOT_LABELS
    ]:
        left_out.append(LeftOut("", len(stray), "label files", f"no photo ({first_few(stray, 3)})"))
    return Dataset(place, kind, images, {}, notes, left_out)
