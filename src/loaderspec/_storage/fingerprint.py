"""Recognising files by what they hold."""

import hashlib
from collections.abc import Sequence

from loaderspec._storage.file import File

# These decide a fingerprint, and so are part of the stored format.
_HASHED_WHOLE_BYTES = 32 << 20
_PROBE_BYTES = 4096
_MOST_PROBES = 64


def fingerprint_files(files: Sequence[File]) -> str:
    """Hashes every byte of small data. Of large data: each file's size, and probes spread through it."""
    sizes = [file.size for file in files]
    is_small = sum(sizes) <= _HASHED_WHOLE_BYTES
    probes = max(2, min(_MOST_PROBES, _HASHED_WHOLE_BYTES // _PROBE_BYTES // max(1, len(files))))
    hasher = hashlib.sha256(repr(sizes).encode())
    for file, size in zip(files, sizes):
        starts = (max(0, size - _PROBE_BYTES) * probe // (probes - 1) for probe in range(probes))
        for data in [file.read()] if is_small else file.read_ranges(starts, _PROBE_BYTES):
            hasher.update(data)
    return hasher.hexdigest()[:16]


def cache_key(files: Sequence[File]) -> list[object]:
    """Names derived data. Where the fingerprint only samples the content, the versions catch an edit that it misses."""
    is_sampled = sum(file.size for file in files) > _HASHED_WHOLE_BYTES
    return [fingerprint_files(files), [(file.suffix, file.version if is_sampled else None) for file in files]]
