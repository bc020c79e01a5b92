"""YOLO's text labels: a file for each photo, and a line for each box, outline or pose.

A line has the class's number and then fractions of the photo's size: the box's centre, width and
height; or an outline's corners; or the box and then the keypoints.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from pyops.io.classes import Category, Id, by_id, clean_name, loose_name
from pyops.io.dataset import Annotation, Dataset
from pyops.io.images import Size
from pyops.io.names import ClassName, names_in, read_names
from pyops.io.text import read_lines, read_yaml, validated

#: Where tools put the classes' names, in the labels' folder or above it.
NAME_FILES = ("data.yaml", "dataset.yaml", "data.yml", "classes.txt", "classes.names", "obj.names")
# So that data.yaml is found from labels/train, and from train/labels.
_LEVELS_ABOVE = 2
# A corner or keypoint may lie outside the photo, but numbers above this are pixels.
_MAX_FRACTION = 2
# Files keep about six digits. Rounding pixels to this many undoes the error of that.
_DECIMALS = 2

_Row = tuple[int, list[float]]


class _Poses(msgspec.Struct):
    kpt_shape: (
        tuple[Annotated[int, msgspec.Meta(gt=0)], Annotated[int, msgspec.Meta(ge=2, le=3)]] | None
    ) = None
    kpt_names: dict[str, list[str]] | list[str] = []
    kpt_oks_sigmas: list[Annotated[float, msgspec.Meta(gt=0)]] | None = None


@dataclass(frozen=True)
class Description:
    """What is said of a set, beside its labels."""

    path: Path
    names: list[ClassName]
    poses: _Poses


def _read_list(path: Path) -> list[ClassName]:
    """A class's number is that of its line, unless the lines give numbers that start from 0."""
    names = read_names(path)
    values = {entry.value for entry in names}
    if path.name not in NAME_FILES or 0 in values:
        return names
    lines = read_lines(path)
    for expected, (number, _) in enumerate(lines, lines[0][0]):
        if number != expected:
            raise ValueError(
                f"{path}: line {expected} is blank, and tools differ on whether that is a class. "
                "Remove it, or give it a name"
            )
    if values == {None}:
        return names
    # Such as "1 euro" and "2 euro".
    return [ClassName(clean_name(line)) for _, line in lines]


def read_description(path: Path) -> Description:
    if path.suffix.lower() not in (".yaml", ".yml"):
        return Description(path, _read_list(path), _Poses())
    content = read_yaml(path)
    if not isinstance(content, dict) or "names" not in content:
        raise ValueError(f"{path} has no names of classes")
    return Description(path, names_in(content, path), validated(content, _Poses, path))


def find_description(folder: Path) -> Description | None:
    """The nearest, but a YAML file before a plain list, which says nothing of keypoints."""
    folder = folder.resolve()
    places = [folder, *folder.parents[:_LEVELS_ABOVE]]
    found = [place / name for place in places for name in NAME_FILES if (place / name).is_file()]
    if not found:
        return None
    nearest = read_description(found[0])
    for path in found[1:]:
        if path.suffix in (".yaml", ".yml") and not nearest.poses.kpt_shape:
            other = read_description(path)
            if [own.name for own in other.names] == [own.name for own in nearest.names]:
                return other
    return nearest


def choose_description(own: Description | None, given: Description) -> Description:
    """A plain list of the set's own names only chooses among them, in whatever order it is."""
    if own is None or given.poses.kpt_shape or given.names[0].value is not None:
        return given
    known = {loose_name(entry.name) for entry in own.names}
    return own if all(loose_name(entry.name) in known for entry in given.names) else given


def _read_rows(path: Path) -> list[_Row]:
    rows = []
    for number, line in read_lines(path):
        if line.startswith("#"):
            continue
        try:
            numbers = [float(word) for word in line.split()]
        except ValueError:
            raise ValueError(
                f"{path}: line {number} must be numbers with spaces between, got {line[:60]!r}"
            ) from None
        if not all(map(math.isfinite, numbers)):
            raise ValueError(f"{path}: line {number} has a number that is not finite")
        rows.append((number, numbers))
    return rows


