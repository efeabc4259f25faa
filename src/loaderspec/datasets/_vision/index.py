"""The list of a folder's images, kept in the cache as flat arrays."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from loaderspec._errors import DataError, MissingFileError
from loaderspec._formats import RecordReader
from loaderspec._storage import Folder
from loaderspec.datasets._store import Store
from loaderspec.specs._batch import Ragged

_SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".pgm", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".jfif")


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "__pycache__")


def _is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not _is_stray(name)


def _class_folders(root: Folder) -> list[str]:
    return sorted(folder.name for folder in root.folders() if not _is_stray(folder.name))


def class_names(root: Folder) -> list[str]:
    """Those that an index would have, without listing every image."""

    def has_images(name: str) -> bool:
        return any(any(map(_is_image, names)) for _, names in root.folder(name).walk(_is_stray))

    return list(filter(has_images, _class_folders(root)))


def index_images(root: Folder, by_class: bool = True) -> Store:
    """Columns `path` (bytes, from `root`) and `folder` (a number in `facts["classes"]`), in torchvision's order."""
    if not root.exists():
        raise MissingFileError(f"{root}: no such folder. Give the one that holds a folder for each class.")
    tops = _class_folders(root) if by_class else [""]

    def fill(reader: RecordReader, facts: dict[str, Any]) -> Iterator[dict[str, Ragged]]:
        facts["classes"], facts["folders"] = [], []
        for top in tops:
            paths = []
            for folder, names in root.folder(top).walk(_is_stray):
                facts["folders"].append(relative := "/".join(folder.parts_below(root) or ()))
                images = sorted(filter(_is_image, names))
                reader.notes[f"files under {root} that are not images were passed over"] += len(names) - len(images)
                paths += [os.fsencode(f"{relative}/{name}".lstrip("/")) for name in images]
            if paths:
                yield {
                    "path": Ragged.from_lengths(
                        np.frombuffer(b"".join(paths), np.uint8), np.array(list(map(len, paths)))
                    ),
                    "folder": Ragged.from_lengths(
                        np.full(len(paths), len(facts["classes"]), np.int32), np.ones(len(paths), np.int64)
                    ),
                }
                facts["classes"].append(top)
        if not (facts["classes"] or by_class):
            raise DataError(f"{root} has no images. Check the path.")
        if not facts["classes"]:
            raise DataError(f"{root} has no images in class folders. Lay them out as {root}/<class>/<image>.jpg.")

    def dates(folders: list[str]) -> list[Any]:
        """A folder's date changes when a file in it is added, removed or renamed."""
        return [(name, root.folder(name).version if root.folder(name).exists() else 0) for name in folders]

    # An index names the nested folders, whose dates then key the index that is current.
    folders = tops
    while True:
        store = Store([], ["images", str(root), dates(folders)], fill)
        if set(store.facts["folders"]) <= set(folders):
            loose = sum(_is_image(file.name) for file in root.files()) if by_class else 0
            store.report({f"images in {root} itself, which is no class's folder, were passed over": loose})
            return store
        folders = sorted({*folders, *store.facts["folders"]})
