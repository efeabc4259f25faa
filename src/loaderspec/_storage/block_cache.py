"""The cache's downloaded and unpacked bytes, which the ranks and jobs of a machine share, up to a size.

An entry is one file: its bytes, then its seal. Its unfinished file is also its lock. Readers map it, so removing it
never harms them.
"""

import os
import re
import shutil
import struct
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow

from loaderspec._errors import DataError, NotTheRowsFaultError
from loaderspec._storage.cache_folder import cache_root, make_private
from loaderspec._storage.entries import (
    ALWAYS_CHECKED_BYTES,
    UNFINISHED,
    Seal,
    blaming_the_cache,
    found_or_locked,
    hashed,
    waiting_for_a_writer,
)
from loaderspec._storage.locks import locked

# How a `Seal` is stored.
_TRAILER = struct.Struct("<QQQ")
_ENTRY = re.compile(r"[0-9a-f]{32}(\.unfinished)?")
# Room is made for many entries at a time, since finding the oldest means looking at all.
KEPT_SHARE = 0.9
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


class Entry(NamedTuple):
    """A block's bytes, and the file that holds them. In the file they are followed by their seal."""

    data: np.ndarray
    path: str


class WantedBlock(NamedTuple):
    """A block whose size is known before it is made. Errors call its source `name`."""

    key: object
    name: object
    size: int


def blocks_folder() -> Path:
    return cache_root() / "blocks"


