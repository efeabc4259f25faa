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


def index_images(root: Folder) -> Store:
    """Columns `path` (bytes, from `root`) and `folder` (a number in `facts["classes"]`), in torchvision's order."""
    if not root.exists():
        raise MissingFileError(f"{root}: no such folder. Give the one that holds a folder for each class.")
    tops = sorted(folder.name for folder in root.folders() if not _is_stray(folder.name))

    def fill(reader: RecordReader, facts: dict[str, Any]) -> Iterator[dict[str, Ragged]]:
        facts["classes"], facts["folders"] = [], []
        for top in tops:
            paths = []
            for folder, names in root.folder(top).walk(_is_stray):
                facts["folders"].append(relative := "/".join(folder.parts_below(root) or ()))
                images = sorted(name for name in names if name.lower().endswith(_SUFFIXES) and not _is_stray(name))
                reader.notes[f"files under {root} that are not images were passed over"] += len(names) - len(images)
                paths += [os.fsencode(f"{relative}/{name}") for name in images]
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
            return store
        folders = sorted({*folders, *store.facts["folders"]})
