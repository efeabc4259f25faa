"""Decoding an image file into an upright picture in RGB, with a byte for each colour."""

import io
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

import numpy as np
import simplejpeg
from PIL import Image

from loaderspec._errors import DataError, NotTheRowsFaultError, check_choice, check_count
from loaderspec._formats import Picture, has_unnamed_band, read_picture, turn_of, upright_size
from loaderspec._pictures.augment import Reducible
from loaderspec._storage import File

Alpha = Literal["white", "black", "drop"]

# Cameras and scanners store up to 14 bits in 16, and do not say so.
_MOST_BITS_OF_A_SENSOR = 14
# From this value on, a byte counts as opaque or as white.
_NEARLY_WHOLE = 240


@dataclass(frozen=True)
class Decoding:
    """The options that say what a picture means where its file does not. Without them, such a picture is refused."""

    pixel_range: Sequence[float] | None = None
    alpha: Alpha | None = None
    frame: int | None = None

    def __post_init__(self) -> None:
        ends = self.pixel_range
        if ends is not None and (len(ends) != 2 or not 0 < abs(ends[1] - ends[0]) < np.inf):
            raise DataError(f"pixel_range must be two different numbers, for black and white, not {ends}.")
        if self.alpha is not None:
            check_choice("alpha", self.alpha, ("white", "black", "drop"))
        if self.frame is not None:
            check_count("frame", self.frame, least=0)

    def open(self, data: bytes) -> Picture:
        """Returns a picture with the values and bands that it is stored with."""
        return read_picture(io.BytesIO(data), self.frame, drops_bands=self.alpha == "drop")

    def read(self, file: File) -> Image.Image:
        with file.open() as stream:
            return self.upright_rgb(read_picture(stream, self.frame, drops_bands=self.alpha == "drop"), str(file))

    def reducible(self, file: File) -> Reducible:
        """Returns the picture that `read` does, but leaves a JPEG to be decoded once its crop is known."""
        data = file.read()
        header, decode = Image.open(io.BytesIO(data)), cache(partial(self._rgbx, data, str(file)))
        if header.format in ("JPEG", "MPO") and not self.frame:
            return Reducible(upright_size(header), decode)
        return Reducible(decode(1).shape[1::-1], lambda _: decode(1))

    def _rgbx(self, data: bytes, place: str, reduction: int) -> np.ndarray:
        header = Image.open(io.BytesIO(data))
        is_plain = header.format == "JPEG" and header.mode == "RGB" and turn_of(header) is None and not self.frame
        if is_plain:
            width, height = (math.ceil(side / reduction) for side in header.size)
            # simplejpeg writes straight into an array, but refuses flaws that Pillow forgives. Pillow then tries.
            with suppress(ValueError):
                return simplejpeg.decode_jpeg(data, "RGBX", min_width=width, min_height=height)
        picture = self.upright_rgb(read_picture(io.BytesIO(data), self.frame, self.alpha == "drop", reduction), place)
        return np.frombuffer(picture.tobytes("raw", "RGBX"), np.uint8).reshape(picture.height, picture.width, 4)

    def upright_rgb(self, picture: Picture, place: str) -> Image.Image:
        """Returns the picture in RGB, turned as its EXIF tag says. `place` names it in an error."""
        if isinstance(picture, np.ndarray):
            colours, opacity = self._as_bytes(picture[..., :3], place), (picture[..., 3:] >> 8).astype(np.uint8)
            return self._opaque(Image.fromarray(np.dstack([colours, opacity])), is_in_doubt=True)
        turn = turn_of(picture)
        if picture.mode.startswith(("I", "F")):
            # Pillow would clip these values. It opens 16-bit PGM files, and in some releases PNG files, as 32-bit.
            is_widened = picture.mode == "I" and picture.format in ("PNG", "PPM")
            picture = Image.fromarray(self._as_bytes(np.asarray(picture, np.uint16 if is_widened else None), place))
        elif picture.mode == "P" and not picture.getpalette():
            raise NotTheRowsFaultError(
                f"{place} has the indices of a palette, but was stored without its colours. If it is a mask, name it "
                "in mask_cols; or else write it again as PNG."
            )
        picture = self._opaque(picture, has_unnamed_band(picture))
        return picture if turn is None else picture.transpose(turn)

    def _as_bytes(self, values: np.ndarray, place: str) -> np.ndarray:
        if self.pixel_range is not None:
            black, white = self.pixel_range
            shares = np.nan_to_num((values.astype(np.float64) - black) / (white - black))
            return (255 * shares.clip(0, 1)).round().astype(np.uint8)
        if values.dtype.name != "uint16":
            raise NotTheRowsFaultError(
                f"{place} holds {values.dtype} pixels, here from {np.nanmin(values):g} to {np.nanmax(values):g}, and "
                "does not say which are black and white. Give those two as pixel_range."
            )
        if 0 < (bits := int(values.max()).bit_length()) <= _MOST_BITS_OF_A_SENSOR:
            raise NotTheRowsFaultError(
                f"{place} uses only {bits} of its 16 bits, so it is either dark or of a lesser depth. Give the values "
                f"of black and white, such as pixel_range=(0, {2**bits - 1}), or (0, 65535) if it is dark."
            )
        return (values >> 8).astype(np.uint8)

    def _opaque(self, picture: Image.Image, is_in_doubt: bool) -> Image.Image:
        """Lays a picture on the `alpha` colour. `is_in_doubt` says that its fourth band may well not be alpha."""
        if self.alpha == "drop" or not picture.has_transparency_data:
            return picture if picture.mode == "RGB" else picture.convert("RGB")
        picture = picture.convert("RGBA")
        colours, opacity = picture.convert("RGB"), picture.getchannel("A")
        if (counts := opacity.histogram())[255] == sum(counts):
            return colours
        shown = Image.composite(colours, Image.new("RGB", picture.size, self.alpha or "white"), opacity)
        if self.alpha is None:
            _refuse_doubtful_alpha(np.asarray(colours), counts, np.asarray(shown), is_in_doubt)
        return shown


def _refuse_doubtful_alpha(colours: np.ndarray, counts: list[int], shown: np.ndarray, is_in_doubt: bool) -> None:
    """Refuses a picture that white would spoil. `counts` is its opacity's histogram, and `shown` is it on white."""
    is_drawn_in_alpha = max(counts) < sum(counts) and (colours == colours[0, 0]).all()
    is_veiled = 2 * sum(counts[1:_NEARLY_WHOLE]) > sum(counts) or (colours.any() and counts[0] == sum(counts))
    if (is_veiled or is_in_doubt) and not is_drawn_in_alpha:
        raise DataError(
            "its fourth band may be a measurement, such as infrared, rather than alpha. Set "
            "alpha='drop' to leave that band out, or alpha='white' or 'black' to lay the picture on that colour"
        )
    if shown.min() >= _NEARLY_WHOLE and max(counts) < sum(counts):
        raise DataError(
            "it is white on a transparent ground, and would vanish on white. Set alpha='black' to lay pictures on "
            "black, or alpha='white' to confirm"
        )
