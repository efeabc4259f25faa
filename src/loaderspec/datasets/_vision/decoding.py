"""From an image file to an upright picture in RGB."""

import io
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import simplejpeg
from PIL import ExifTags, Image

from loaderspec._errors import DataError, NotTheRowsFaultError, warn
from loaderspec._storage import File

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(file: File, pixel_range: Sequence[float] | None) -> Image.Image:
    with file.open() as stream:
        picture = Image.open(stream)
        picture.load()
        return upright_rgb(picture, str(file), pixel_range)


def decode_rgbx(file: File, pixel_range: Sequence[float] | None) -> np.ndarray:
    """What `decode` gives, as [height, width, 4] with an unused fourth byte."""
    data = file.read()
    picture = Image.open(io.BytesIO(data))
    if picture.format == "JPEG" and picture.mode == "RGB" and _turn_of(picture) is None:
        # It writes straight into an array, but refuses flaws that Pillow forgives. Pillow has the last word.
        with suppress(ValueError):
            return simplejpeg.decode_jpeg(data, "RGBX")
    upright = upright_rgb(picture, str(file), pixel_range)
    return np.frombuffer(upright.tobytes("raw", "RGBX"), np.uint8).reshape(upright.height, upright.width, 4)


def upright_rgb(picture: Image.Image, place: str, pixel_range: Sequence[float] | None) -> Image.Image:
    """`pixel_range` gives black and white, for a picture with more than 8 bits of grey."""
    turn = _turn_of(picture)
    if picture.mode.startswith(("I", "F")):
        # Pillow would clip them.
        picture = Image.fromarray(_as_bytes(picture, place, pixel_range))
    picture = picture if picture.mode == "RGB" else picture.convert("RGB")
    return picture if turn is None else picture.transpose(turn)


def _turn_of(picture: Image.Image) -> Image.Transpose | None:
    """Pillow's `exif_transpose` also writes the tags back, and fails on any that is malformed."""
    try:
        return _TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return None


def _as_bytes(picture: Image.Image, place: str, pixel_range: Sequence[float] | None) -> np.ndarray:
    values = np.asarray(picture)
    if pixel_range is not None:
        black, white = pixel_range
        shares = np.nan_to_num((values.astype(np.float64) - black) / (white - black))
        return (255 * shares.clip(0, 1)).round().astype(np.uint8)
    # Pillow opens 16-bit PGM files, and in some releases PNG files, as 32-bit.
    if not (picture.mode.startswith("I;16") or (picture.mode == "I" and picture.format in ("PNG", "PPM"))):
        raise NotTheRowsFaultError(
            f"{place} holds {values.dtype} pixels, here from {np.nanmin(values):g} to {np.nanmax(values):g}, and does "
            "not say which are black and white. Give those two as pixel_range."
        )
    if 0 < values.max() < 256:
        # Without the picture's own name, or there would be a warning for each.
        folder = place.rpartition("/")[0]
        picture_name = f"A picture in {folder}" if folder else place
        warn(f"{picture_name} uses only the lower 8 of its 16 bits, and so loads as black. Set pixel_range.")
    return (values >> 8).astype(np.uint8)


def check_pixel_range(pixel_range: Sequence[float] | None) -> None:
    if pixel_range is not None and (len(pixel_range) != 2 or not 0 < abs(pixel_range[1] - pixel_range[0]) < np.inf):
        raise DataError(f"pixel_range must be two different numbers, for black and white, not {pixel_range}.")
