"""Fetching many ranges of files, or many whole files, side by side."""

import gc
import weakref
from collections.abc import Sequence
from itertools import filterfalse
from typing import NamedTuple, cast

import numpy as np

from loaderspec._progress import progress_bar
from loaderspec._storage.block_cache import KEPT_SHARE, cache_limit, cached_together, in_units, too_small
from loaderspec._storage.client import carry_out
from loaderspec._storage.file import File
from loaderspec._storage.remote import RemoteFile
from loaderspec._threads import in_parallel

# Each range of a group holds a file open until all have arrived.
_MOST_TOGETHER = 16
_FILES_AT_ONCE = 8


class Range(NamedTuple):
    file: File
    start: int
    stop: int

    def fetched(self) -> np.ndarray:
        return self.file.fetched(self.start, self.stop)


def fetched_together(ranges: Sequence[Range]) -> list[np.ndarray]:
    """Returns the bytes of each range, in order.

    One thread asks for many small ones: a thread for each would run slowly on cold caches, and fight for the GIL.
    """
    small, found = list(filter(_takes_one_request, dict.fromkeys(ranges))), {}
    for at in range(0, len(small), _MOST_TOGETHER):
        found.update(_downloaded(small[at : at + _MOST_TOGETHER]))
    others = [wanted for wanted in ranges if wanted not in found]
    found.update(zip(others, in_parallel(Range.fetched, others, _MOST_TOGETHER)))
    return [found[wanted] for wanted in ranges]


def fetch_for_reading(files: Sequence[File]) -> None:
    """Brings into the cache what each file's `read` will need: a small file whole, and a large one's pages."""
    wholes = [Range(file, 0, file.size) for file in files]
    fetched_together(list(filter(_takes_one_request, wholes)))
    list(in_parallel(lambda whole: len(whole.file.read()), filterfalse(_takes_one_request, wholes)))


def _takes_one_request(wanted: Range) -> bool:
    return isinstance(wanted.file, RemoteFile) and wanted.file.takes_one_request(wanted.start, wanted.stop)


def _downloaded(ranges: list[Range]) -> dict[Range, np.ndarray]:
    """Fetches ranges with one message to the fetcher. It may leave out those that someone else is downloading."""
    files = [cast(RemoteFile, wanted.file) for wanted in ranges]

    def write(paths: dict[int, str]) -> None:
        carry_out([files[at].download(ranges[at].start, ranges[at].stop, path) for at, path in paths.items()])

    found = cached_together([file.in_cache(start, stop) for file, (_, start, stop) in zip(files, ranges)], write)
    return {wanted: entry.data for wanted, entry in zip(ranges, found) if entry is not None}


class Room:
    """A claim on the cache's space for whole files, by name. It lasts for as long as a dataset refers to it."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self.sizes = sizes


_claims: weakref.WeakSet[Room] = weakref.WeakSet()


def claim_room(sizes: dict[str, int], place: str) -> Room:
    """Claims room for whole files, or raises if they do not fit beside this process's other claims."""
    limit, own = KEPT_SHARE * cache_limit(), sum(sizes.values())

    def total() -> int:
        return sum({name: size for claim in [*_claims, Room(sizes)] for name, size in claim.sizes.items()}.values())

    if own <= limit < total():
        # Some claims may belong to datasets that are no longer in use.
        gc.collect()
    if (needed := total()) > limit:
        others = f", and other datasets {in_units(needed - own)}" if needed > own else ""
        need = f"{place}: a full shuffle needs all {in_units(own)} of it on every machine{others}"
        raise too_small(need, ', or set order="blocks"')
    _claims.add(room := Room(sizes))
    return room


def mirror(files: Sequence[File], place: str) -> None:
    """Fetches the remote files whole, as a full shuffle needs. Errors call their dataset `place`."""
    if not (remote := [file for file in files if isinstance(file, RemoteFile)]):
        return
    room = claim_room({str(file): file.size for file in remote}, place)
    with progress_bar("Downloading", total=sum(room.sizes.values()), delay=2) as bar:
        for size in in_parallel(lambda file: file.mirror(room), remote, _FILES_AT_ONCE):
            bar.update(size)
