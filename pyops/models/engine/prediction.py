"""Running a model on photos, and saving what it finds."""

import contextlib
import dataclasses
import errno
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pyops.io import coco, folders, writing
from pyops.io.dataset import Dataset
from pyops.io.images import Photo, read_header
from pyops.io.source import oriented, require_choice
from pyops.models.common.objects import boxes_of
from pyops.models.common.progress import Log, print_now, track
from pyops.models.common.task import DataWithIds, Prediction, Prompts, Record
from pyops.models.engine.opening import open_model


class Results(NamedTuple):
    folder: Path
    #: What results.json holds.
    records: list[Record]
    #: The message for each photo that was passed over.
    errors: dict[Path, str]


def _rows(name: str, form: str, given: Any) -> Tensor:
    width = len(form.split(","))
    with contextlib.suppress(ValueError, TypeError):
        rows = torch.tensor(np.array([] if given is None else given, np.float32, ndmin=1))
        if rows.numel() == 0 or (rows.shape[-1] == width and rows.isfinite().all()):
            return rows.reshape(-1, width)
    raise ValueError(f"--{name} must be {form} in finite numbers, got {given}")


def _prompts(options: dict[str, Any]) -> Prompts:
    boxes = _rows("box", "X1,Y1,X2,Y2", options.get("box"))
    if wrong := boxes[(boxes[:, 2:] <= boxes[:, :2]).any(dim=1)].tolist():
        raise ValueError(f"--box must be X1,Y1,X2,Y2, with X1 < X2 and Y1 < Y2, got {wrong[0]}")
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


def _require_on_photo(prompts: Prompts, photo: Photo) -> None:
    """Each point, and a part of each box."""
    if prompts.points is None and prompts.boxes is None:
        return
    try:
        header = read_header(photo.path)
    except ValueError:
        return  # An unreadable photo is named later, and passed over.
    height, width = header.upright_size if photo.use_exif else header.stored_size
    where = f"lies outside {photo}, which is {width} x {height}"
    for x, y, _ in [] if prompts.points is None else prompts.points.tolist():
        if not (0 <= x <= width and 0 <= y <= height):
            raise ValueError(f"the point {x:g},{y:g} {where}")
    for x1, y1, x2, y2 in [] if prompts.boxes is None else prompts.boxes.tolist():
        if x2 <= 0 or y2 <= 0 or x1 >= width or y1 >= height:
            raise ValueError(f"the box {x1:g},{y1:g},{x2:g},{y2:g} {where}")


def _find_photos(paths: list[Path], depths: Path | str | None) -> dict[Path, Path]:
    """Each photo, and its path below the folder that holds them all."""
    photos = folders.find_photos(paths)
    if depths:  # Depth maps often lie beside their photos.
        maps = {path.resolve() for _, path in folders.list_images_at(Path(depths))}
        if not (photos := [photo for photo in photos if photo.resolve() not in maps]):
            raise ValueError(f"there are only depth maps in {paths[0]}")
    root = os.path.commonpath([Path(os.path.abspath(photo)).parent for photo in photos])
    return {photo: Path(os.path.relpath(photo, root)) for photo in photos}


def _read_listing(boxes: Path | str | None, ids: Path | str | None) -> Dataset | None:
    if boxes:
        return coco.read_coco(Path(boxes), ["bbox"])
    return coco.read_listing(Path(ids)) if ids else None


def _save_images(prediction: Prediction, folder: Path, name: Path) -> Record:
    """Returns the map's path as a field for the photo's records."""
    overlay = (prediction.overlay * 255).round().byte().permute(1, 2, 0)
    for pattern, pixels in {"{}.overlay.jpg": overlay, **prediction.maps}.items():
        (path := folder / pattern.format(name)).parent.mkdir(parents=True, exist_ok=True)
        try:
            Image.fromarray(pixels.numpy()).save(path, quality=92 if pixels is overlay else None)
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:  # Other errors would be the same for every photo.
                raise
            raise ValueError(f"{name} has too long a name to take an ending. Shorten it") from None
    return {"map": str(path)} if prediction.maps else {}


def predict(
    model: Path | str,
    photos: Path | str | Sequence[Path | str],
    *,
    output: Path | str = "results",
    model_options: dict[str, Any] | None = None,
    device: str | None = None,
    log: Log = print_now,
    **options: Any,
) -> Results:
    """Runs a model on photos and saves what it finds, as `pyops predict` does.

    Args:
        model: A run's folder, a checkpoint file, or the name of a model that needs no training.
        photos: A photo or a folder of photos, or a list of those.
        output: The folder in which a new folder for the results is made.
        model_options: The model's own options, in place of `--set`.
        device: `"cpu"`, `"cuda"` or a GPU such as `"cuda:1"`. The default is a GPU if there is one.
        log: A function that takes each line that the command would print.
        **options: The command's other options, with underscores, such as `min_score` and `box`.

    Returns:
        A named tuple.

        - `folder`: the new folder, which has the overlays and `results.json`.
        - `records`: the content of `results.json`.
        - `errors`: a message for each photo that was passed over, by its path.

    Raises:
        ValueError: If the model cannot be opened, or an option or prompt is wrong.
    """
    options = {key: value for key, value in options.items() if value is not None}
    boxes, ids, prompts = options.get("boxes"), options.get("ids"), _prompts(options)
    if boxes and (ids or prompts.boxes is not None):
        raise ValueError("--boxes gives the boxes and the ids, so leave out --box and --ids")
    name, network, task, data, origin = open_model(model, model_options, device, options, prompts)
    if origin:
        log(str(origin))
    paths = list(map(Path, [photos] if isinstance(photos, Path | str) else photos))
    names, listing = _find_photos(paths, options.get("depths")), _read_listing(boxes, ids)
    exif = options.get("exif")
    require_choice("exif", exif, "apply", "ignore")
    if listing:
        images = folders.Listing(
            ((image.file_name, image) for image in listing.images), listing.path
        )
        prompts = dataclasses.replace(prompts, categories=list(listing.categories.values()))
        if isinstance(data, DataWithIds):
            data = data.with_ids_of(listing.categories.values())
    for path in names:
        _require_on_photo(prompts, Photo(path, use_exif=exif != "ignore"))
    folder = writing.new_folder(Path(output), name)

    def predict_photo(path: Path) -> list[Record]:
        photo = Photo(path, use_exif=exif != "ignore")
        fields, given = dict[str, Any](file_name=str(path)), prompts
        if listing:
            image = images[path]
            photo, _ = oriented(path, image.size, listing.path, exif)
            fields["image_id"] = image.id
            if boxes:
                objects = [item for item in image.annotations if not item.iscrowd]
                keys = [item.category_id for item in objects]
                given = dataclasses.replace(prompts, boxes=boxes_of(objects), category_ids=keys)
        with torch.inference_mode():
            prediction = task.predict(data, network, photo, given)
        fields |= _save_images(prediction, folder, names[path])
        return [fields | record for record in prediction.records]

    results = Results(folder, [], {})
    try:
        for photo in track(list(names)):
            try:
                results.records.extend(predict_photo(photo))
            except ValueError as error:
                results.errors[photo] = str(error)
                log(f"error: {error}")
    finally:  # An interrupted call keeps what it has found.
        exported = task.export(data, results.records, folder) if task.export else {}
        for file_name, content in {"results.json": results.records, **exported}.items():
            with writing.creating(folder / file_name) as file:
                file.write(json.dumps(content).encode())
    return results
