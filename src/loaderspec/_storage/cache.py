"""Derived data: built once under a lock, written atomically, kept in the user's cache folder, rebuilt if damaged."""

import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from loaderspec._errors import DataError, shortage, warn, writing
from loaderspec._storage.block_cache import ALWAYS_CHECKED_BYTES
from loaderspec._storage.cache_folder import DERIVED_ENTRY, cache_root, make_private, make_root, waiting_for_a_writer
from loaderspec._storage.file import Folder
from loaderspec._storage.locks import locked

_VERSION = 2
# Lists each file of an entry with its size, date and checksum.
_MANIFEST = "manifest.json"


def cached(kind: str, key: object, build: Callable[[Folder], None]) -> Folder:
    """The folder that `build` fills for this `key`, which is made of plain values."""
    root = cache_root()
    folder = root / f"{kind}-{hashlib.sha256(json.dumps([_VERSION, key], default=repr).encode()).hexdigest()[:16]}"
    if _is_whole(folder):
        make_private(folder)
        return Folder(folder)
    with ExitStack() as lock:
        try:
            make_root()
            lock.enter_context(locked(folder.with_suffix(".lock"), waiting_for_a_writer))
        except OSError as error:
            remedy = shortage(error) or "Point LOADERSPEC_CACHE elsewhere"
            raise DataError(f"Cannot write to the cache {root}: {error}. {remedy}.") from error
        if not _is_whole(folder):
            with writing(f"{folder} (in the cache, which LOADERSPEC_CACHE moves)"):
                _build(folder, build)
    return Folder(folder)


def _build(folder: Path, build: Callable[[Folder], None]) -> None:
    if folder.exists():
        warn(f"{folder}, in the cache, is damaged, and is being made again.")
        shutil.rmtree(folder)
    unfinished = folder.with_suffix(".unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    try:
        unfinished.mkdir(0o700)
        build(Folder(unfinished))
        statuses = {path: path.stat() for path in unfinished.rglob("*") if path.is_file()}
        files = {
            str(path.relative_to(unfinished)): [status.st_size, status.st_mtime_ns, _checksum(path)]
            for path, status in statuses.items()
        }
        (unfinished / _MANIFEST).write_text(json.dumps(files))
        # Or a power cut could leave a large file with its size and date, but not its bytes.
        for path in *statuses, unfinished / _MANIFEST:
            with path.open("rb") as written:
                os.fsync(written.fileno())
        unfinished.rename(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _is_whole(folder: Path) -> bool:
    try:
        files = json.loads((folder / _MANIFEST).read_bytes())
        return bool(files) and all(_is_as_written(folder / name, *facts) for name, facts in files.items())
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, AttributeError):
        return False
    except OSError as error:
        remedy = shortage(error) or "Point LOADERSPEC_CACHE elsewhere"
        raise DataError(f"Cannot read the cache {folder}: {error}. {remedy}.") from error


def _is_as_written(path: Path, size: int, date: int, checksum: int) -> bool:
    status = path.stat()
    is_trusted = size > ALWAYS_CHECKED_BYTES and status.st_mtime_ns == date
    return status.st_size == size and (is_trusted or _checksum(path) == checksum)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as stream:
        while data := stream.read(1 << 20):
            checksum = zlib.crc32(data, checksum)
    return checksum


def derived_sizes() -> dict[Path, int]:
    """Of every entry. Whatever else lies in the cache's folder is not ours."""
    entries = (path for path in cache_root().glob("*") if DERIVED_ENTRY.fullmatch(path.name) and path.is_dir())
    return {entry: sum(path.stat().st_size for path in entry.rglob("*") if path.is_file()) for entry in entries}


def clear_derived() -> None:
    """But for entries that are being made."""
    for entry in derived_sizes():
        with suppress(BlockingIOError), locked(entry.with_suffix(".lock"), waiting=None):
            shutil.rmtree(entry, ignore_errors=True)
