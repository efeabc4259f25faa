"""Many ranges of files at once.

A thread that is woken for one small range runs slowly on cold caches, and fights the others for the GIL. So one thread
asks for several, and is woken when all are there.
"""

from collections.abc import Sequence
from itertools import filterfalse
from typing import NamedTuple, cast

import numpy as np

from loaderspec._storage.block_cache import cached_together
from loaderspec._storage.client import carry_out
from loaderspec._storage.file import File
from loaderspec._storage.remote import RemoteFile
from loaderspec._threads import in_parallel

# Each holds a file open until all have arrived.
_MOST_TOGETHER = 16


class Range(NamedTuple):
    file: File
    start: int
    stop: int

    def fetched(self) -> np.ndarray:
        return self.file.fetched(self.start, self.stop)


def fetched_together(ranges: Sequence[Range]) -> list[np.ndarray]:
    """The bytes of each."""
    small, found = list(filter(_takes_one_request, dict.fromkeys(ranges))), {}
    for at in range(0, len(small), _MOST_TOGETHER):
        found.update(_downloaded(small[at : at + _MOST_TOGETHER]))
    others = [wanted for wanted in ranges if wanted not in found]
    found.update(zip(others, in_parallel(Range.fetched, others, _MOST_TOGETHER)))
    return [found[wanted] for wanted in ranges]


def fetch_for_reading(files: Sequence[File]) -> None:
    """Brings into the cache what their `read` will need, which for a large file is its pages."""
    wholes = [Range(file, 0, file.size) for file in files]
    fetched_together(list(filter(_takes_one_request, wholes)))
    list(in_parallel(lambda whole: len(whole.file.read()), filterfalse(_takes_one_request, wholes)))


def _takes_one_request(wanted: Range) -> bool:
    return isinstance(wanted.file, RemoteFile) and wanted.file.takes_one_request(wanted.start, wanted.stop)


def _downloaded(ranges: list[Range]) -> dict[Range, np.ndarray]:
    """Without those that someone else is downloading."""
    files = [cast(RemoteFile, wanted.file) for wanted in ranges]

    def write(paths: dict[int, str]) -> None:
        carry_out([files[at].download(ranges[at].start, ranges[at].stop, path) for at, path in paths.items()])

    found = cached_together([file.in_cache(start, stop) for file, (_, start, stop) in zip(files, ranges)], write)
    return {wanted: data for wanted, data in zip(ranges, found) if data is not None}
