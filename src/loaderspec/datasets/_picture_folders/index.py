"""Finding which of a folder's files are pictures, and keeping that list in the cache as flat arrays."""

import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from PIL import Image

from loaderspec._errors import DataError, MissingFileError
from loaderspec._records import RecordReader
from loaderspec._storage import File, Folder
from loaderspec.datasets._store import Store
from loaderspec.specs._batch import Ragged


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COMMON_SUFFIXES = _words("jpg jpeg png ppm pgm bmp tif tiff webp gif jfif")
# Annotations and notes, which are no pictures in any form.
_NOTE_SUFFIXES = _words("aae csv db htm html ini json jsonl log md py sh tsv txt xml xmp yaml yml")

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
_PICTURES = _COMMON_SUFFIXES | _PILLOWS | _PLUGINS | _DRAWINGS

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
_MASK_ENDING = re.compile(r"[-_.](mask|seg|segmentation)(_?\d+)?$", re.IGNORECASE)


def _suffix_of(name: str) -> str:
    """Returns a file's suffix in lower case, without its dot and without a final ".gz"."""
    _, dot, suffix = name.lower().removesuffix(".gz").rpartition(".")
    return suffix if dot else ""


def _format_of(folder: Folder, name: str) -> str | None:
    """Returns the usual suffix of this file's format, or None if it is no picture."""
    if (suffix := _suffix_of(name)) in _PICTURES:
        return f"{suffix}.gz" if name.lower().endswith(".gz") else suffix
    if suffix in _NOTE_SUFFIXES or _PLAIN_SUFFIX.fullmatch(suffix):
        return None
    head = folder.file(name).read(_HEAD_BYTES)
    return next((suffix for suffix, mark in _SIGNATURES.items() if re.match(mark, head, re.DOTALL)), None)


def _check_opened(kind: str, example: File) -> None:
    """Refuses a format, as `_format_of` names it, that Pillow cannot open here."""
    if kind not in _COMMON_SUFFIXES and (kind in _DRAWINGS or f".{kind}" not in Image.registered_extensions()):
        pattern = f"*.{kind}" if example.name.lower().endswith(kind) else f"*{example.name}"
        raise DataError(
            f"{example} is a picture in a format, {kind.upper()}, that Pillow cannot open. Convert such files, "
            f"register a Pillow plugin for them, or leave them out, as with exclude=[{pattern!r}]."
        )


def is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "__pycache__")


