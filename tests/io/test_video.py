"""Videos as people save them, read forwards and backwards, and the videos that we write."""

import http.server
import threading
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

pytest.importorskip("av")

from pyops.io import video_file
from pyops.io.video import open_video
from pyops.io.video_writer import write_video
from tests.videos import av, decode, moving_squares, save_video, set_display_matrix

FRAMES = moving_squares(50)
NOISE = np.random.default_rng(0).integers(0, 256, FRAMES.shape, np.uint8)


def read(video, numbers=None):
    """As [T, H, W, 3] bytes."""
    photos = [photo for _, photo in video.read(numbers or range(len(video)))]
    return (torch.stack(photos) * 255).round().byte().permute(0, 2, 3, 1).numpy()


def assert_alike(found, expected):
    assert found.shape == expected.shape
    assert np.abs(found.astype(int) - expected).mean(axis=(1, 2, 3)).max() < 5


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "h264", {"sound": 4}),
        ("open.mp4", "h264", {"x264-params": "open-gop=1:bframes=3:b-adapt=0"}),
        ("a.mov", "hevc", {"pix_fmt": "yuv420p10le", "x265-params": "log-level=none:pools=1"}),
        ("a.mkv", "h264", {"sound": 4}),
        ("a.webm", "vp8", {}),
        ("a.ts", "h264", {}),
        ("a.avi", "h264", {}),
        ("b.avi", "mpeg4", {"bf": "2"}),
        ("a.mpg", "mpeg2video", {"bf": "2"}),
        ("raw.h264", "h264", {}),
        ("a.gif", "gif", {"pix_fmt": "rgb8"}),
        ("10:30 %d, é?.mp4", "h264", {}),
    ],
)
def test_any_part_in_either_direction_is_what_one_pass_gives(name, codec, options, tmp_path):
    path = save_video(tmp_path / name, FRAMES, codec, g="12", **options)
    video, expected = open_video([path]), decode(path)[1]
    assert (len(video), video.size, video.errors) == (50, (48, 64), {})
    assert video.time_of(49) == pytest.approx(49 / 25, abs=0.05)
    for numbers in range(50), range(26, 41), range(49, -1, -1), range(36, 10, -1):
        assert np.array_equal(read(video, numbers), expected[numbers])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_reading_backwards_takes_linear_time(name, tmp_path, monkeypatch):
    video = open_video([save_video(tmp_path / name, moving_squares(320), g="10")])
    decoded, iterate = [], video_file._Decoder.__iter__

    def counting(decoder):
        for frame in iterate(decoder):
            decoded.append(frame.pts)
            yield frame

    monkeypatch.setattr(video_file._Decoder, "__iter__", counting)
    assert [number for number, _ in video.read(range(319, -1, -1))] == list(range(320))[::-1]
    assert len(decoded) < 4 * 320


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((0, 1, -1, 0), Image.Transpose.ROTATE_270),  # A phone that is held upright.
        ((0, -1, 1, 0), Image.Transpose.ROTATE_90),
        ((-1, 0, 0, -1), Image.Transpose.ROTATE_180),
        ((-1, 0, 0, 1), Image.Transpose.FLIP_LEFT_RIGHT),
        ((0, 1, 1, 0), Image.Transpose.TRANSPOSE),
    ],
)
def test_a_phones_video_is_turned_upright(matrix, shown, tmp_path):
    path = save_video(tmp_path / "a.mov", FRAMES[:3])
    stored = decode(path)[1]
    set_display_matrix(path, *matrix)
    video = open_video([path])
    expected = np.stack([Image.fromarray(frame).transpose(shown) for frame in stored])
    assert video.size == expected.shape[1:3]
    assert np.array_equal(read(video), expected)
    assert np.array_equal(read(open_video([path], use_exif=False)), stored)


def test_pixels_that_are_not_square_are_stretched(tmp_path):
    video = open_video([save_video(tmp_path / "a.mp4", FRAMES[:2], aspect=Fraction(3, 2))])
    assert video.size == (48, 96)
    assert read(video)[0, 12, 27].tolist() == pytest.approx([255, 0, 0], abs=25)


def test_a_stream_that_changes_size_keeps_its_first(tmp_path):
    parts = [FRAMES[:2], FRAMES[2:4].repeat(2, axis=1).repeat(2, axis=2)]
    streams = [save_video(tmp_path / "part.h264", part, crf="5").read_bytes() for part in parts]
    (tmp_path / "a.h264").write_bytes(b"".join(streams))
    assert_alike(read(open_video([tmp_path / "a.h264"])), FRAMES[:4])


