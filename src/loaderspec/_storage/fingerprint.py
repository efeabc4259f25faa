"""Recognising files by what they hold."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate

from loaderspec._storage.file import File, for_each_file
from loaderspec._threads import in_parallel

# These decide a fingerprint, and so are part of the stored format.
HASHED_WHOLE_BYTES = 32 << 20
_PROBE_BYTES = 4096
_MOST_PROBES = 64
_SPREAD_PROBES = 32


def fingerprint_files(files: Sequence[File], is_spread: bool = False) -> str:
    """Hashes every byte of small data, and of large data each file's size and probes spread through it.

    With `is_spread`, as under order="blocks", it returns `fingerprint_spread`, which reads far less.
    """
    sizes = [file.size for file in files]
    if is_spread:
        return fingerprint_spread(sizes, files.__getitem__)
    is_small = sum(sizes) <= HASHED_WHOLE_BYTES
    probes = max(2, min(_MOST_PROBES, HASHED_WHOLE_BYTES // _PROBE_BYTES // max(1, len(files))))
    hasher = hashlib.sha256(repr(sizes).encode())

    def sample(file: File) -> bytes:
        starts = [max(0, file.size - _PROBE_BYTES) * probe // (probes - 1) for probe in range(probes)]
        return file.read() if is_small else b"".join(file.read_ranges(starts, _PROBE_BYTES))

    for data in for_each_file(sample, files):
        hasher.update(data)
    return hasher.hexdigest()[:16]


def fingerprint_spread(sizes: Sequence[int], file_at: Callable[[int], File]) -> str:
    """Hashes the files' sizes, and a few probes spread over all of them together, however many they are."""
    bounds = list(accumulate(sizes, initial=0))

    def probe(place: int) -> bytes:
        number = bisect_right(bounds, place) - 1
        return b"".join(file_at(number).read_ranges([place - bounds[number]], _PROBE_BYTES))

    places = [bounds[-1] * (2 * at + 1) // (2 * _SPREAD_PROBES) for at in range(_SPREAD_PROBES * bool(bounds[-1]))]
    return hashlib.sha256(repr(list(sizes)).encode() + b"".join(in_parallel(probe, places))).hexdigest()[:16]