class PictureFolder:
    """The files beneath `root`, less those whose paths from there match a pattern of `exclude`."""

    def __init__(self, root: Folder, exclude: Sequence[str]) -> None:
        self.root, self.exclude = root, [pattern.lower().rstrip("/") for pattern in exclude]

    def is_excluded(self, path: str) -> bool:
        path = path.lower()
        return any(fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*") for pattern in self.exclude)

    def tops(self) -> list[str]:
        """Returns the names of the folders that lie directly in the root."""
        names = (folder.name for folder in self.root.folders())
        return sorted(name for name in names if not is_stray(name) and not self.is_excluded(name))

    def walk(self, top: str) -> Iterator[tuple[Folder, str, list[str]]]:
        """Yields each folder from `top` down, its path from the root, and its files. "" is the root alone."""
        found = (
            self.root.folder(top).walk(is_stray) if top else [(self.root, [file.name for file in self.root.files()])]
        )
        for folder, names in found:
            path = "/".join(folder.parts_below(self.root) or ())
            kept = sorted(name for name in names if not is_stray(name))
            yield folder, path, [name for name in kept if not self.exclude or not self.is_excluded(_joined(path, name))]

    def class_names(self) -> list[str]:
        """Returns the top folders that hold pictures, each of which is listed only up to its first picture."""

        def has_pictures(top: str) -> bool:
            return any(_format_of(folder, name) for folder, _, names in self.walk(top) for name in names)

        return list(filter(has_pictures, self.tops()))


def _joined(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name


def index_images(listing: PictureFolder) -> Store:
    """Returns a store with each picture's `path` (bytes, from the root) and `folder`, in torchvision's order.

    Its facts are `tops`, the names that `folder` numbers; `folders`, all that were listed; `filled`, those that hold
    pictures directly; `formats`, one picture of each format; `odd_suffixes`, the pictures' uncommon suffixes; and
    `masks`, a picture that is named as another's mask, if there is one.
    """
    root = listing.root
    if not root.exists():
        raise MissingFileError(f"{root}: no such folder. Give the one that holds a folder for each class.")
    tops = ["", *listing.tops()]

    def fill(reader: RecordReader, facts: dict[str, Any]) -> Iterator[dict[str, Ragged]]:
        facts |= {"tops": [], "folders": [], "filled": [], "formats": {}, "odd_suffixes": [], "masks": []}
        for top in tops:
            paths = []
            for folder, path, names in listing.walk(top):
                pictures = _pictures_among(folder, path, names, reader, facts)
                facts["folders"].append(path)
                facts["filled"] += [path] if pictures else []
                paths += [os.fsencode(_joined(path, name)) for name in pictures]
            if paths:
                lengths, numbers = np.array(list(map(len, paths))), np.full(len(paths), len(facts["tops"]), np.int32)
                yield {
                    "path": Ragged.from_lengths(np.frombuffer(b"".join(paths), np.uint8), lengths),
                    "folder": Ragged.from_lengths(numbers, np.ones(len(paths), np.int64)),
                }
                facts["tops"].append(top)
        if not facts["tops"]:
            raise DataError(f"{root} has no images. Lay them out as {root}/<class>/<image>.jpg.")
        _refuse_folders_met_twice(root, facts["filled"])

    def dates(folders: list[str]) -> list[Any]:
        """Returns each folder's date, which changes when a file in it is added, removed or renamed."""
        return [(name, root.folder(name).version if root.folder(name).exists() else 0) for name in folders]

    # An index is keyed by its folders' dates, but only an index names the nested folders. So repeat until none is new.
    folders = tops
    while True:
        store = Store([], ["pictures", str(root), listing.exclude, dates(folders)], fill, place=str(root))
        if set(store.facts["folders"]) <= set(folders):
            # This check is not cached with the index, since it depends on the plugins that this process has.
            for kind, path in store.facts["formats"].items():
                _check_opened(kind, root.file(path))
            return store
        folders = sorted({*folders, *store.facts["folders"]})


def _pictures_among(
    folder: Folder, path: str, names: list[str], reader: RecordReader, facts: dict[str, Any]
) -> list[str]:
    """Returns the names that are pictures, and adds what else the names show to `facts` and the reader's notes."""
    pictures = []
    for name in names:
        suffix = _suffix_of(name)
        if (kind := _format_of(folder, name)) is not None:
            pictures.append(name)
            facts["formats"].setdefault(kind, _joined(path, name))
            if suffix not in _COMMON_SUFFIXES and suffix not in facts["odd_suffixes"]:
                facts["odd_suffixes"].append(suffix)
        elif path and suffix and suffix not in _NOTE_SUFFIXES:
            reader.notes[f"files were passed over that are no known pictures; exclude=['*.{suffix}'] confirms it"] += 1
    if not facts["masks"]:
        stems = {name.rpartition(".")[0]: name for name in pictures}
        masks = (
            name for stem, name in stems.items() if (end := _MASK_ENDING.search(stem)) and stem[: end.start()] in stems
        )
        facts["masks"] = [_joined(path, name) for name in masks][:1]
    return pictures


def _refuse_folders_met_twice(root: Folder, paths: list[str]) -> None:
    seen: dict[str, str] = {}
    for path in () if root.is_remote else paths:
        if (first := seen.setdefault(os.path.realpath(root.folder(path).local_path()), path)) != path:
            raise DataError(
                f"{root.folder(first)} and {root.folder(path)} are one folder, through a link, which would count its "
                "pictures twice. Remove the link, or name it in exclude."
            )
