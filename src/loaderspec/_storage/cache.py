"""Derived data: built once under a lock, written atomically, kept in the user's cache folder."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import platformdirs
from filelock import FileLock

from loaderspec._errors import DataError, writing
from loaderspec._storage.file import Folder


def cached(kind: str, key: object, build: Callable[[Folder], None]) -> Folder:
    """The folder that `build` fills for this `key`, which is made of plain values."""
    root = Path(os.environ.get("LOADERSPEC_CACHE") or platformdirs.user_cache_path("loaderspec"))
    folder = root / f"{kind}-{hashlib.sha256(json.dumps(key, default=repr).encode()).hexdigest()[:16]}"
    if folder.is_dir():
        return Folder(folder)
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock"))
        lock.acquire()
    except OSError as error:
        raise DataError(f"Cannot write to the cache {root}: {error}. Point LOADERSPEC_CACHE elsewhere.") from error
    unfinished = folder.with_suffix(".unfinished")
    try:
        if not folder.is_dir():
            shutil.rmtree(unfinished, ignore_errors=True)
            with writing(f"{folder} (in the cache, which LOADERSPEC_CACHE moves)"):
                unfinished.mkdir()
                build(Folder(unfinished))
                unfinished.rename(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
        lock.release()
    return Folder(folder)
