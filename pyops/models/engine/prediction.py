"""Running a model on photos or a video, and saving what it finds."""

import dataclasses
import errno
import json
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from pyops.io import coco, folders, writing
from pyops.io.dataset import Dataset
from pyops.io.images import Photo
from pyops.io.source import oriented, require_choice
from pyops.models import registry
from pyops.models.common.objects import boxes_of
from pyops.models.common.progress import Log, print_now, track
from pyops.models.common.task import DataWithIds, Prediction, Record
from pyops.models.engine import following
from pyops.models.engine.opening import open_model, takes_video
from pyops.models.engine.prompts import photo_prompts, require_on_photo


class Results(NamedTuple):
    folder: Path
    #: What results.json holds. A video's records are read from it as they are asked for.
    records: Sequence[Record]
    #: The message for each photo that was passed over.
    errors: dict[Path, str]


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


def _predict_video(
    model: str,
    paths: list[Path],
    output: Path,
    model_options: dict[str, Any] | None,
    device: str | None,
    log: Log,
    options: dict[str, Any],
) -> Results:
    registry.require_options_apply(model, options)
    job = following.plan(paths, options)  # Before a long download.
    name, network, task, *_ = open_model(model, model_options, device, options)
    assert task.follow is not None
    known = dict(job.video.errors)
    for message in known.values():
        log(f"error: {message}")
    folder = writing.new_folder(output, name)
    records = following.run(job, partial(task.follow, network), folder, log)
    for path in sorted(job.video.errors.keys() - known.keys()):
        log(f"error: {job.video.errors[path]}")
    return Results(folder, records, job.video.errors)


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
    """Runs a model on photos or a video and saves what it finds, as `pyops predict` does.

    Args:
        model: A run's folder, a checkpoint file, or the name of a model that needs no training.
        photos: A photo or a folder of photos, or a list of those. For `sam_video`, a video file,
            a folder of frames, or a list of frames.
        output: The folder in which a new folder for the results is made.
        model_options: The model's own options, in place of `--set`.
        device: `"cpu"`, `"cuda"` or a GPU such as `"cuda:1"`. The default is a GPU if there is one.
        log: A function that takes each line that the command would print.
        **options: The command's other options, with underscores, such as `min_score` and `box`.

    Returns:
        A named tuple.

        - `folder`: the new folder, which has the overlays and `results.json`.
        - `records`: the content of `results.json`. For a video it is a sequence that reads each
          frame's record from that file when it is asked for.
        - `errors`: a message for each photo that was passed over, or damaged video, by its path.

    Raises:
        ValueError: If the model cannot be opened, or an option or prompt is wrong.
    """
    options = {key: value for key, value in options.items() if value is not None}
    paths = list(map(Path, [photos] if isinstance(photos, Path | str) else photos))
    exif = options.get("exif")
    require_choice("exif", exif, "apply", "ignore")
    if takes_video(model):
        return _predict_video(str(model), paths, Path(output), model_options, device, log, options)
    boxes, ids, prompts = options.get("boxes"), options.get("ids"), photo_prompts(options)
    if boxes and (ids or prompts.boxes is not None):
        raise ValueError("--boxes gives the boxes and the ids, so leave out --box and --ids")
    name, network, task, data, origin = open_model(model, model_options, device, options, prompts)
    if origin:
        log(str(origin))
    names, listing = _find_photos(paths, options.get("depths")), _read_listing(boxes, ids)
    if listing:
        images = folders.Listing(
            ((image.file_name, image) for image in listing.images), listing.path
        )
        prompts = dataclasses.replace(prompts, categories=list(listing.categories.values()))
        if isinstance(data, DataWithIds):
            data = data.with_ids_of(listing.categories.values())
    for path in names:
        require_on_photo(prompts, Photo(path, use_exif=exif != "ignore"))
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
        assert task.predict is not None
        with torch.inference_mode():
            prediction = task.predict(data, network, photo, given)
        fields |= _save_images(prediction, folder, names[path])
        return [fields | record for record in prediction.records]

    records, errors = list[Record](), dict[Path, str]()
    try:
        for photo in track(list(names)):
            try:
                records.extend(predict_photo(photo))
            except ValueError as error:
                errors[photo] = str(error)
                log(f"error: {error}")
    finally:  # An interrupted call keeps what it has found.
        exported = task.export(data, records, folder) if task.export else {}
        for file_name, content in {"results.json": records, **exported}.items():
            with writing.creating(folder / file_name) as file:
                file.write(json.dumps(content).encode())
    return Results(folder, records, errors)
