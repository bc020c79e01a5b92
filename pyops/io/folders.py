"""Finding a user's photos, and the file or record that belongs to each."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Generic, TypeVar

from pyops.io.classes import first_few, natural_key
from pyops.io.writing import OUTPUT_MARKER

T = TypeVar("T")

#: Pillow cannot read the last two. They are listed so that such a photo is named, not passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif"),
    *(".avif", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif"),
)
# Folders in which archivers and file servers keep their own copies.
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Follows links, but enters no folder twice. A folder is taken under its own name first."""
    pending, links = [folder], list[Path]()
    while pending or links:
        current = pending.pop() if pending else links.pop(0)
        if (real := current.resolve()) in visited:
            continue
        visited.add(real)
        try:
            entries = sorted(os.scandir(current), key=lambda entry: entry.name)
        except OSError as error:
            raise ValueError(f"{current} could not be read: {error.strerror}") from None
        for entry in entries:
            path = current / entry.name
            if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
                continue
            if not os.path.isdir(path):
                yield path
            elif not os.path.exists(path / OUTPUT_MARKER):
                (links if entry.is_symlink() else pending).append(path)


def list_files(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """In and below `folder`, in order. Hidden files and our own output folders are passed over."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    # A link to a folder above this one would bring in all its neighbours.
    found = _walk(folder, visited=set(folder.resolve().parents))
    return sorted(path for path in found if path.suffix.lower() in suffixes)


def list_images(folder: Path) -> list[Path]:
    if found := list_files(folder, IMAGE_SUFFIXES):
        return found
    raise ValueError(f"{folder} has no file that ends in any of {', '.join(IMAGE_SUFFIXES)}")


def find_photos(paths: Iterable[Path]) -> list[Path]:
    """The photos among some files and folders, each once."""
    found = (file for path in paths for file in (list_images(path) if path.is_dir() else [path]))
    return list({os.path.abspath(path): path for path in found}.values())


def _plain(name: str) -> str:
    """macOS stores the accents in file names apart from their letters."""
    return unicodedata.normalize("NFC", name)


def folder_of(place: Path) -> Path:
    """Of a folder or pattern."""
    return place.parent if "*" in place.name else place


def list_place(place: Path, suffixes: Collection[str]) -> list[tuple[str, Path]]:
    """A folder's files by their paths less the ending, or a pattern's by what `*` matches."""
    before, star, after = place.name.partition("*")
    folder, found = folder_of(place), []
    for path in list_files(folder, suffixes):
        name = path.stem
        if star:
            if not (path.name.startswith(before) and path.name.lower().endswith(after.lower())):
                continue
            name = (path.name[: -len(after)] if after else name).removeprefix(before)
        found.append((_plain((path.parent.relative_to(folder) / name).as_posix()), path))
    return found


def by_name(files: Iterable[tuple[str, Path]]) -> dict[str, Path]:
    """What `list_place` found, in natural order."""
    named: dict[str, Path] = {}
    for name, path in files:
        if named.setdefault(name, path) != path:
            raise ValueError(
                f"{named[name]} and {path} have the same name. Remove one, or choose between them "
                f"with a pattern such as '{path.with_name('*' + path.suffix)}'"
            )
    return {name: named[name] for name in sorted(named, key=natural_key)}


def list_images_at(place: Path) -> list[tuple[str, Path]]:
    if found := list_place(place, IMAGE_SUFFIXES):
        return found
    raise ValueError(f"{place} has no file that ends in any of {', '.join(IMAGE_SUFFIXES)}")


def pair_up(photos: Mapping[str, Path], files: Mapping[str, Path]) -> dict[str, Path]:
    """The file of each photo that has one: by the same name, or else all by one added word.

    So "a.jpg" finds "a_mask.png".
    """
    if paired := {name: files[name] for name in photos if name in files}:
        return paired
    by_ending: dict[str, dict[str, Path]] = {}
    for name, path in files.items():
        for separator in re.finditer(r"[._-](?=[A-Za-z][^/]*$)", name):
            stem, ending = name[: separator.start()], name[separator.start() :]
            if stem in photos:
                by_ending.setdefault(ending, {})[stem] = path
    most = max(map(len, by_ending.values()), default=0)
    endings = [ending for ending, own in by_ending.items() if 2 * len(own) > most]
    if len(endings) > 1:
        example = next(iter(by_ending[endings[0]].values()))
        raise ValueError(
            f"the photos have several files each, which end in {first_few(endings)}. Choose with "
            f"a pattern such as '{example.with_name('*' + endings[0] + example.suffix)}'"
        )
    return by_ending[endings[0]] if endings else {}


def file_of(photo: Path, files: Mapping[str, Path], place: Path) -> Path:
    """The file in `place` of the photo's name, or of that less a word such as ".color"."""
    stem = _plain(Path(os.path.abspath(photo)).with_suffix("").as_posix())
    for name in stem, re.sub(r"[._-][A-Za-z]+$", "", stem):
        parts = name.split("/")
        for start in range(len(parts)):
            if found := files.get("/".join(parts[start:])):
                return found
    raise ValueError(f"{photo} has no map of the same name in {place}")


def _parts(name: str) -> tuple[str, ...]:
    parts = PurePosixPath(os.path.normpath(_plain(name).replace("\\", "/"))).parts
    return tuple(part for part in parts if part != "..")


def _is_from_elsewhere(name: str) -> bool:
    """An absolute path that this machine does not have."""
    return bool(re.match(r"[/\\]|[A-Za-z]:[/\\]|\w+://", name)) and not os.path.exists(name)


class Listing(Generic[T]):
    """What a file lists under photos' names, to be found by a photo's path.

    The path must end in the name. Of an absolute path from another machine, the end is enough.
    """

    def __init__(self, entries: Iterable[tuple[str, T]], source: Path) -> None:
        self.source = source
        self.whole: dict[tuple[str, ...], list[T]] = {}
        self.ends: dict[tuple[str, ...], list[T]] = {}
        for name, value in entries:
            parts = _parts(name)
            self.whole.setdefault(parts, []).append(value)
            if _is_from_elsewhere(name):
                for start in range(len(parts)):
                    self.ends.setdefault(parts[start:], []).append(value)

    def get(self, photo: Path) -> T | None:
        parts = _parts(os.path.abspath(photo))
        for start in range(len(parts)):
            if found := self.whole.get(parts[start:]) or self.ends.get(parts[start:]):
                if len(found) > 1:
                    raise ValueError(f"{photo} is listed {len(found)} times in {self.source}")
                return found[0]
        return None

    def __getitem__(self, photo: Path) -> T:
        if (found := self.get(photo)) is None:
            raise ValueError(f"{photo} is not listed in {self.source}")
        return found


def _endings(folder: Path) -> dict[tuple[str, ...], list[Path]]:
    """Each photo under every ending of its path, in lower case, as Windows compares names."""
    index: dict[tuple[str, ...], list[Path]] = {}
    for path in list_files(folder, IMAGE_SUFFIXES):
        parts = _parts(os.path.abspath(path).casefold())
        for start in range(len(parts)):
            index.setdefault(parts[start:], []).append(path)
    return index


def locate_photos(folder: Path, names: Sequence[str], source: Path) -> list[Path]:
    """The photo of each name that `source` lists, which may be from another machine or folder.

    If it is not at `folder / name`, it is the one in or below `folder` whose path ends most alike.
    """
    folder = folder_of(folder)
    index, owners, photos = None, dict[str, tuple[str, ...]](), []
    for name in names:
        photo = folder / name
        if not os.path.isfile(photo):
            index = _endings(folder) if index is None else index
            parts = _parts(name.casefold())
            endings = (parts[start:] for start in range(len(parts)))
            found = next((index[ending] for ending in endings if ending in index), [])
            if len(found) != 1:
                cause = f"could be any of {first_few(found, 3)}" if found else f"is not in {folder}"
                raise ValueError(f"{source}: the photo with the file_name {name!r} {cause}")
            photo = found[0]
        if (owner := owners.setdefault(os.path.abspath(photo), _parts(name))) != _parts(name):
            raise ValueError(
                f"{source}: the file_names {'/'.join(owner)!r} and {name!r} both lead to {photo}"
            )
        photos.append(photo)
    return photos
