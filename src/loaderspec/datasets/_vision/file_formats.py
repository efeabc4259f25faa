"""Finding which of a folder's files are pictures, and whether Pillow can open them."""

import re

from PIL import Image

from loaderspec._errors import DataError
from loaderspec._storage import File, Folder


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


COMMON_SUFFIXES = _words("jpg jpeg png ppm pgm bmp tif tiff webp gif jfif")
# Annotations and notes, which are no pictures in any form.
NOTE_SUFFIXES = _words("aae csv db htm html ini json jsonl log md py sh tsv txt xml xmp yaml yml")

# Pillow knows these, but needs another program to draw them.
_DRAWINGS = _words("emf eps wmf")
# These are listed, and not asked of Pillow, so that every machine finds the same rows or else refuses them.
_PILLOWS = _words(
    "apng avif avifs blp bw cur dcx dds dib fit fits flc fli ftc ftu gbr icb icns ico im j2c j2k jp2 jpc jpe jpf jpx "
    "mpo msp pbm pcd pcx pfm pnm psd pxr qoi ras rgb rgba sgi tga vda vst xbm xpm"
)
# Pillow opens these only with a plugin.
_PLUGINS = _words(
    "3fr arw bpg cr2 cr3 crw czi dcm dicom dng exr hdr heic heif hif ima jxl jxr lif mha mrxs nd2 ndpi nef nii nrrd "
    "nrw orf pam pef raf raw rw2 sr2 srw svg svs x3f xcf"
)
_PICTURES = COMMON_SUFFIXES | _PILLOWS | _PLUGINS | _DRAWINGS

# A file's name may also end in anything, such as "jpg_large" or a number. Only its first bytes then tell what it is.
_PLAIN_SUFFIX = re.compile(r"[a-z][a-z0-9]{0,3}")
_HEAD_BYTES = 132
_SIGNATURES = {
    "jpg": rb"\xff\xd8\xff",
    "png": rb"\x89PNG",
    "gif": rb"GIF8",
    "tif": rb"II[*+]\0|MM\0[*+]",
    "webp": rb"RIFF....WEBP",
    "bmp": rb"BM....\0\0\0\0",
    "avif": rb"....ftypavi",
    "heic": rb"....ftyp(hei|mif1)",
    "dcm": rb".{128}DICM",
}


def suffix_of(name: str) -> str:
    """Returns a file's suffix in lower case, without its dot and without a final ".gz"."""
    _, dot, suffix = name.lower().removesuffix(".gz").rpartition(".")
    return suffix if dot else ""


def format_of(folder: Folder, name: str) -> str | None:
    """Returns the usual suffix of this file's format, or None if it is no picture."""
    if (suffix := suffix_of(name)) in _PICTURES:
        return f"{suffix}.gz" if name.lower().endswith(".gz") else suffix
    if suffix in NOTE_SUFFIXES or _PLAIN_SUFFIX.fullmatch(suffix):
        return None
    head = folder.file(name).read(_HEAD_BYTES)
    return next((suffix for suffix, mark in _SIGNATURES.items() if re.match(mark, head, re.DOTALL)), None)


def check_opened(kind: str, example: File) -> None:
    """Refuses a format, as `format_of` names it, that Pillow cannot open here."""
    if kind not in COMMON_SUFFIXES and (kind in _DRAWINGS or f".{kind}" not in Image.registered_extensions()):
        pattern = f"*.{kind}" if example.name.lower().endswith(kind) else f"*{example.name}"
        raise DataError(
            f"{example} is a picture in a format, {kind.upper()}, that Pillow cannot open. Convert such files, "
            f"register a Pillow plugin for them, or leave them out, as with exclude=[{pattern!r}]."
        )
