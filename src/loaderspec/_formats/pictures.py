"""Opens pictures so that none of their data is lost. Pillow alone silently drops pages, bands and bits."""

import io
import re
from itertools import count
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from loaderspec._errors import DataError

# Pillow has no mode for colour of 16 bits, which therefore comes as an array of [height, width, bands].
Picture = Image.Image | np.ndarray

_QUARTER_TURNS = (
    Image.Transpose.TRANSPOSE,
    Image.Transpose.TRANSVERSE,
    Image.Transpose.ROTATE_90,
    Image.Transpose.ROTATE_270,
)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# The bits of a TIFF's NewSubfileType that mark a page as a thumbnail or a transparency mask.
_NO_PAGE_OF_ITS_OWN = 0b101
# Each level of a pyramid is about half as wide as the one before, or less.
_WIDEST_OVERVIEW = 0.6
_AS_ARRAYS = "To keep every band as it is, store such pictures as arrays, for the hdf5 dataset"
# The start of a JPEG 2000 codestream, up to the byte that holds the first band's depth less one.
_JPEG2000_DEPTH, _JPEG2000_HEAD_BYTES = re.compile(rb"\xff\x4f\xff\x51.{38}(.)", re.DOTALL), 1 << 20
_IMAGEJ_STACK = re.compile(r"ImageJ=.*?\nimages=(\d+)", re.DOTALL)
_DEEP_COLOUR = re.compile(r"(RGB|RGBA|RGBX);16([BLN])")
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}


def open_picture(data: bytes) -> Picture:
    return read_picture(io.BytesIO(data))