def in_units(size: float) -> str:
    """Words a number of bytes, such as "1.5 GiB"."""
    power = min(4, max(0, int(size).bit_length() - 1) // 10)
    return f"{size / 1024**power:.4g} {['bytes', 'KiB', 'MiB', 'GiB', 'TiB'][power]}"


def cache_limit() -> int:
    """Returns the cap on all blocks, in bytes. By default it is half of the space that is free or already theirs."""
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
    """Words the error for a `need` that is above the cap. `remedy` adds to the usual ones, and opens with a comma."""
    limit = f"{need}, but the cache may hold only {in_units(cache_limit())}"
    if os.environ.get("LOADERSPEC_CACHE_LIMIT", "").strip():
        return NotTheRowsFaultError(f"{limit}. Raise LOADERSPEC_CACHE_LIMIT{remedy}.")
    return NotTheRowsFaultError(
        f"{limit}, half of the free space on the disk of {cache_root()}. Free some, point LOADERSPEC_CACHE at a "
        f"larger disk, allow more with LOADERSPEC_CACHE_LIMIT{remedy}."
    )


def cached_bytes(key: object, name: object, produce: Callable[[], Iterable[bytes | memoryview]]) -> Entry:
    """Returns the bytes that `produce` gives in pieces, once for each `key`. Errors call their source `name`."""
    folder = str(blocks_folder())
    path = _path_in(folder, key)
    with _keeping(name, folder), ExitStack() as locks:
        make_private(folder)
        if isinstance(found := _found_or_begun(path, locks), Entry):
            return found
        with open(path + UNFINISHED, "r+b") as file:
            for piece in produce():
                _grow(folder, {found: WantedBlock(key, name, file.tell() + len(piece))})
                file.write(piece)
                # A large one would otherwise be held while its copy is mapped.
                del piece
        return _finish(folder, {path: found})[0]


def cached_together(wanted: Sequence[WantedBlock], write: Callable[[dict[int, str]], None]) -> list[Entry | None]:
    """Returns several blocks. `write` fills all that are missing: it gets their paths, by their places in `wanted`.

    Among several, None stands for one that someone else is making: to wait while holding the others could deadlock.
    """
    folder = str(blocks_folder())
    paths = [_path_in(folder, entry.key) for entry in wanted]
    found: list[Entry | None] = [None] * len(wanted)
    descriptors: dict[int, int] = {}
    with _keeping(wanted[0].name, folder), ExitStack() as locks:
        make_private(folder)
        for at, path in enumerate(paths):
            with suppress(BlockingIOError):
                if isinstance(entry := _found_or_begun(path, locks, waits=len(paths) == 1), Entry):
                    found[at] = entry
                else:
                    descriptors[at] = entry
        if descriptors:
            _grow(folder, {descriptor: wanted[at] for at, descriptor in descriptors.items()})
            write({at: paths[at] + UNFINISHED for at in descriptors})
            made = _finish(folder, {paths[at]: descriptor for at, descriptor in descriptors.items()})
            for at, entry in zip(descriptors, made):
                found[at] = entry
    return found


def _path_in(folder: str, key: object) -> str:
    # Plain strings, since pathlib's cost adds up over many small blocks.
    return f"{folder}/{hashed(repr(key), 32)}"


def _keeping(name: object, folder: str) -> AbstractContextManager[None]:
    if_full = "Free some space, or lower LOADERSPEC_CACHE_LIMIT"
    return blaming_the_cache(f"Cannot keep {name} in the cache {folder}", if_full)


def _mapped(path: str) -> np.ndarray:
    with pyarrow.memory_map(path) as mapping:
        return np.frombuffer(mapping.read_buffer(), np.uint8)


def _opened(path: str) -> Entry | None:
    try:
        status, whole = os.stat(path), _mapped(path)
        data, seal = whole[: -_TRAILER.size], Seal(*_TRAILER.unpack(whole[-_TRAILER.size :].data))
    except (FileNotFoundError, struct.error):
        return None
    if not seal.fits(len(data), status.st_mtime, [data.data]):
        return None
    with suppress(OSError):
        seal.set_date_of(path)
    return Entry(data, path)


def _found_or_begun(path: str, locks: ExitStack, waits: bool = True) -> Entry | int:
    """Returns a block, or else the descriptor of its unfinished file, whose lock is added to `locks`."""
    if_damaged = f"A file in the cache {os.path.dirname(path)} is damaged, and is being fetched again."
    if isinstance(found := found_or_locked(path, _opened, path + UNFINISHED, locks, if_damaged, waits), int):
        # A killed process may have left more. Not cut to nothing, which would make ext4 flush the file as it closes.
        os.ftruncate(found, _TRAILER.size)
    return found


def _seal(path: str, descriptor: int) -> Entry:
    data = _mapped(path + UNFINISHED)[: -_TRAILER.size]
    seal = Seal.of(len(data), [data.data])
    os.pwrite(descriptor, _TRAILER.pack(*seal), len(data))
    # A smaller block that a power cut has damaged is noticed by its checksum.
    if len(data) > ALWAYS_CHECKED_BYTES:
        os.fsync(descriptor)
    seal.set_date_of(descriptor)
    return Entry(data, path)


def _finish(folder: str, descriptors: dict[str, int]) -> list[Entry]:
    sealed = list(starmap(_seal, descriptors.items()))
    # Not during a count, which would miss a file that changed its name.
    with _ledger(folder):
        for path in descriptors:
            os.rename(path + UNFINISHED, path)
    return sealed


def _ledger(folder: Path | str) -> AbstractContextManager[int]:
    """Locks the file with the blocks' total size. A killed process leaves that too high, which the next count mends."""
    return locked(f"{folder}/total", waiting_for_a_writer, keeps_file=True)


def _grow(folder: str, entries: dict[int, WantedBlock]) -> None:
    """Makes room for entries, by their descriptors, and takes it at once, so that another's count includes it."""
    with _ledger(folder) as ledger:
        noted, more = os.pread(ledger, 20, 0), 0
        limit = _limit_on(folder, int(noted) if noted.isdigit() else 0)
        for descriptor, entry in entries.items():
            had, size = os.fstat(descriptor).st_size, entry.size + _TRAILER.size
            if size > limit:
                raise too_small(f"{entry.name} needs {in_units(entry.size)} or more at once")
            # The few bytes that an unfinished file begins with are not yet in the total.
            more += size - had * (had > _TRAILER.size)
        total = int(noted) if noted.isdigit() else limit
        if total + more > limit:
            total = _evict(int(KEPT_SHARE * limit) - more)
        os.pwrite(ledger, b"%020d" % (total + more), 0)
        for descriptor, entry in entries.items():
            os.ftruncate(descriptor, entry.size + _TRAILER.size)


def block_files() -> list[tuple[Path, os.stat_result]]:
    """Returns the path and the status of every block, finished or not."""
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
            # An unfinished file goes too, unless someone is still writing it.
            with suppress(BlockingIOError), locked(path, waiting=None) as abandoned:
                total -= os.fstat(abandoned).st_size
    return total


def clear_blocks() -> None:
    if (folder := blocks_folder()).is_dir():
        with _ledger(folder) as ledger:
            os.pwrite(ledger, b"%020d" % _evict(-1), 0)
