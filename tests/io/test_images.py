"""Photos and maps as users save them."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from pyops.io import writing
from pyops.io.folders import find_photos, list_images
from pyops.io.images import Photo, read_depth, read_header, read_photo, read_values

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)


def tagged(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def save_deep(path, pixels, maximum=65535):
    """Pillow can write neither 16-bit colour nor a PGM's maximum."""
    pixels = np.ascontiguousarray(pixels, np.uint16)
    if path.suffix in (".pgm", ".ppm"):
        header = f"P{3 + pixels.ndim} {pixels.shape[1]} {pixels.shape[0]} {maximum}\n"
        path.write_bytes(
            header.encode() + pixels.astype(">u2" if maximum > 255 else "u1").tobytes()
        )
    else:
        codecs = pytest.importorskip("imagecodecs")
        encode = codecs.png_encode if path.suffix == ".png" else codecs.tiff_encode
        path.write_bytes(encode(pixels))
    return path


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16"])
def test_photos(mode, tmp_path):
    path = tmp_path / ("photo.tif" if mode == "CMYK" else "PHOTO é.PNG")
    photo = Image.fromarray(GREY.astype(np.uint16) * 257 if mode == "I;16" else GREY)
    photo.convert(mode).save(path)
    torch.testing.assert_close(read_photo(path), torch.tensor(GREY).expand(3, 4, 6) / 255)


@pytest.mark.parametrize("ending", ["png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_a_photo_as_pillow_does(orientation, ending, tmp_path):
    path, stored = tmp_path / f"a.{ending}", Image.fromarray(GREY)
    stored.save(path, exif=tagged(orientation), lossless=True)
    with Image.open(path) as opened:
        upright = np.asarray(ImageOps.exif_transpose(opened).convert("L"))
    assert (read_photo(path)[0] * 255).round().tolist() == upright.tolist()
    assert (read_photo(Photo(path, use_exif=False))[0] * 255).round().tolist() == GREY.tolist()
    assert (read_header(path).stored_size, read_header(path).upright_size) == (
        (4, 6),
        upright.shape,
    )


def test_a_large_photo_is_scaled_down(tmp_path):
    Image.new("RGB", (128, 100)).save(tmp_path / "wide.jpg")
    assert read_photo(tmp_path / "wide.jpg", 64).shape == (3, 50, 64)


@pytest.mark.parametrize(
    "name", ["grey.png", "rgb.png", "grey.tif", "rgb.tif", "grey.pgm", "rgb.ppm"]
)
@pytest.mark.parametrize("bits", [10, 12, 16])
def test_a_deep_photo_keeps_its_own_range(bits, name, tmp_path):
    white = 2**bits - 1
    levels = np.linspace(0, white, 1024).round().reshape(32, 32)
    pixels = levels if "grey" in name else np.dstack([levels, levels.T, white - levels])
    expected = torch.tensor(np.atleast_3d(pixels) / white).permute(2, 0, 1).expand(3, 32, 32)
    torch.testing.assert_close(read_photo(save_deep(tmp_path / name, pixels)), expected.float())


@pytest.mark.parametrize(
    ("name", "channels"), [("a.png", 2), ("a.png", 3), ("a.png", 4), ("a.tif", 3), ("a.ppm", 3)]
)
def test_a_deep_map_with_equal_channels(name, channels, tmp_path):
    path = save_deep(tmp_path / name, np.full((4, 6, channels), 1500))
    assert read_depth(path).unique().tolist() == read_values(path).unique().tolist() == [1500]


@pytest.mark.parametrize("maximum", [3, 255, 4095])
def test_a_pgms_labels_are_not_rescaled(maximum, tmp_path):
    assert read_values(save_deep(tmp_path / "a.pgm", [[0, 1, 3]], maximum)).tolist() == [[0, 1, 3]]


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "I;16", "1"])
def test_maps(mode, tmp_path):
    values = {"I;16": GREY.astype(np.uint16) * 200, "1": GREY > 99}.get(mode, GREY)
    image = Image.fromarray(values)
    if mode == "P":
        image.putpalette(range(255, 0, -1))
    (image if mode in ("P", "I;16") else image.convert(mode)).save(tmp_path / "map.png", bits=8)
    assert read_values(tmp_path / "map.png").tolist() == values.astype(int).tolist()


@pytest.mark.parametrize("mode", ["LA", "RGBA"])
def test_a_map_is_refused_if_its_transparency_matters(mode, tmp_path):
    def read(*pixels):
        Image.fromarray(np.array([pixels], np.uint8)).convert(mode).save(tmp_path / "map.png")
        return read_values(tmp_path / "map.png").tolist()

    assert read((0, 0), (1, 255), (2, 128)) == [[0, 1, 2]]
    with pytest.raises(ValueError, match=r"map\.png .* transparency"):
        read((0, 0), (1, 255), (1, 0))


def test_an_optimisers_palette_of_greys(tmp_path):
    image = Image.fromarray(np.eye(2, dtype=np.uint8))
    image.putpalette([255, 255, 255, 0, 0, 0])
    image.save(tmp_path / "map.png")
    assert read_values(tmp_path / "map.png").tolist() == [[0, 255], [255, 0]]


@pytest.mark.parametrize("read", [read_values, read_depth])
@pytest.mark.parametrize(("name", "cause"), [("map.png", "is in colour"), ("map.JPG", "is a JPEG")])
def test_maps_whose_values_are_lost(name, cause, read, tmp_path):
    Image.new("RGB", (4, 4), (128, 0, 0)).save(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name} {cause}"):
        read(tmp_path / name)


def test_real_sensor_depth_has_holes(data):
    depth = read_depth(data / "rgbd_metric/frame-000150.depth.png")
    assert 0.09 < (depth == 0).float().mean() < 0.13
    assert 900 < depth[depth > 0].min() < depth.max() < 3000


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return [folder / name for name in names]


def test_exactly_the_users_photos(tmp_path):
    folder = tmp_path / "photos"
    photos = touch(folder, "1.jpg", "2.jfif", "3.avif", "b/2.PNG")
    touch(folder, "._1.jpg", "Thumbs.db", ".cache/1.jpg", "c.png/a", "__MACOSX/1.jpg")
    touch(writing.new_folder(folder / "results", "unet"), "1.overlay.jpg")
    touch(tmp_path, "elsewhere/4.jpg", "neighbour/5.jpg")
    for name, target in {"linked": "../elsewhere", "again": "b", "loop": ".", "up": ".."}.items():
        (folder / name).symlink_to(target)
    assert find_photos([folder, photos[0]]) == [*photos, folder / "linked/4.jpg"]
    with pytest.raises(ValueError, match="has no file that ends in"):
        list_images(folder / "c.png")
