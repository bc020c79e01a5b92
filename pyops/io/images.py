"""The pixels of photos and maps, as people save them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin
from torch import Tensor

from pyops._extras import require
from pyops.io.classes import Colour

#: (H, W).
Size = tuple[int, int]

# The depths of cameras that store their pixels in 16-bit files.
_SENSOR_BITS = (8, 10, 12, 14, 16)
# Besides 0, some depth sensors write the largest 16-bit number where they saw nothing.
_SATURATED_DEPTH = 65535
# For each EXIF orientation: whether to mirror, and then the quarter turns anticlockwise.
_TURNS = {
    1: (False, 0),
    2: (True, 0),
    3: (False, 2),
    4: (True, 2),
    5: (True, 1),
    6: (False, 3),
    7: (True, 3),
    8: (False, 1),
}
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}


def size_from(height: Any, width: Any) -> Size | None:
    """A size that labels state, or None if they have a placeholder such as null or 0."""
    try:
        size = int(float(height)), int(float(width))
    except (TypeError, ValueError, OverflowError):
        return None
    return size if min(size) > 0 else None


@contextlib.contextmanager
def _opened(path: Path, what: str) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, RuntimeError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} could not be read as {what}: {error}") from None


def _orientation(image: ImageFile.ImageFile) -> int:
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    return orientation if orientation in _TURNS else 1


def _turned(pixels: np.ndarray, orientation: int) -> np.ndarray:
    is_mirrored, turns = _TURNS[orientation]
    return np.rot90(pixels[:, ::-1] if is_mirrored else pixels, turns)


@dataclass(frozen=True)
class Header:
    stored_size: Size
    #: The EXIF tag, from 1 to 8. At 1 the pixels are stored upright.
    orientation: int

    @property
    def upright_size(self) -> Size:
        height, width = self.stored_size
        return (width, height) if self.orientation >= 5 else (height, width)


def read_header(path: Path) -> Header:
    with _opened(path, "an image") as image:
        width, height = image.size
        if isinstance(image, TiffImagePlugin.TiffImageFile):  # Its `size` is the upright one.
            width, height = (image.tag_v2[tag] for tag in (256, 257))
        return Header((height, width), _orientation(image))


def _read_deep(path: Path, image: ImageFile.ImageFile) -> tuple[np.ndarray, int | None] | None:
    """The stored values and any stated maximum, of the files whose values Pillow would change.

    It cuts 16-bit colour to 8 bits, and rescales a PGM or PPM by its maximum.
    """
    if image.format == "PPM" and image.mode not in ("1", "F"):
        require("models", "netpbmfile")
        import netpbmfile

        with netpbmfile.NetpbmFile(path) as file:
            pixels = file.asarray()
            return pixels.astype(pixels.dtype.newbyteorder("=")), file.maxval
    if image.mode in ("RGB", "RGBA", "LA") and image.format in ("PNG", "TIFF"):
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            is_deep = 16 in image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, ())
        else:
            is_deep = any(";16" in str(tile.args) for tile in image.tile)
        if is_deep:
            require("models", "imagecodecs")
            import imagecodecs

            decode = imagecodecs.png_decode if image.format == "PNG" else imagecodecs.tiff_decode
            pixels = decode(path.read_bytes())
            is_planar = image.format == "TIFF" and image.getexif().get(284) == 2
            return (np.moveaxis(pixels, 0, 2) if is_planar else pixels), None
    return None


def _read_pixels(
    path: Path, image: ImageFile.ImageFile, mode: str | None, use_exif: bool
) -> tuple[np.ndarray, int | None]:
    """[H, W] or [H, W, 3], and any stated maximum. 8-bit pixels are converted to `mode`."""
    deep = _read_deep(path, image)  # First, because looking for EXIF can load the pixels.
    orientation = _orientation(image)
    if deep:
        pixels, maximum = deep
    else:
        is_wide = image.mode in ("I", "F") or image.mode.startswith("I;16")
        pixels, maximum = np.asarray(image if is_wide or not mode else image.convert(mode)), None
        if image.format == "TIFF":  # Pillow has turned it upright already.
            pixels = _turned(pixels, _INVERSE_ORIENTATIONS.get(orientation, orientation))
    if pixels.ndim == 3:  # Transparency is dropped.
        pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    return (_turned(pixels, orientation) if use_exif else pixels), maximum


def _white(pixels: np.ndarray, stated: int | None) -> int:
    """A 16-bit file often holds 10, 12 or 14 bits, and seldom says so."""
    if stated and stated != 2**16 - 1:
        return stated
    if pixels.itemsize == 1:
        return 255
    brightest = int(pixels.max())
    return next(2**bits - 1 for bits in _SENSOR_BITS if brightest < 2**bits)


@dataclass(frozen=True)
class Photo:
    """A photo, and which way up its labels take it."""

    path: Path
    use_exif: bool = True

    def __str__(self) -> str:
        return str(self.path)


def read_photo(source: Path | Photo, longest_side: int | None = None) -> Tensor:
    """RGB in [0, 1], as [3, H, W], scaled down to `longest_side` if it is larger.

    It is turned upright by its EXIF tag, unless it is a `Photo` that says otherwise.
    """
    path, use_exif = (source.path, source.use_exif) if isinstance(source, Photo) else (source, True)
    with _opened(path, "a photo") as image:
        pixels, maximum = _read_pixels(path, image, "RGB", use_exif)
    if pixels.dtype.kind != "u" or pixels.itemsize > 2:
        raise ValueError(f"{path} has pixels of unknown range. Save it with 8 or 16 bits")
    channels = np.atleast_3d(pixels).transpose(2, 0, 1)
    photo = torch.from_numpy(np.ascontiguousarray(channels, np.float32))
    photo = photo.div_(_white(pixels, maximum)).clamp_(max=1).expand(3, -1, -1).contiguous()
    if longest_side and (scale := longest_side / max(photo.shape[1:])) < 1:
        size = [max(round(side * scale), 1) for side in photo.shape[1:]]
        resized = torch.nn.functional.interpolate(photo[None], size, mode="bicubic", antialias=True)
        photo = resized[0].clamp_(0, 1)
    return photo


@dataclass(frozen=True)
class Map:
    """One number for each pixel."""

    #: [H, W]: int64, or float32 from a floating TIFF.
    values: Tensor
    #: Each value's colour, if they index a palette of colours.
    palette: list[Colour] | None = None
    #: Whether the file is in full colour, and each value is 0xRRGGBB.
    is_colour: bool = False
    #: Whether the file has one bit for each pixel, so that 1 may stand for 255.
    is_bilevel: bool = False

    def colours(self) -> Tensor:
        """Each pixel's colour as 0xRRGGBB. Grey values must be from 0 to 255."""
        if self.palette:
            return torch.tensor([pack(colour) for colour in self.palette])[self.values]
        return self.values if self.is_colour else self.values * pack((1, 1, 1))


