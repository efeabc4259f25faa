"""Downloaded and unpacked bytes, which the ranks and jobs of a machine share, up to a size.

An entry is one file: its bytes, then a trailer by which damage is noticed. Whoever makes it holds a lock on its
unfinished file, and the others wait for that. Readers map it, so removing it never harms them, and a process that is
killed leaves nothing that another must clean up.
"""

import fcntl
import hashlib
import os
import re
import shutil
import struct
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs
import pyarrow
import xxhash

from loaderspec._errors import DataError, NotTheRowsFaultError, ShortageError, disk_fault, shortage

# The size of the bytes, the file's date, and their checksum.
_TRAILER = struct.Struct("<QQQ")
# A larger entry is read only if its date has changed, so that opening stays quick.
ALWAYS_CHECKED_BYTES = 16 << 20
_ENTRY = re.compile(r"[0-9a-f]{32}(\.unfinished)?")
# Room is made for many entries at a time, since finding the oldest means looking at all.
KEPT_SHARE = 0.9
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


# Fills the file at a path. Before it writes up to a size, it passes that to the function that it is given.
Write = Callable[[str, Callable[[int], None]], None]


class Entry(NamedTuple):
    data: np.ndarray
    # With the trailer.
    path: str


def cache_root() -> Path:
    return (
        Path(os.environ.get("LOADERSPEC_CACHE") or platformdirs.user_cache_path("loaderspec")).expanduser().absolute()
    )


def blocks_folder() -> Path:
    return cache_root() / "blocks"


