"""Writing pictures as an MP4 file that any player opens."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace
from torch import Tensor

from pyops.io import writing
from pyops.io.images import Size

_TICKS_PER_SECOND = 90_000
# x264's settings. At a constant rate factor of 18, thin lines and small text stay sharp.
_QUALITY = {"crf": "18", "preset": "veryfast"}


def write_video(
    path: Path, pictures: Iterable[tuple[float, Tensor]], size: Size, rate: float
) -> None:
    """`pictures` gives each one's time in seconds, and its RGB in [0, 1] as [3, H, W].

    Players need even sides, so an odd side gets its last row or column twice.
    """
    height, width = size
    padding = (0, height % 2), (0, width % 2), (0, 0)
    # FFmpeg gets the file's name, because an interrupt is lost in a call back into Python.
    with (
        writing.creating(path) as file,
        av.open(f"file:{file.name}", "w", format="mp4") as container,
    ):
        stream = container.add_stream("h264", Fraction(rate).limit_denominator(1001), _QUALITY)
        codec, time_base = stream.codec_context, Fraction(1, _TICKS_PER_SECOND)
        codec.height, codec.width = height + height % 2, width + width % 2
        codec.pix_fmt, codec.time_base = "yuv420p", time_base
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
        # With frames that are out of order, MP4 gets the duration of uneven times wrong.
        codec.max_b_frames = 0
        tick = -1
        for time, picture in pictures:
            pixels = (picture * 255).round().byte().permute(1, 2, 0).numpy()
            frame = av.VideoFrame.from_ndarray(np.pad(pixels, padding, "edge"), "rgb24").reformat(
                format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
            )
            tick = max(round(time * _TICKS_PER_SECOND), tick + 1)
            frame.pts, frame.time_base = tick, time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
