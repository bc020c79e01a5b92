"""A video as users have it: one file, or an image for each frame."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from torch import Tensor

from pyops._extras import require
from pyops.io import folders
from pyops.io.classes import first_few
from pyops.io.images import Photo, Size, read_header, read_photo


class Video(Protocol):
    """Its frames are numbered from 0."""

    #: The file, or the folder of frames.
    path: Path
    #: Of every frame, upright.
    size: Size
    #: The usual number of frames a second.
    rate: float
    #: What has been found wrong so far, by file.
    errors: dict[Path, str]

    def __len__(self) -> int: ...

    def time_of(self, number: int) -> float:
        """In seconds since the first frame."""

    def file_of(self, number: int) -> Path: ...

    def read(self, numbers: range) -> Iterator[tuple[int, Tensor]]:
        """Each frame's number and its RGB in [0, 1], as [3, H, W]. The range's step is 1 or -1.

        A frame that cannot be read is passed over, and is named in `errors`.
        """


class FrameFiles:
    #: Images do not say how fast they were taken.
    rate = 10.0

    def __init__(self, photos: Sequence[Photo]) -> None:
        self.photos, self.path, self.errors = photos, photos[0].path.parent, dict[Path, str]()
        sizes: dict[Size, Photo] = {}
        for photo in photos:
            try:
                header = read_header(photo.path)
            except ValueError as error:
                self.errors[photo.path] = str(error)
            else:
                sizes.setdefault(
                    header.upright_size if photo.use_exif else header.stored_size, photo
                )
        if not sizes:
            raise ValueError(self.errors[photos[0].path])
        if len(sizes) > 1:
            examples = [
                f"{photo} is {width} x {height}" for (height, width), photo in sizes.items()
            ]
            raise ValueError(f"the frames must have one size: {' and '.join(examples[:2])}")
        (self.size,) = sizes

    def __len__(self) -> int:
        return len(self.photos)

    def time_of(self, number: int) -> float:
        return number / self.rate

    def file_of(self, number: int) -> Path:
        return self.photos[number].path

    def read(self, numbers: range) -> Iterator[tuple[int, Tensor]]:
        for number in numbers:
            try:
                photo = read_photo(self.photos[number])
            except ValueError as error:
                self.errors.setdefault(self.file_of(number), str(error))
            else:
                yield number, photo


def _list_frames(paths: Sequence[Path]) -> list[Path]:
    """In natural order: the images in a folder, those that fit a pattern, or those given."""
    if len(paths) == 1:
        named = folders.list_images_at(paths[0])
    elif others := [path for path in paths if path.suffix.lower() not in folders.IMAGE_SUFFIXES]:
        raise ValueError(
            f"give one video, one folder, or the images of one video's frames, "
            f"got {first_few(others, 3)}"
        )
    else:
        named = [(str(path.with_suffix("")), path) for path in paths]
    frames = list(folders.by_name(named).values())
    if len(parents := list(dict.fromkeys(frame.parent for frame in frames))) > 1:
        raise ValueError(
            f"the frames must be in one folder, and some are in {first_few(parents, 3)}"
        )
    return frames


def parse_frames(frames: str) -> tuple[int, int | None]:
    if not (match := re.fullmatch(r"([0-9]{0,18}):([0-9]{0,18})", str(frames))):
        raise ValueError(f"--frames must be START:STOP from 0, such as 100:250, got {frames!r}")
    start, stop = int(match[1] or 0), int(match[2]) if match[2] else None
    if stop is not None and stop <= start:
        raise ValueError(f"--frames must have START below STOP, got {frames!r}")
    return start, stop


def open_video(paths: Sequence[Path], limit: int | None = None, *, use_exif: bool = True) -> Video:
    """The first `limit` frames. `use_exif` also decides whether a video file's rotation is used."""
    if not paths:
        raise ValueError("give a video, or a folder of frames")
    if len(paths) == 1 and paths[0].is_file():
        require("models", "av")
        from pyops.io.video_file import VideoFile

        return VideoFile(paths[0], limit, use_exif)
    if len(paths) == 1 and not folders.folder_of(paths[0]).is_dir():
        raise ValueError(f"{paths[0]} is no file or folder on this machine")
    return FrameFiles([Photo(path, use_exif) for path in _list_frames(paths)[:limit]])
