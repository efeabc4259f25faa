"""The protocol that every entry of the cache follows, whether it is a block or a folder of prepared data.

1. An entry is named by a hash of its key. A reader checks it against its seals, and takes no lock.
2. Whoever finds it missing or damaged takes its lock, and looks again.
3. The lock's holder writes it under a name that ends in `.unfinished`, seals each file, and renames it.

So an entry is made once and is whole or absent, and the next holder takes over from one that was killed.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import xxhash

from loaderspec._errors import DataError, ShortageError, disk_fault, shortage, warn
from loaderspec._progress import saying_if_slow
from loaderspec._storage.atomic import discard
from loaderspec._storage.cache_folder import cache_root
from loaderspec._storage.locks import locked

UNFINISHED = ".unfinished"
# A larger file's checksum is compared only if its date has changed, so that opening it stays quick.
ALWAYS_CHECKED_BYTES = 16 << 20
_Found = TypeVar("_Found")
_Pieces = Iterable[bytes | memoryview]


class Seal(NamedTuple):
    """What was written to a file, by which damage is noticed. The writer gives the file this `date`."""

    size: int
    date: int
    checksum: int

    @classmethod
    def of(cls, size: int, pieces: _Pieces) -> "Seal":
        # The date is in the past, so that any later write changes it, however coarse the file system's clock is.
        return cls(size, int(time.time()) - 2, _checksum(pieces))

    def fits(self, size: int, date: float, pieces: _Pieces) -> bool:
        is_trusted = size > ALWAYS_CHECKED_BYTES and date == self.date
        return size == self.size and (is_trusted or _checksum(pieces) == self.checksum)

    def set_date_of(self, file: str | Path | int) -> None:
        """Gives the file this seal's date, and marks it as just used by its time of access."""
        os.utime(file, (time.time(), self.date))


def _checksum(pieces: _Pieces) -> int:
    hasher = xxhash.xxh3_64()
    for piece in pieces:
        hasher.update(piece)
    return hasher.intdigest()


def hashed(key: str, digits: int) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:digits]


def found_or_locked(
    path: str, read: Callable[[str], _Found | None], lock: str, locks: ExitStack, if_damaged: str, waits: bool = True
) -> _Found | int:
    """Returns the entry at `path`. If there is none, the caller must make it, and gets its lock's descriptor instead.

    Args:
        read: Opens the entry, or returns None if it is missing or does not fit its seals.
        lock: The path of the file to lock. The lock is added to `locks`.
        if_damaged: The warning for an entry that has to be removed.
        waits: Whether to wait for another who is making it, rather than raise `BlockingIOError`.
    """
    if (found := read(path)) is not None:
        return found
    descriptor = locks.enter_context(locked(lock, waiting_for_a_writer if waits else None))
    if not os.path.lexists(path):
        return descriptor
    if (found := read(path)) is not None:
        return found
    # Unless it has just been evicted.
    if os.path.lexists(path):
        warn(if_damaged)
        discard(Path(path))
    return descriptor


def waiting_for_a_writer() -> AbstractContextManager[None]:
    """Explains a long wait for a lock. A process that is killed gives up its locks, but a suspended one keeps them."""
    return saying_if_slow(
        f"Waiting for a file that is being written to the cache {cache_root()}. If a suspended process is writing it, "
        "continue or end that process."
    )


@contextmanager
def blaming_the_cache(failure: str, if_full: str = "") -> Iterator[None]:
    """Turns an OSError into an error that begins with `failure`. `if_full` is a remedy for a full disk."""
    try:
        yield
    except DataError:
        raise
    except OSError as error:
        remedy = (disk_fault(error) and if_full) or shortage(error) or "Point LOADERSPEC_CACHE elsewhere"
        raise ShortageError(f"{failure}: {error}. {remedy}.") from error
