"""Small video files, written without any code of ours."""

import struct
from fractions import Fraction

import numpy as np
import pytest

av = pytest.importorskip("av")


def moving_squares(count, height=48, width=64):
    """A red square goes right and a green one goes down, on a grey that brightens."""
    frames = np.empty((count, height, width, 3), np.uint8)
    for number, frame in enumerate(frames):
        frame[:] = 60 + 2 * (number % 60)
        step = 2 * (number % 12)
        frame[4:20, 4 + step : 20 + step] = 255, 0, 0
        frame[4 + step : 20 + step, -18:-2] = 0, 255, 0
    return frames


def save_video(
    path, frames, codec="h264", *, times=None, pix_fmt="yuv420p", aspect=None, sound=0, **options
):
    """`times` are in milliseconds, and `sound` is the seconds of a silent audio stream."""
    muxer = {"movflags": options.pop("movflags")} if "movflags" in options else {}
    with av.open(f"file:{path}", "w", options=muxer) as container:
        stream = container.add_stream(codec, 25, options)
        stream.codec_context.height, stream.codec_context.width, _ = frames[0].shape
        stream.codec_context.pix_fmt, time_base = (
            pix_fmt,
            Fraction(1, 25 if times is None else 1000),
        )
        stream.codec_context.time_base, stream.codec_context.thread_count = time_base, 1
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        audio = container.add_stream("aac", 8000, layout="mono") if sound else None
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = number if times is None else times[number], time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            samples = np.zeros((1, 8000 * sound), np.float32)
            silence = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(audio.encode(silence) + audio.encode())
    return path


def set_display_matrix(path, a, b, c, d):
    """In an MP4's track header, where a phone says how it was held."""
    content = bytearray(path.read_bytes())
    start = content.index(b"tkhd") + 44
    fixed_point = [value << 16 for value in (a, b, 0, c, d, 0, 0, 0)]
    content[start : start + 36] = struct.pack(">9i", *fixed_point, 1 << 30)
    path.write_bytes(content)


def decode(path):
    """Each frame's time, and the frames as [T, H, W, 3]."""
    with av.open(f"file:{path}") as container:
        frames = list(container.decode(video=0))
    pixels = np.stack([frame.to_ndarray(format="rgb24") for frame in frames])
    return [frame.time for frame in frames], pixels
