"""Following objects through a video, and saving a record for each frame and an overlay."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyops._extras import require
from pyops.io.records import Journal, RecordFile, write_records
from pyops.io.summary import counted
from pyops.io.video import Video, open_video, parse_frames
from pyops.models.common import drawing
from pyops.models.common.object_prompt import ObjectPrompt
from pyops.models.common.progress import Log, Progress
from pyops.models.common.task import Prompts, Record
from pyops.models.engine.prompts import object_prompts

#: From frames and the prompts for the first of them, the records of each frame's objects.
Tracker = Callable[[Iterable[Tensor], Mapping[int, ObjectPrompt]], Iterator[list[Record]]]


@dataclass(frozen=True)
class Job:
    """What `predict` is asked to do, after every check that needs no model."""

    video: Video
    frames: range
    prompt_frame: int
    prompts: dict[int, ObjectPrompt]


def plan(paths: Sequence[Path], options: dict[str, Any]) -> Job:
    require("models", "av")  # Also for a folder, whose overlay is a video.
    prompts, (start, stop) = object_prompts(options), parse_frames(options.get("frames", ":"))
    video = open_video(paths, stop, use_exif=options.get("exif") != "ignore")
    frames, prompt_frame = range(start, len(video)), options.get("prompt_frame", start)
    damage = f". {video.errors[video.path]}" if video.path in video.errors else ""
    if not frames:
        has = counted(len(video), "frames")
        raise ValueError(f"{video.path} has {has}, and none in {options['frames']}{damage}")
    if prompt_frame not in frames:
        raise ValueError(
            f"--prompt-frame must be from {frames[0]} to {frames[-1]}, got {prompt_frame!r}{damage}"
        )
    prompt_frame = int(prompt_frame)
    if not list(video.read(range(prompt_frame, prompt_frame + 1))):
        raise ValueError(video.errors[video.file_of(prompt_frame)])
    for prompt in prompts.values():
        prompt.require_on(video.size, video.file_of(prompt_frame))
    return Job(video, frames, prompt_frame, prompts)


def _follow(job: Job, tracker: Tracker, numbers: range) -> Iterator[Record]:
    video, taken = job.video, []

    def photos() -> Iterator[Tensor]:
        for number, photo in video.read(numbers):
            taken.append(number)
            yield photo

    for objects in tracker(photos(), job.prompts):
        number = taken.pop(0)
        file_name, time = str(video.file_of(number)), round(video.time_of(number), 6)
        yield {"file_name": file_name, "frame": number, "time": time, "objects": objects}


def _in_order(journal: Journal, prompt_frame: int) -> Iterator[Record]:
    """The journal goes from the prompted frame forwards, and then turns to go backwards."""
    turn = bisect.bisect_left(journal, True, key=lambda record: record["frame"] < prompt_frame)
    for place in itertools.chain(reversed(range(turn, len(journal))), range(turn)):
        yield journal[place]


def _prompts_on(picture: Tensor, prompts: Iterable[ObjectPrompt]) -> Tensor:
    boxes, points, masks = [], list[list[float]](), []
    for prompt in prompts:
        points += [[*point, 1] for point in prompt.points]
        points += [[*point, 0] for point in prompt.negative_points]
        if prompt.box is not None:
            boxes.append(prompt.box)
        if prompt.mask is not None:
            masks.append(prompt.mask)
    given = Prompts(boxes=torch.tensor(boxes) if boxes else None, points=torch.tensor(points))
    return drawing.prompts_on(picture, given, torch.stack(masks).any(dim=0) if masks else None)


def _overlays(job: Job, records: RecordFile, log: Log) -> Iterator[tuple[float, Tensor]]:
    first, colours = records[0], drawing.palette(len(job.prompts))
    photos = job.video.read(range(first["frame"], records[-1]["frame"] + 1))
    with Progress("overlay", len(records), log) as progress:
        for done, (record, (number, photo)) in enumerate(zip(records, photos, strict=True), 1):
            objects = record["objects"]
            in_view = [place for place, found in enumerate(objects) if found["area"]]
            named = [objects[place] | {"name": f"#{objects[place]['id']}"} for place in in_view]
            picture = drawing.objects_on(photo, named, colours[in_view])
            if number == job.prompt_frame:
                picture = _prompts_on(picture, job.prompts.values())
            yield record["time"] - first["time"], picture
            progress.update(done)


def run(job: Job, tracker: Tracker, folder: Path, log: Log) -> RecordFile:
    """Follows the objects from the prompted frame to the last, and then back to the first."""
    from pyops.io.video_writer import write_video

    video, frames = job.video, job.frames
    height, width = video.size
    counts = f"{counted(len(job.prompts), 'objects')} through {counted(len(frames), 'frames')}"
    log(f"Following {counts} of {width} x {height}, into {folder}")
    found = _follow(job, tracker, range(job.prompt_frame, frames.stop))
    if job.prompt_frame > frames.start:
        earlier = _follow(job, tracker, range(job.prompt_frame, frames.start - 1, -1))
        found = itertools.chain(found, itertools.islice(earlier, 1, None))
    journal = Journal(folder / "unfinished.jsonl")
    try:
        with Progress("frame", len(frames), log) as progress:
            for record in found:
                journal.append(record)
                progress.update(len(journal))
    finally:  # An interrupted call keeps what it has found.
        records = write_records(folder / "results.json", _in_order(journal, job.prompt_frame))
        journal.path.unlink()
        if 0 < len(records) < len(frames):
            log(f"{folder} has {len(records)} of the {len(frames)} frames")
        if records:
            write_video(
                folder / "overlay.mp4", _overlays(job, records, log), video.size, video.rate
            )
    return records
