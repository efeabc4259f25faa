"""Derived data: built once under a lock, written atomically, kept in the user's cache folder."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock

from loaderspec._errors import DataError
from loaderspec.specs._contract.fingerprint import digest


def cached(kind: str, key: Any, build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills for this `key`."""
    root = Path(os.environ.get("LOADERSPEC_CACHE") or platformdirs.user_cache_path("loaderspec"))
    folder = root / f"{kind}-{digest(key)}"
    if folder.is_dir():
        return folder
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
            unfinished.mkdir()
            build(unfinished)
            unfinished.rename(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
        lock.release()
    return folder


@contextmanager
def written_atomically(path: Path) -> Iterator[Path]:
    """A temporary path that replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.unfinished")
    try:
        yield temporary
        with open(temporary, "rb") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
