"""The frames of a video file, as a player shows them. PyAV decodes them."""

import bisect
import contextlib
import itertools
import os
from array import array
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
import torch
from av.container import InputContainer
from av.sidedata.sidedata import Type as SideData
from torch import Tensor

from pyops.io.summary import counted

# FFmpeg goes by a file's content and not its name, and some of its formats are playlists that name
# other files or addresses. These formats all hold their own pictures.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,dv,nut,gif,apng,"
    "h264,hevc,m4v,mpegvideo,ivf,obu,yuv4mpegpipe"
)
# Frames a second, for a file that has neither times nor a rate.
_DEFAULT_RATE = 25
# A whole file's packets can end this many seconds before the duration that it states.
_DURATION_SLACK = 0.5
# The most places by which H.264 and HEVC move a frame for decoding.
_MAX_REORDERING = 16
# The decoded frames that are held at once, when reading backwards.
_BACKWARD_BATCH = 16


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    options = {"protocol_whitelist": "file", "format_whitelist": _FORMATS}
    try:
        # Without "file:", a name with a colon in it would be taken for an address.
        container = av.open(f"file:{os.path.abspath(path)}", container_options=options)
    except OSError as error:
        raise ValueError(f"{path} could not be read: {error.strerror}") from None
    except av.FFmpegError:
        raise ValueError(
            f"{path} could not be read as a video. It is another kind of file, such as a photo or "
            "a playlist, or it is cut short before its index"
        ) from None
    with container:
        cover = av.stream.Disposition.attached_pic
        streams = [stream for stream in container.streams.video if not stream.disposition & cover]
        if not streams:
            raise ValueError(f"{path} has no video stream")
        if streams[0].codec_context is None:
            raise ValueError(f"{path} is in a codec that PyAV cannot decode. Save it as H.264")
        yield container, streams[0]


class _Decoder:
    """Iterates over a stream's frames. Like a player, it passes over what it cannot decode."""

    def __init__(self, container: InputContainer, stream: av.VideoStream) -> None:
        self.container, self.stream = container, stream
        self.is_damaged = False
        #: In seconds: how far the packets of any stream have reached.
        self.end = 0.0

    def _packets(self) -> Iterator[av.Packet]:
        try:
            for packet in self.container.demux():
                if packet.pts is not None and packet.time_base:
                    end = (packet.pts + (packet.duration or 0)) * packet.time_base
                    self.end = max(self.end, float(end))
                if packet.size and packet.stream_index == self.stream.index:
                    self.is_damaged |= packet.is_corrupt
                    yield packet
        except av.FFmpegError:
            self.is_damaged = True

    def __iter__(self) -> Iterator[av.VideoFrame]:
        for packet in itertools.chain(self._packets(), [None]):  # None flushes the decoder.
            try:
                for frame in self.stream.codec_context.decode(packet):
                    self.is_damaged |= frame.is_corrupt
                    yield frame
            except av.FFmpegError:
                self.is_damaged = True


def _display_matrix(frame: av.VideoFrame) -> np.ndarray:
    """2 x 2. A player shows the stored point (x, y) at (x, y) @ matrix, up to scale and offset."""
    stored = frame.side_data.get(SideData.DISPLAYMATRIX)
    if stored is None:
        return np.eye(2)
    return np.frombuffer(bytes(stored), np.int32).reshape(3, 3)[:2, :2].astype(float)