def _guess_keypoint_shape(rows: list[list[float]]) -> tuple[int, int] | None:
    """Poses have one length, and a visibility of 0, 1 or 2 where outlines have any fraction."""
    lengths = {len(row) for row in rows}
    if len(lengths) != 1 or (extra := lengths.pop() - 5) <= 0 or extra % 3:
        return None
    are_flags = all(flag in (0, 1, 2) for row in rows for flag in row[7::3])
    return (extra // 3, 3) if are_flags else None


def _looks_like_pose(row: list[float]) -> bool:
    """Read as an outline, it would have a stray second corner: the box's width and height."""
    if len(row) < 9 or len(row) % 2 == 0:
        return False
    x, y, width, height = row[1:5]

    def is_in_box(point: tuple[float, float]) -> bool:
        return abs(point[0] - x) <= width / 2 and abs(point[1] - y) <= height / 2

    labelled = [point for point in zip(row[5::2], row[6::2], strict=True) if max(point) > 0]
    return all(map(is_in_box, labelled)) and not is_in_box((width, height))


def _refuse_poses_without_shape(rows: list[list[float]], path: Path) -> None:
    """About half of COCO's poses look so, and one in a thousand of its outlines."""
    if len({len(row) for row in rows}) == 1 and 4 * sum(map(_looks_like_pose, rows)) > len(rows):
        raise ValueError(
            f"{path} has lines that look like a box and keypoints, and not like outlines. Add "
            f"kpt_shape: [{(len(rows[0]) - 5) // 2}, 2] to its data.yaml"
        )


def _pixels(fractions: Sequence[float], size: Size) -> list[float]:
    """From x and y in turn."""
    if (largest := max(map(abs, fractions))) > _MAX_FRACTION:
        raise ValueError(f"coordinates must be fractions of the photo's size, and one is {largest}")
    sides = size[::-1]
    return [round(own * sides[place % 2], _DECIMALS) for place, own in enumerate(fractions)]


def _geometry(numbers: list[float], size: Size, shape: tuple[int, int] | None) -> dict[str, Any]:
    if not shape and len(numbers) >= 6 and len(numbers) % 2 == 0:
        return {"segmentation": [_pixels(numbers, size)]}
    if len(numbers) != 4 and not (shape and len(numbers) == 4 + shape[0] * shape[1]):
        wanted = f"{5 + shape[0] * shape[1]} for a pose" if shape else "an odd count for an outline"
        raise ValueError(f"it has {len(numbers) + 1} numbers, and needs 5 for a box or {wanted}")
    _pixels(numbers[:4], size)  # Refuses a box in pixels, by a number that the file has.
    x, y, width, height = numbers[:4]
    geometry = {"bbox": _pixels([x - width / 2, y - height / 2, width, height], size)}
    if shape and len(numbers) > 4:
        geometry["keypoints"] = []
        for start in range(4, len(numbers), shape[1]):
            point = numbers[start : start + shape[1]]
            # Without flags, a keypoint that is not labelled is at (0, 0) or negative.
            visibility = point[2] if shape[1] == 3 else 2 if min(point) >= 0 and any(point) else 0
            geometry["keypoints"] += [*_pixels(point[:2], size), visibility]
    return geometry


def _categories(
    names: Sequence[ClassName], poses: _Poses, shape: tuple[int, int] | None, path: Path
) -> dict[Id, Category]:
    categories = []
    for place, own in enumerate(names):
        key, count = place if own.value is None else own.value, shape[0] if shape else 0
        listed = poses.kpt_names
        if isinstance(listed, dict):
            listed = listed.get(str(key)) or listed.get(own.name, [])
        for field, values in ("kpt_names", listed), ("kpt_oks_sigmas", poses.kpt_oks_sigmas):
            if shape and values and len(values) != count:
                raise ValueError(f"{path}: {field} has {len(values)} entries for {count} keypoints")
        keypoints = list(map(clean_name, listed))
        categories.append(Category(key, own.name, keypoints=keypoints, sigmas=poses.kpt_oks_sigmas))
    return by_id(categories)


def read_yolo(
    files: Dataset, description: Description | None, names: Sequence[ClassName]
) -> Dataset:
    """`files` has each photo's size and label file. `names` serve if there is no `description`."""
    path, images = files.path, files.images
    if not (description or names):
        raise ValueError(
            f"{path} has YOLO labels, with no classes.txt or data.yaml in or above it. Add one, or "
            "give --class-names"
        )
    description = description or Description(Path("--class-names"), list(names), _Poses())
    rows = [_read_rows(image.label_file) if image.label_file else [] for image in images]
    all_rows = [numbers for own in rows for _, numbers in own]
    shape = description.poses.kpt_shape or _guess_keypoint_shape(all_rows)
    if not shape:
        _refuse_poses_without_shape(all_rows, path)
    categories = _categories(description.names, description.poses, shape, description.path)
    for image, own in zip(images, rows, strict=True):
        assert image.size is not None
        for line, (key, *numbers) in own:
            try:
                if key not in categories:
                    raise ValueError(f"its class, {key:g}, has no name in {description.path}")
                geometry = _geometry(numbers, image.size, shape)
            except ValueError as error:
                raise ValueError(f"{image.label_file}: line {line}: {error}") from None
            image.annotations.append(Annotation(int(key), image.id, position=line, **geometry))
    notes = [*files.notes, f"The classes' names are from {description.path}"]
    return dataclasses.replace(files, categories=categories, notes=notes)