def test_odd_sizes_and_uneven_times_are_read_and_written(tmp_path):
    frames, times = moving_squares(5, 47, 63), [500, 510, 600, 1700, 1733]
    path = save_video(tmp_path / "a.mkv", frames, "ffv1", times=times, pix_fmt="bgr0")
    video, seconds = open_video([path]), [0, 0.01, 0.1, 1.2, 1.233]
    assert np.array_equal(read(video), frames)
    assert [video.time_of(number) for number in range(5)] == pytest.approx(seconds)
    assert not video.errors

    pictures = [(video.time_of(number), photo) for number, photo in video.read(range(5))]
    write_video(tmp_path / "b.mp4", pictures, video.size, video.rate)
    written_times, written = decode(tmp_path / "b.mp4")
    assert written_times == pytest.approx(seconds)
    assert written.shape == (5, 48, 64, 3)
    assert_alike(written[:, :47, :63], frames)
    assert written[0, 12, 12].tolist() == pytest.approx([255, 0, 0], abs=6)
    with pytest.raises(ValueError, match="is there already"):
        write_video(tmp_path / "b.mp4", pictures, video.size, video.rate)


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})]
)
def test_a_file_that_is_cut_short_gives_its_frames_and_says_so(name, options, tmp_path):
    path = save_video(tmp_path / name, NOISE, bf="0", **options)
    whole = decode(path)[1]
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    video = open_video([path])
    assert 10 < len(video) < 30
    assert "cut short" in video.errors[path]
    assert np.array_equal(read(video)[:-1], whole[: len(video) - 1])
    assert not open_video([path], 5).errors


def test_frames_after_damage_are_read_too(tmp_path):
    path = save_video(tmp_path / "a.mp4", NOISE, g="10")
    whole, content = decode(path)[1], bytearray(path.read_bytes())
    middle = len(content) // 2
    content[middle : middle + 3000] = bytes(3000)
    path.write_bytes(content)
    video = open_video([path])
    assert "is damaged" in video.errors[path]
    assert np.array_equal(read(video, range(len(video) - 1, -1, -1))[:10], whole[:-11:-1])


def test_files_that_were_joined_end_to_end(tmp_path):
    path = save_video(tmp_path / "a.ts", FRAMES[:20], g="10")
    part = decode(path)[1]
    path.write_bytes(path.read_bytes() * 2)
    video = open_video([path])
    assert video.time_of(39) == pytest.approx(39 / 25)
    assert np.array_equal(read(video, range(35, 40)), part[15:])


def test_what_is_no_video_is_refused(tmp_path):
    (tmp_path / "cut.mp4").write_bytes(save_video(tmp_path / "a.mp4", FRAMES).read_bytes()[:1500])
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "notes.txt").write_text("FFmpeg can draw a text as a video.\n" * 500)
    Image.fromarray(FRAMES[0]).save(tmp_path / "a.jpg")
    for name in "cut.mp4", "empty.mp4", "notes.txt", "a.jpg":
        with pytest.raises(ValueError, match=f"{name} could not be read as a video"):
            open_video([tmp_path / name])
    with (
        av.open(save_video(tmp_path / "b.mp4", FRAMES[:1], sound=1)) as both,
        av.open(tmp_path / "sound.mp4", "w") as container,
    ):
        stream = container.add_stream_from_template(both.streams.audio[0])
        for packet in both.demux(audio=0):
            if packet.size:
                packet.stream = stream
                container.mux(packet)
    with pytest.raises(ValueError, match="has no video stream"):
        open_video([tmp_path / "sound.mp4"])
    with pytest.raises(ValueError, match="give one video"):
        open_video([tmp_path / "a.mp4", tmp_path / "b.mp4"])


def test_no_address_or_other_file_is_opened(tmp_path):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    save_video(tmp_path / "private.ts", FRAMES[:3])
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/a.ts"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        for name, text in [
            ("remote.m3u8", playlist.format(address)),
            ("local.m3u8", playlist.format("private.ts")),
            ("list.mp4", "ffconcat version 1.0\nfile private.ts\n"),
        ]:
            (tmp_path / name).write_text(text)
            with pytest.raises(ValueError, match="could not be read as a video"):
                open_video([tmp_path / name])
        with pytest.raises(ValueError, match="no file or folder"):
            open_video([Path(address)])
        server.shutdown()
    assert requests == []


def test_a_folder_of_frames(tmp_path):
    for number, frame in enumerate(FRAMES[:12]):
        Image.fromarray(frame).save(tmp_path / f"frame{number}.png")
    for paths in [tmp_path], [tmp_path / "frame*.png"], sorted(tmp_path.iterdir()):
        assert np.array_equal(read(open_video(paths)), FRAMES[:12])

    (tmp_path / "frame3.png").write_text("no image")
    video = open_video([tmp_path], 5)
    assert [number for number, _ in video.read(range(4, -1, -1))] == [4, 2, 1, 0]
    assert list(video.errors) == [tmp_path / "frame3.png"]

    Image.new("RGB", (9, 7)).save(tmp_path / "poster.png")
    with pytest.raises(ValueError, match=r"frame0.png is 64 x 48 and .*poster.png is 9 x 7"):
        open_video([tmp_path])
    (tmp_path / "other").mkdir()
    Image.fromarray(FRAMES[0]).save(tmp_path / "other/0.png")
    with pytest.raises(ValueError, match="must be in one folder"):
        open_video([tmp_path])