def pack(colour: Colour) -> int:
    return int.from_bytes(bytes(colour))


def unpack(value: int) -> Colour:
    return value >> 16, value >> 8 & 255, value & 255


def _hides_labels_in_alpha(image: ImageFile.ImageFile) -> bool:
    """Whether some colour is both shown and transparent, as where an editor's eraser has been."""
    if image.mode not in ("RGBA", "LA"):
        return False
    is_shown = np.asarray(image.getchannel("A")) > 0
    if is_shown.all() or not is_shown.any():
        return False
    colours = np.asarray(image.convert("RGB")) @ np.array([1 << 16, 1 << 8, 1])
    return bool(np.isin(colours[~is_shown], colours[is_shown]).any())


def read_map(path: Path, *, use_exif: bool = True, allow_jpeg: bool = False) -> Map:
    """The stored values.

    A palette of colours gives its indices. One of greys gives the greys, because that is how
    optimisers store a grey image. Three equal channels count as one.
    """
    with _opened(path, "a map") as image:
        flat = (image.getpalette() or []) if image.mode in ("P", "PA") else []
        palette = list(zip(flat[0::3], flat[1::3], flat[2::3], strict=True))
        is_grey = all(red == green == blue for red, green, blue in palette)
        if len(set(palette)) == 1 and len(palette) > 1:  # It was never filled in.
            palette, is_grey = [], True
        is_bilevel = image.mode == "1"
        is_jpeg = image.format in ("JPEG", "MPO")
        mode = "L" if palette and is_grey else "RGB" if image.mode == "CMYK" else None
        pixels, _ = _read_pixels(path, image, mode, use_exif)
        needs_alpha = pixels.itemsize == 1 and _hides_labels_in_alpha(image)
    if needs_alpha:
        raise ValueError(
            f"{path} has pixels that differ only in their transparency, which is not read. "
            "Save it without transparency, with a colour of its own for the background"
        )
    if is_jpeg and not allow_jpeg:
        raise ValueError(f"{path} is a JPEG, whose compression changes values. Save maps as PNG")
    if pixels.ndim == 3 and (pixels == pixels[..., :1]).all():
        pixels = pixels[..., 0]
    if pixels.ndim == 3 and pixels.itemsize > 1:
        raise ValueError(f"{path} is in 16-bit colour. A map must be grey, or 8-bit colour")
    kind = np.float32 if pixels.dtype.kind == "f" else np.int64
    values = torch.from_numpy(np.ascontiguousarray(pixels, kind))
    if values.dim() == 3:
        red, green, blue = values.unbind(2)
        return Map(red << 16 | green << 8 | blue, is_colour=True)
    if is_grey:
        return Map(values, is_bilevel=is_bilevel)
    return Map(values, palette + [(0, 0, 0)] * (256 - len(palette)))


def read_values(path: Path, *, use_exif: bool = True) -> Tensor:
    """[H, W] values of a map that is not in full colour."""
    found = read_map(path, use_exif=use_exif)
    if found.is_colour:
        raise ValueError(
            f"{path} is in colour, and must have one number for each pixel. Save it as a grey PNG"
        )
    return found.values


def read_depth(path: Path, *, use_exif: bool = True) -> Tensor:
    """Float32 [H, W], and 0 where it is missing."""
    found = read_map(path, use_exif=use_exif)
    if found.is_colour or found.palette:
        raise ValueError(
            f"{path} is in colour, and must have one depth for each pixel. Save it as a grey PNG"
        )
    depth = found.values.float()
    return depth.where(depth.isfinite() & (depth > 0) & (depth != _SATURATED_DEPTH), 0)