def read_picture(stream: IO[bytes], frame: int | None = None, drops_bands: bool = False, reduction: int = 1) -> Picture:
    """Decodes the only picture in a file, or else the page or frame of that number.

    Args:
        drops_bands: Allows Pillow to drop the bands of a TIFF that are neither colours nor alpha.
        reduction: With 2, 4 or 8, a JPEG is decoded at that fraction of its size.
    """
    picture = _opened(stream, frame)
    if reduction > 1:
        picture.draft(None, (picture.width // reduction, picture.height // reduction))
    if not drops_bands:
        _refuse_extra_bands(picture)
    if isinstance(picture, TiffImagePlugin.TiffImageFile) and len(picture.getbands()) == 1:
        _refuse_odd_grey(picture)
    if picture.format == "JPEG" or not _is_deep_colour(picture, stream):
        picture.load()
        return picture
    # Pillow keeps each value's upper byte. Told of the opposite byte order, it keeps the lower one.
    upper = np.asarray(upright(_loaded(picture, is_swapped=False)))
    return upper.astype(np.uint16) << 8 | np.asarray(upright(_loaded(_opened(stream, frame), is_swapped=True)))


def has_unnamed_band(picture: Image.Image) -> bool:
    """Whether Pillow has taken a TIFF's fourth band for alpha, although the file does not call it so."""
    if not isinstance(picture, TiffImagePlugin.TiffImageFile):
        return False
    return picture.mode == "RGBA" and ExifTags.Base.ExtraSamples not in picture.tag_v2


def turn_of(picture: Image.Image) -> Image.Transpose | None:
    """Returns the turn that EXIF asks for, or None. Pillow's `exif_transpose` would fail on any malformed tag."""
    try:
        return _TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return None


def upright_size(picture: Image.Image) -> tuple[int, int]:
    """Returns the width and height that `upright` would give, without decoding."""
    return picture.size[::-1] if turn_of(picture) in _QUARTER_TURNS else picture.size


def upright(picture: Image.Image) -> Image.Image:
    return picture if (turn := turn_of(picture)) is None else picture.transpose(turn)


def _opened(stream: IO[bytes], frame: int | None) -> ImageFile.ImageFile:
    try:
        picture = Image.open(stream)
    except UnidentifiedImageError as error:
        stream.seek(0)
        if stream.read(4) not in TiffImagePlugin.PREFIXES:
            raise
        raise DataError(
            f"it is a TIFF that is damaged, or whose bands or depth Pillow cannot read. {_AS_ARRAYS}"
        ) from error
    if frame is None and _has_several_frames(picture):
        raise DataError(
            f"it is a {picture.format} file of several pages or frames, and a row is one picture. To read only the "
            "first of each file, set frame=0"
        )
    if frame:
        try:
            picture.seek(frame)
        except EOFError as error:
            raise DataError(f"it has no page or frame {frame}, counted from 0") from error
    return picture


def _has_several_frames(picture: Image.Image) -> bool:
    # ImageJ writes tags for only the first page of a large stack, and gives the count in the description.
    description = getattr(picture, "tag_v2", {}).get(ExifTags.Base.ImageDescription, "")
    if (stack := _IMAGEJ_STACK.match(str(description))) and int(stack[1]) > 1:
        return True
    # A camera's JPEG opens as MPO if it has a preview, and the frames of a PSD are the layers of its one picture.
    if picture.format in ("MPO", "PSD") or not getattr(picture, "is_animated", False):
        return False
    return not isinstance(picture, TiffImagePlugin.TiffImageFile) or _has_another_page(picture)


def _has_another_page(tiff: TiffImagePlugin.TiffImageFile) -> bool:
    widest = _WIDEST_OVERVIEW * tiff.tag_v2[ExifTags.Base.ImageWidth]
    for page in count(1):
        try:
            tiff.seek(page)
        except EOFError:
            break
        except SyntaxError:
            # Pillow could not decode this page, but it has read its tags.
            pass
        tags = tiff.tag_v2
        is_marked = tags.get(ExifTags.Base.NewSubfileType, 0) & _NO_PAGE_OF_ITS_OWN
        if not is_marked and tags[ExifTags.Base.ImageWidth] > widest:
            return True
    tiff.seek(0)
    return False


def _refuse_extra_bands(picture: Image.Image) -> None:
    if not isinstance(picture, TiffImagePlugin.TiffImageFile):
        return
    known = len(set(picture.getbands()) - {"X"})
    if (stored := picture.tag_v2.get(ExifTags.Base.SamplesPerPixel, 1)) > known:
        raise DataError(
            f"it has {stored} bands, of which only {known} are marked as colours or alpha. To leave the others out, "
            f"set alpha='drop'. {_AS_ARRAYS}"
        )


def _refuse_odd_grey(tiff: TiffImagePlugin.TiffImageFile) -> None:
    """Refuses the kinds of grey that Pillow opens, but gives other values for."""
    tags = tiff.tag_v2
    bits = np.max(tags.get(ExifTags.Base.BitsPerSample, 1))
    is_signed = np.max(tags.get(ExifTags.Base.SampleFormat, 1)) == 2
    kinds = {
        "0 for white, at over 8 bits": bits > 8 and tags.get(ExifTags.Base.PhotometricInterpretation) == 0,
        "signed bytes": bits == 8 and is_signed,
        "unsigned 32-bit values of over 2^31": tiff.mode == "I" and not is_signed and np.asarray(tiff).min() < 0,
    }
    for kind in filter(kinds.get, kinds):
        raise DataError(f"it is a TIFF with {kind}, which Pillow would misread. Save it as a 16-bit PNG or as floats")


def _tiles(picture: ImageFile.ImageFile) -> list[Any]:
    """Returns a picture's tiles, each with a tuple of arguments. In formats of 16 bits, the first is the raw mode."""
    tiles = [tile if isinstance(tile.args, tuple) else tile._replace(args=(tile.args,)) for tile in picture.tile]
    # Pillow's own decoder would round these to bytes.
    return [
        tile._replace(codec_name="raw", args=("RGB;16B",))
        if (tile.codec_name, tile.args) == ("ppm", ("RGB", 65535))
        else tile
        for tile in tiles
    ]


def _is_deep_colour(picture: ImageFile.ImageFile, stream: IO[bytes]) -> bool:
    if len(picture.getbands()) == 1:
        return False
    if isinstance(picture, TiffImagePlugin.TiffImageFile):
        return np.max(picture.tag_v2.get(ExifTags.Base.BitsPerSample, 8)) > 8
    if picture.format == "JPEG2000":
        # Pillow scales any lesser depth rightly, but 16 bits may be only partly used.
        stream.seek(0)
        depth = _JPEG2000_DEPTH.search(stream.read(_JPEG2000_HEAD_BYTES))
        return depth is not None and ord(depth[1]) & 0x7F >= 15
    return picture.format in ("PNG", "PPM") and any(";16" in tile.args[0] for tile in _tiles(picture))


def _loaded(picture: ImageFile.ImageFile, is_swapped: bool) -> Image.Image:
    tiles: list[Any] = []
    is_planar = getattr(picture, "tag_v2", {}).get(ExifTags.Base.PlanarConfiguration) == 2
    for tile in _tiles(picture):
        if is_planar or not (match := _DEEP_COLOUR.fullmatch(tile.args[0])):
            raise DataError("its bands of 16 bits cannot be read whole. Save it as a PNG of grey, RGB or RGBA")
        order = _OTHER_BYTE_ORDER[match[2]] if is_swapped else match[2]
        tiles.append(tile._replace(args=(f"{match[1]};16{order}", *tile.args[1:])))
    picture.tile = tiles
    picture.load()
    return picture
