"""The list of a folder's images, kept in the cache as flat arrays."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from loaderspec._errors import DataError, MissingFileError
from loaderspec.datasets._text.store import Flat, Store

_SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".pgm", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".jfif")


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "__pycache__")


def index_images(root: Path) -> Store:
    """Columns `path` (bytes, from `root`) and `folder` (a number in `facts["classes"]`), in torchvision's order."""
    if not root.is_dir():
        raise MissingFileError(f"{root}: no such folder. Give the one that holds a folder for each class.")
    tops = sorted(entry.name for entry in os.scandir(root) if entry.is_dir() and not _is_stray(entry.name))

    def blocks(reader: Any, facts: dict[str, Any]) -> Iterator[dict[str, Flat]]:
        facts["classes"], facts["folders"] = [], []
        for top in tops:
            paths, visited = [], set()
            for folder, inner, names in os.walk(root / top, followlinks=True):
                # A link back to a folder above would be walked for ever.
                visited.add(os.path.realpath(folder))
                inner[:] = sorted(
                    name
                    for name in inner
                    if not _is_stray(name) and os.path.realpath(f"{folder}/{name}") not in visited
                )
                facts["folders"].append(relative := os.path.relpath(folder, root))
                images = sorted(name for name in names if name.lower().endswith(_SUFFIXES) and not _is_stray(name))
                reader.notes[f"files under {root} that are not images were passed over"] += len(names) - len(images)
                paths += [os.fsencode(f"{relative}/{name}") for name in images]
            if paths:
                yield {
                    "path": Flat(np.frombuffer(b"".join(paths), np.uint8), np.array(list(map(len, paths)))),
                    "folder": Flat(np.full(len(paths), len(facts["classes"]), np.int32), np.ones(len(paths), np.int64)),
                }
                facts["classes"].append(top)
        if not facts["classes"]:
            raise DataError(f"{root} has no images in class folders. Lay them out as {root}/<class>/<image>.jpg.")

    def dates(folders: list[str]) -> list[Any]:
        """A folder's date changes when a file in it is added, removed or renamed."""
        return [(folder, (root / folder).stat().st_mtime_ns if (root / folder).exists() else 0) for folder in folders]

    # An index names the nested folders, whose dates then key the index that is current.
    folders = tops
    while True:
        store = Store([], ["images", str(root), dates(folders)], blocks)
        if set(store.facts["folders"]) <= set(folders):
            return store
        folders = sorted({*folders, *store.facts["folders"]})
