"""One image file's pixels, with all of their bits."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from fedq_common.data.arrays import Array

# Not all that Pillow knows: for some others it starts another program.
FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
MODES = {1: "L", 3: "RGB", 4: "RGBA"}

_BITS_PER_SAMPLE, _PLANAR_CONFIGURATION = 258, 284  # TIFF tags
_WHITE = 65_535
_PER_BYTE = 257  # 65,535 / 255
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # As in Pillow's conversion.


class Unfit(Exception):
    """Says what is wrong with a file, to follow its name."""


class Picture(NamedTuple):
    pixels: Array  # by channel, row and column
    bits: int
    # Some of it is transparent, and that was dropped.
    loses_alpha: bool
    # Nothing else in it varies.
    is_only_alpha: bool


def picture_in(file: Path, shape: list[int] | None, divide_by: float | None) -> Picture:
    """Values are as stored, for `divide_by` to scale. Without that, white is 255 at any depth."""
    channels = shape[0] if shape else 3
    with Image.open(file, formats=FORMATS) as opened:
        # A camera's JPEG may carry a preview as a second frame.
        if getattr(opened, "n_frames", 1) > 1 and opened.format != "MPO":
            raise Unfit("has several frames")
        if (bits := _bits_of(opened)) == 32 and not divide_by:
            raise Unfit("has 32-bit pixels or signed ones, whose range is unknown; set `divide_by`")
        image = ImageOps.exif_transpose(opened)
    if bits == 8:
        pixels = _from_bytes(image, shape)
    elif bits == 16:
        pixels = _from_words(_deep_values(file, image), shape, divide_by)
    elif channels == 4:
        raise Unfit("has 32-bit pixels, for which `shape` needs 1 or 3 channels")
    elif not np.isfinite(pixels := _from_values(np.asarray(image), shape)).all():
        raise Unfit("has a NaN or an infinity")
    if channels == 4 or not image.has_transparency_data:
        return Picture(pixels, bits, False, False)
    *colours, alpha = (band.getextrema() for band in image.convert("RGBA").split())
    is_flat = all(low == high for low, high in colours)
    return Picture(pixels, bits, alpha != (255, 255), is_flat and alpha[0] != alpha[1])


def _bits_of(image: Any) -> int:
    """From the file's header, since Pillow opens 16-bit colour as if it had 8."""
    if image.format == "PPM" and image.mode != "F":
        args = image.tile[0][3]
        if image.mode == "I" or (isinstance(args, tuple) and args[1] not in range(256)):
            raise Unfit("is a 16-bit PPM or PGM; save it as PNG or TIFF")
    if image.mode in ("I", "F"):
        return 32
    if image.format == "TIFF":
        return 16 if max(image.tag_v2.get(_BITS_PER_SAMPLE, [1])) > 8 else 8
    return 16 if image.format == "PNG" and ";16" in image.tile[0][3] else 8


def _from_bytes(image: Image.Image, shape: list[int] | None) -> Array:
    if image.mode == "P":  # Pillow warns when it drops a palette's transparency.
        image = image.convert("RGBA")
    image = image.convert(MODES[shape[0] if shape else 3])
    return np.atleast_3d(_resized(image, shape)).transpose(2, 0, 1)


def _from_words(values: Array, shape: list[int] | None, divide_by: float | None) -> Array:
    if divide_by in (None, 255) and not (values % _PER_BYTE).any():
        # It was widened from 8 bits, and gives just what the original would.
        original = Image.fromarray((values // _PER_BYTE).astype(np.uint8))
        return _from_bytes(original, shape).astype(np.float32)
    used = np.atleast_3d(values)[..., : max(3, shape[0]) if shape else 3]
    if divide_by == 255 and used.max() > 255:
        raise Unfit(
            "is 16-bit, with values above a `divide_by` of 255; "
            "set that to the value of white, such as 4095, or remove it for 65535"
        )
    if divide_by:
        return _from_values(values, shape, opaque=divide_by)
    return _from_values(values, shape, opaque=_WHITE) / np.float32(_PER_BYTE)


def _from_values(values: Array, shape: list[int] | None, opaque: float = 0) -> Array:
    """As `_from_bytes`, without rounding."""
    planes, channels = np.atleast_3d(values).astype(np.float32), shape[0] if shape else 3
    bands = list(planes.transpose(2, 0, 1))
    if channels == 1:
        bands = bands if len(bands) == 1 else [(planes[..., :3] * _LUMA).sum(-1)]
    else:
        bands = [*(bands * 3 if len(bands) == 1 else bands), np.full_like(bands[0], opaque)]
    return np.stack([_resized(Image.fromarray(band), shape) for band in bands[:channels]])


def _resized(image: Image.Image, shape: list[int] | None) -> Array:
    return np.asarray(
        image.resize((shape[2], shape[1]), Image.Resampling.BILINEAR) if shape else image
    )


def _deep_values(file: Path, image: Image.Image) -> Array:
    if len(image.getbands()) == 1:
        return np.asarray(image)
    # Pillow keeps each sample's high byte. Told the opposite byte order, it keeps the low one.
    again: Any
    with Image.open(file, formats=FORMATS) as again:
        if again.format == "TIFF" and again.tag_v2.get(_PLANAR_CONFIGURATION, 1) != 1:
            raise Unfit("has 16-bit colour in separate planes; save it as PNG")
        is_grey = again.tile[0][3] == "LA;16B"  # Its four bytes can pass for four channels.
        again.tile = [_with_mode(tile, "RGBA" if is_grey else None) for tile in again.tile]
        low = np.asarray(ImageOps.exif_transpose(again))
    high: Array = np.asarray(image).astype(np.uint16) << 8
    high |= low[..., [1, 1, 1, 3]] if is_grey else low
    return high


def _with_mode(tile: Any, mode: str | None) -> Any:
    """With another raw mode: by default the same bands in the opposite byte order."""
    *head, args = tile
    if mode is None:
        bands, _, order = (args if isinstance(args, str) else args[0]).partition(";16")
        if bands not in ("RGB", "RGBA", "RGBX"):
            raise Unfit("has 16-bit colour that is not plain RGB or RGBA; save it as PNG")
        is_little = order == "L" or (order == "N" and sys.byteorder == "little")
        mode = f"{bands};16{'B' if is_little else 'L'}"
    # A named tuple in some versions of Pillow, and a plain one in others.
    return tuple.__new__(type(tile), (*head, mode if isinstance(args, str) else (mode, *args[1:])))
