"""Downloaded and unpacked bytes, which the ranks and jobs of a machine share, up to a size.

An entry is one file: its bytes, then a trailer by which damage is noticed. Whoever makes it holds a lock on its
unfinished file, and the others wait for that. Readers map it, so removing it never harms them, and a process that is
killed leaves nothing that another must clean up.
"""

import hashlib
import os
import re
import shutil
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow
import xxhash

from loaderspec._errors import DataError, NotTheRowsFaultError, ShortageError, disk_fault, shortage, warn
from loaderspec._storage.cache_folder import cache_root, make_private, waiting_for_a_writer
from loaderspec._storage.locks import holding, locked

# The size of the bytes, the file's date, and their checksum.
_TRAILER = struct.Struct("<QQQ")
# A larger entry is read only if its date has changed, so that opening stays quick.
ALWAYS_CHECKED_BYTES = 16 << 20
_UNFINISHED = ".unfinished"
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


class Wanted(NamedTuple):
    """An entry whose size is known. `name` is its source, for errors."""

    key: object
    name: object
    size: int


def blocks_folder() -> Path:
    return cache_root() / "blocks"


def in_units(size: float) -> str:
    power = min(4, max(0, int(size).bit_length() - 1) // 10)
    return f"{size / 1024**power:.4g} {['bytes', 'KiB', 'MiB', 'GiB', 'TiB'][power]}"


def cache_limit() -> int:
    """By default, half of the disk's space that is free or that the entries already have."""
    folder, total = blocks_folder(), 0
    with suppress(OSError, ValueError):
        total = int((folder / "total").read_bytes())
    return _limit_on(next(place for place in (folder, *folder.parents) if place.exists()), total)


def _limit_on(disk: Path | str, total: int) -> int:
    if not (given := os.environ.get("LOADERSPEC_CACHE_LIMIT", "").strip()):
        return (shutil.disk_usage(disk).free + total) // 2
    match = re.fullmatch(r"(\d+\.?\d*) ?([kmgt]?)(i?)b?", given.lower())
    if match is None or not float(match[1]):
        raise DataError(f"LOADERSPEC_CACHE_LIMIT must be a size such as 64MiB or 200GB, not {given!r}.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2]])


def too_small(need: str, remedy: str = "") -> NotTheRowsFaultError:
    limit = f"{need}, but the cache may hold only {in_units(cache_limit())}"
    if os.environ.get("LOADERSPEC_CACHE_LIMIT", "").strip():
        return NotTheRowsFaultError(f"{limit}. Raise LOADERSPEC_CACHE_LIMIT{remedy}.")
    return NotTheRowsFaultError(
        f"{limit}, half of the free space on the disk of {cache_root()}. Free some, point LOADERSPEC_CACHE at a "
        f"larger disk, allow more with LOADERSPEC_CACHE_LIMIT{remedy}."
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
    path = _path_in(folder := str(blocks_folder()), key)
    with _keeping(name), ExitStack() as locks:
        if isinstance(found := _found_or_begun(path, locks), np.ndarray):
            return Entry(found, path)
        write(path + _UNFINISHED, lambda size: _grow(folder, {found: Wanted(key, name, size)}))
        [data] = _finish(folder, {path: found})
        return Entry(data, path)


def cached_together(wanted: Sequence[Wanted], write: Callable[[dict[int, str]], None]) -> list[np.ndarray | None]:
    """The same for several. `write` fills all that are lacking: it gets their paths, by their places in `wanted`.

    None stands for an entry that someone else is making. To wait for it while holding the others could deadlock.
    """
    folder = str(blocks_folder())
    paths = [_path_in(folder, entry.key) for entry in wanted]
    found: list[np.ndarray | None] = [None] * len(wanted)
    descriptors: dict[int, int] = {}
    with _keeping(wanted[0].name), ExitStack() as locks:
        for at, path in enumerate(paths):
            with suppress(BlockingIOError):
                if isinstance(entry := _found_or_begun(path, locks, waits=False), np.ndarray):
                    found[at] = entry
                else:
                    descriptors[at] = entry
        if descriptors:
            _grow(folder, {descriptor: wanted[at] for at, descriptor in descriptors.items()})
            write({at: paths[at] + _UNFINISHED for at in descriptors})
            made = _finish(folder, {paths[at]: descriptor for at, descriptor in descriptors.items()})
            for at, data in zip(descriptors, made):
                found[at] = data
    return found


def _path_in(folder: str, key: object) -> str:
    # Plain strings, since pathlib's cost adds up over many small blocks.
    return f"{folder}/{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"


@contextmanager
def _keeping(name: object) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except OSError as error:
        remedy = "Free some space, or lower LOADERSPEC_CACHE_LIMIT" if disk_fault(error) else shortage(error)
        remedy = remedy or "Point LOADERSPEC_CACHE elsewhere"
        raise ShortageError(f"Cannot keep {name} in the cache {blocks_folder()}: {error}. {remedy}.") from error


def _mapped(path: str) -> np.ndarray:
    with pyarrow.memory_map(path) as mapping:
        return np.frombuffer(mapping.read_buffer(), np.uint8)


def _opened(path: str, removes_damaged: bool = False) -> np.ndarray | None:
    try:
        status, whole = os.stat(path), _mapped(path)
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
        warn(f"A file in the cache {blocks_folder()} is damaged, and is being fetched again.")
        Path(path).unlink(missing_ok=True)
    return None


def _locked(path: str, waits: bool = True) -> AbstractContextManager[int]:
    return locked(path, waiting_for_a_writer if waits else None)


def _found_or_begun(path: str, locks: ExitStack, waits: bool = True) -> np.ndarray | int:
    """An entry's bytes. If it is lacking, a descriptor of its unfinished file, whose lock is added to `locks`."""
    if (data := _opened(path)) is not None:
        return data
    make_private(os.path.dirname(path))
    descriptor = locks.enter_context(_locked(path + _UNFINISHED, waits))
    if (data := _opened(path, removes_damaged=True)) is not None:
        return data
    # A killed process may have left more. Not cut to nothing, which would make ext4 flush the file as it closes.
    os.ftruncate(descriptor, _TRAILER.size)
    return descriptor


def _seal(path: str, descriptor: int) -> np.ndarray:
    data, date = _mapped(path + _UNFINISHED)[: -_TRAILER.size], int(time.time()) - 2
    os.pwrite(descriptor, _TRAILER.pack(len(data), date, xxhash.xxh3_64_intdigest(data.data)), len(data))
    if len(data) > ALWAYS_CHECKED_BYTES:
        os.fsync(descriptor)
    os.utime(descriptor, (time.time(), date))
    return data


def _finish(folder: str, descriptors: dict[str, int]) -> list[np.ndarray]:
    """Makes entries at these paths of the files that were written for them. Returns their bytes."""
    sealed = list(starmap(_seal, descriptors.items()))
    # Not during a count, which would miss a file that changed its name.
    with _ledger(folder):
        for path in descriptors:
            os.rename(path + _UNFINISHED, path)
    return sealed


@contextmanager
def _ledger(folder: Path | str) -> Iterator[int]:
    """The file with the running total, locked. A killed process leaves that too high, which the next count mends."""
    descriptor = os.open(f"{folder}/total", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        with holding(descriptor, waiting_for_a_writer):
            yield descriptor
    finally:
        os.close(descriptor)


def _grow(folder: str, entries: dict[int, Wanted]) -> None:
    """Makes room for entries, by their descriptors, and takes it at once, so that another's count includes it."""
    with _ledger(folder) as ledger:
        noted, more = os.pread(ledger, 20, 0), 0
        limit = _limit_on(folder, int(noted) if noted.isdigit() else 0)
        for descriptor, entry in entries.items():
            had, size = os.fstat(descriptor).st_size, entry.size + _TRAILER.size
            if size > limit:
                raise too_small(f"{entry.name} needs {in_units(entry.size)} or more at once")
            # Its first bytes were taken without being noted.
            more += size - had * (had > _TRAILER.size)
        total = int(noted) if noted.isdigit() else limit
        if total + more > limit:
            total = _evict(int(KEPT_SHARE * limit) - more)
        os.pwrite(ledger, b"%020d" % (total + more), 0)
        for descriptor, entry in entries.items():
            os.ftruncate(descriptor, entry.size + _TRAILER.size)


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
            with suppress(BlockingIOError), _locked(str(path), waits=False) as abandoned:
                total -= os.fstat(abandoned).st_size
    return total


def clear_blocks() -> None:
    if (folder := blocks_folder()).is_dir():
        with _ledger(folder) as ledger:
            os.pwrite(ledger, b"%020d" % _evict(-1), 0)