def _upright(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Turns and mirrors [H, W, C] pixels. The angle is rounded to quarter turns."""
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels, matrix = pixels.swapaxes(0, 1), matrix[::-1]
    if matrix[0, 0] < 0:
        pixels = pixels[:, ::-1]
    if matrix[1, 1] < 0:
        pixels = pixels[::-1]
    return pixels


class VideoFile:
    """Decodes the first `limit` frames once, to count them and to find any damage."""

    def __init__(self, path: Path, limit: int | None, use_rotation: bool) -> None:
        self.path, self.errors = path, dict[Path, str]()
        self._timestamps, self._keyframes = array("q"), array("q")
        with _opened(path) as (container, stream):
            decoder, count = _Decoder(container, stream), 0
            for frame in itertools.islice(decoder, limit):
                if count == 0:
                    self._matrix = _display_matrix(frame) if use_rotation else np.eye(2)
                    # Camcorders and DVDs store pixels that are not square.
                    width = max(round(frame.width * (stream.sample_aspect_ratio or 1)), 1)
                    self._unturned_size = frame.height, width
                if frame.pts is not None:
                    self._timestamps.append(frame.pts)
                if frame.key_frame:
                    self._keyframes.append(count)
                count += 1
            if count == 0:
                raise ValueError(f"{path} has no frame that can be decoded")
            self.rate = float(stream.guessed_rate or _DEFAULT_RATE)
            self._set_times(count, float(stream.time_base or 0))
            is_guessed = container.duration_estimation_method == "bitrate"
            duration = 0 if is_guessed else (container.duration or 0) / av.time_base
        frames = counted(count, "frames")
        if count != limit and 0 < decoder.end < duration - max(_DURATION_SLACK, 2 / self.rate):
            self.errors[path] = (
                f"{path} is cut short: it ends after {decoder.end:.1f} of its {duration:.1f} "
                f"seconds. {frames} could be read"
            )
        elif decoder.is_damaged:
            self.errors[path] = f"{path} is damaged or cut short. {frames} could be read"
        height, width, _ = _upright(np.empty((*self._unturned_size, 0)), self._matrix).shape
        self.size = height, width

    def _set_times(self, count: int, time_base: float) -> None:
        timestamps = np.asarray(self._timestamps)
        has_times = len(timestamps) == count and time_base > 0
        # An AVI file can give its times in the order of decoding. In files that were joined end to
        # end they start again, and are of no use.
        if has_times and abs(timestamps.argsort() - np.arange(count)).max() <= _MAX_REORDERING:
            self._times = (np.sort(timestamps) - timestamps.min()) * time_base
        else:
            self._times = np.arange(count) / self.rate
        if not (has_times and (np.diff(timestamps) > 0).all()):
            del self._keyframes[:]  # After a seek, nothing would show which frame it had reached.

    def __len__(self) -> int:
        return len(self._times)

    def time_of(self, number: int) -> float:
        return float(self._times[number])

    def file_of(self, number: int) -> Path:
        return self.path

    def _decode_from(self, first: int) -> Iterator[av.VideoFrame]:
        place = bisect.bisect_right(self._keyframes, first)
        nearest = self._keyframes[max(place - 2, 0) : place]
        # MPEG-TS seeks to just after a keyframe. A seek to the one before it then serves.
        for target in filter(None, reversed(nearest)):
            keyframe = nearest[-1]
            timestamp = self._timestamps[keyframe]
            with _opened(self.path) as (container, stream):
                try:
                    container.seek(self._timestamps[target], stream=stream)
                except av.FFmpegError:
                    break
                decoded = _Decoder(container, stream)
                frames = (f for f in decoded if f.pts is not None and f.pts >= timestamp)
                reached = next(frames, None)
                if reached is not None and reached.pts == timestamp and reached.key_frame:
                    frames_from_key = itertools.chain([reached], frames)
                    yield from itertools.islice(frames_from_key, first - keyframe, None)
                    return
        with _opened(self.path) as (container, stream):
            yield from itertools.islice(_Decoder(container, stream), first, None)

    def _decode(self, numbers: range) -> Iterator[tuple[int, av.VideoFrame]]:
        frames = self._decode_from(numbers.start)
        for number in numbers:
            if (frame := next(frames, None)) is None:
                raise ValueError(f"{self.path} has changed since it was opened")
            yield number, frame

    def _decode_backwards(self, numbers: range) -> Iterator[tuple[int, av.VideoFrame]]:
        for start in range(0, len(numbers), _BACKWARD_BATCH):
            yield from reversed(list(self._decode(numbers[start : start + _BACKWARD_BATCH][::-1])))

    def read(self, numbers: range) -> Iterator[tuple[int, Tensor]]:
        decode = self._decode if numbers.step > 0 else self._decode_backwards
        height, width = self._unturned_size  # A recorded call can change its size on the way.
        for number, frame in decode(numbers):
            pixels = frame.to_ndarray(width=width, height=height, format="rgb24")
            channels = _upright(pixels, self._matrix).transpose(2, 0, 1)
            yield number, torch.from_numpy(np.ascontiguousarray(channels, np.float32)).div_(255)