def in_units(size: float) -> str:
    power = min(4, max(0, int(size).bit_length() - 1) // 10)
    return f"{size / 1024**power:.4g} {['bytes', 'KiB', 'MiB', 'GiB', 'TiB'][power]}"


def cache_limit() -> int:
    """By default, half of the disk's space that is free or that the entries already have."""
    if not (given := os.environ.get("LOADERSPEC_CACHE_LIMIT", "").strip()):
        folder = blocks_folder()
        free = shutil.disk_usage(next(place for place in (folder, *folder.parents) if place.exists())).free
        with suppress(OSError, ValueError):
            free += int((folder / "total").read_bytes())
        return free // 2
    match = re.fullmatch(r"(\d+\.?\d*) ?([kmgt]?)(i?)b?", given.lower())
    if match is None or not float(match[1]):
        raise DataError(f"LOADERSPEC_CACHE_LIMIT must be a size such as 64MiB or 200GB, not {given!r}.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2]])


def too_small(need: str, remedy: str = "") -> NotTheRowsFaultError:
    return NotTheRowsFaultError(
        f"{need}, but the cache may hold only {in_units(cache_limit())}. Raise LOADERSPEC_CACHE_LIMIT{remedy}."
    )


def cached_bytes(key: object, name: object, produce: Callable[[], Iterable[bytes | memoryview]]) -> Entry:
    """The bytes that `produce` gives in pieces, made once for each `key`. `name` is their source, for errors."""

    def write(path: str, reserve: Callable[[int], None]) -> None:
        with open(path, "r+b") as file:
            for piece in produce():
                reserve(file.tell() + len(piece))
                file.write(piece)

    return cached_file(key, name, write)


def cached_file(key: object, name: object, write: Write) -> Entry:
    """The same, for bytes that something else writes."""
    path = blocks_folder() / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    try:
        if (data := _opened(path)) is None:
            with _locked(path.with_suffix(".unfinished")) as descriptor:
                data = _opened(path, removes_damaged=True)
                data = _made(path, descriptor, name, write) if data is None else data
    except DataError:
        raise
    except OSError as error:
        remedy = "Free some space, or lower LOADERSPEC_CACHE_LIMIT" if disk_fault(error) else shortage(error)
        raise ShortageError(
            f"Cannot keep {name} in the cache {path.parent}: {error}. {remedy or 'Point LOADERSPEC_CACHE elsewhere'}."
        ) from error
    return Entry(data, str(path))


def _mapped(path: Path) -> np.ndarray:
    with pyarrow.memory_map(str(path)) as mapping:
        return np.frombuffer(mapping.read_buffer(), np.uint8)


def _opened(path: Path, removes_damaged: bool = False) -> np.ndarray | None:
    try:
        status, whole = path.stat(), _mapped(path)
    except FileNotFoundError:
        return None
    data, trailer = whole[: -_TRAILER.size], whole[-_TRAILER.size :].tobytes()
    size, date, checksum = _TRAILER.unpack(trailer) if len(trailer) == _TRAILER.size else (-1, 0, 0)
    is_trusted = size > ALWAYS_CHECKED_BYTES and status.st_mtime == date
    if size == len(data) and (is_trusted or xxhash.xxh3_64_intdigest(data.data) == checksum):
        with suppress(OSError):
            os.utime(path, (time.time(), date))
        return data
    if removes_damaged:
        warnings.warn(f"A file in the cache {path.parent} is damaged, and is being fetched again.", stacklevel=1)
        path.unlink(missing_ok=True)
    return None


@contextmanager
def _locked(path: Path, waits: bool = True) -> Iterator[int]:
    """A descriptor of a file that is removed afterwards, unless the block has renamed it."""
    while True:
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:
            path.parent.mkdir(parents=True, exist_ok=True)
            continue
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
            # The holder before may have renamed or removed it.
            if _is_at(descriptor, path):
                try:
                    yield descriptor
                    return
                finally:
                    if _is_at(descriptor, path):
                        path.unlink()
        finally:
            # Closing would not be enough, if a child that was forked meanwhile has the descriptor too.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _is_at(descriptor: int, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False


def _made(path: Path, descriptor: int, name: object, write: Write) -> np.ndarray:
    unfinished, date, limit = path.with_suffix(".unfinished"), int(time.time()) - 2, cache_limit()

    def reserve(size: int) -> None:
        if size + _TRAILER.size > limit:
            raise too_small(f"{name} needs {in_units(size)} or more at once")
        _grow(path.parent, descriptor, size + _TRAILER.size, limit)

    # A killed process may have left more. Not cut to nothing, which would make ext4 flush the file as it closes.
    os.ftruncate(descriptor, _TRAILER.size)
    write(str(unfinished), reserve)
    data = _mapped(unfinished)[: -_TRAILER.size]
    os.pwrite(descriptor, _TRAILER.pack(len(data), date, xxhash.xxh3_64_intdigest(data.data)), len(data))
    if len(data) > ALWAYS_CHECKED_BYTES:
        os.fsync(descriptor)
    os.utime(descriptor, (time.time(), date))
    unfinished.rename(path)
    return data


@contextmanager
def _ledger(folder: Path) -> Iterator[int]:
    """The file with the running total, locked. A killed process leaves that too high, which the next count mends."""
    descriptor = os.open(folder / "total", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _grow(folder: Path, descriptor: int, size: int, limit: int) -> None:
    """Makes room, and takes it at once, so that another process's count includes it."""
    with _ledger(folder) as ledger:
        had, noted = os.fstat(descriptor).st_size, os.pread(ledger, 20, 0)
        # Its first bytes were taken without being noted.
        more = size - had * (had > _TRAILER.size)
        total = int(noted) if noted.isdigit() else limit
        if total + more > limit:
            total = _evict(int(KEPT_SHARE * limit) - more)
        os.pwrite(ledger, b"%020d" % (total + more), 0)
        os.ftruncate(descriptor, size)


def block_files() -> list[tuple[Path, os.stat_result]]:
    found = []
    for path in blocks_folder().glob("*"):
        with suppress(FileNotFoundError):
            found += [(path, path.stat())] if _ENTRY.fullmatch(path.name) else []
    return found


def _evict(kept_bytes: int) -> int:
    """Removes the entries that were used longest ago. Returns the size of the rest."""
    files = sorted(block_files(), key=lambda file: file[1].st_atime_ns)
    total = sum(status.st_size for _, status in files)
    for path, status in files:
        if not path.suffix and total > kept_bytes:
            path.unlink(missing_ok=True)
            total -= status.st_size
        elif path.suffix:
            # Unless someone is still at work on it.
            with suppress(BlockingIOError), _locked(path, waits=False) as abandoned:
                total -= os.fstat(abandoned).st_size
    return total


def clear_blocks() -> None:
    if (folder := blocks_folder()).is_dir():
        with _ledger(folder) as ledger:
            os.pwrite(ledger, b"%020d" % _evict(-1), 0)
