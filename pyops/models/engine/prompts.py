"""The prompts among the options of `predict`."""

import collections
import contextlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyops.io.images import Photo, read_header
from pyops.io.instances import read_object_masks
from pyops.models.common.object_prompt import ObjectPrompt, require_inside
from pyops.models.common.task import Prompts

# Coordinates are read as float32, which holds every whole number up to this one.
_MAX_ID = 2**24 - 1


def _rows(name: str, form: str, given: Any) -> Tensor:
    width = len(form.split(","))
    with contextlib.suppress(ValueError, TypeError):
        rows = torch.tensor(np.array([] if given is None else given, np.float32, ndmin=1))
        if rows.numel() == 0 or (rows.shape[-1] == width and rows.isfinite().all()):
            return rows.reshape(-1, width)
    raise ValueError(f"--{name} must be {form} in finite numbers, got {given}")


def _boxes(given: Any) -> Tensor:
    boxes = _rows("box", "X1,Y1,X2,Y2", given)
    if wrong := boxes[(boxes[:, 2:] <= boxes[:, :2]).any(dim=1)].tolist():
        raise ValueError(f"--box must be X1,Y1,X2,Y2, with X1 < X2 and Y1 < Y2, got {wrong[0]}")
    return boxes


def photo_prompts(options: dict[str, Any]) -> Prompts:
    boxes = _boxes(options.get("box"))
    points = [[*xy, 1] for xy in _rows("point", "X,Y", options.get("point")).tolist()]
    points += [[*xy, 0] for xy in _rows("negative-point", "X,Y", options.get("negative_point"))]
    has_object = len(boxes) or options.get("boxes") or options.get("mask")
    if points and not has_object and not any(is_positive for *_, is_positive in points):
        raise ValueError("--negative-point needs a --point, a box or a --mask for the object")
    return Prompts(
        boxes=boxes if len(boxes) else None,
        points=torch.tensor(points) if points else None,
        mask=Path(options["mask"]) if options.get("mask") else None,
        texts=options.get("text") or (),
        min_score=options.get("min_score", Prompts.min_score),
        keep_all=bool(options.get("ids")),
    )


def require_on_photo(prompts: Prompts, photo: Photo) -> None:
    if prompts.points is None and prompts.boxes is None:
        return
    try:
        header = read_header(photo.path)
    except ValueError:
        return  # An unreadable photo is named later, and passed over.
    points = [] if prompts.points is None else prompts.points[:, :2].tolist()
    boxes = [] if prompts.boxes is None else prompts.boxes.tolist()
    size = header.upright_size if photo.use_exif else header.stored_size
    require_inside(points, boxes, size, photo)


def _numbered_points(name: str, given: Any, needs_ids: bool) -> list[list[float]]:
    """Each as x, y and its object's id."""
    is_one_point = np.isscalar(given) or (len(given) > 0 and np.isscalar(given[0]))
    points = []
    for point in [given] if is_one_point else given:
        has_id = np.size(point) > 2
        (row,) = _rows(name, "X,Y,ID" if has_id else "X,Y", [point]).tolist()
        if needs_ids and not has_id:
            raise ValueError(f"with several objects, --{name} must name its own, as X,Y,ID")
        if has_id and not (row[2].is_integer() and 1 <= row[2] <= _MAX_ID):
            raise ValueError(
                f"--{name}: ID must be a whole number from 1 to {_MAX_ID}, got {point}"
            )
        points.append(row if has_id else [*row, 1])
    return points


def object_prompts(options: dict[str, Any]) -> dict[int, ObjectPrompt]:
    """By id, in rising order. The objects of a mask are numbered from 1, and then the boxes."""
    parts = collections.defaultdict[int, dict[str, Any]](dict)
    if path := options.get("mask"):
        for mask in read_object_masks(Path(path), use_exif=options.get("exif") != "ignore"):
            parts[len(parts) + 1] = {"mask": mask}
    for box in _boxes(options.get("box")).tolist():
        parts[len(parts) + 1] = {"box": box}
    needs_ids = len(parts) > 1
    for option in "point", "negative_point":
        given = options.get(option, ())
        for x, y, object_id in _numbered_points(option.replace("_", "-"), given, needs_ids):
            parts[int(object_id)].setdefault(f"{option}s", []).append((x, y))
    if not parts:
        raise ValueError("say what to follow, with --box, --point or --mask")
    prompts = {}
    for object_id in sorted(parts):
        try:
            prompts[object_id] = ObjectPrompt(**parts[object_id])
        except ValueError as error:
            raise ValueError(f"object {object_id}: {error}") from None
    return prompts
