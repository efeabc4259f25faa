"""Finding a dataset's files, and fingerprinting what is in them."""

import glob
import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from loaderspec._errors import DataError, MissingFileError, listing

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_FINGERPRINT_BYTES = 32 << 20
_PROBE_BYTES = 4096
_MOST_PROBES = 64


def natural(path: Path) -> list[Any]:
    """A sort key that puts `part_2` before `part_10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", str(path)))]


def find_files(
    path: Paths, *suffix_groups: tuple[str, ...], recursive: bool = False, key: Callable[[Path], Any] = str
) -> list[Path]:
    """Expand a file, folder, glob or list of them. A folder gives the files of the first group of suffixes it has."""
    entries = [path] if isinstance(path, (str, os.PathLike)) else list(path)
    if not entries:
        raise MissingFileError("The list of paths is empty. Give a file, a folder or a glob.")
    files: list[Path] = []
    for entry in entries:
        given = Path(entry).expanduser().absolute()
        matches = [given] if given.exists() else [Path(match) for match in glob.glob(str(given), recursive=True)]
        if not matches:
            raise MissingFileError(f"{entry}: no such file or folder (looked for {given}). Check the path.")
        for match in sorted(matches, key=key):
            files += sorted(_in_folder(match, suffix_groups, recursive), key=key) if match.is_dir() else [match]
    if repeated := [file for file, count in Counter(files).items() if count > 1]:
        raise DataError(f"{repeated[0]} is named twice, which would count its rows twice. Name each file once.")
    return files


def _in_folder(folder: Path, suffix_groups: Sequence[tuple[str, ...]], recursive: bool) -> list[Path]:
    # Writers keep unfinished files and their own records under names that start with a dot or an underscore.
    found = [
        file
        for file in (folder.rglob("*") if recursive else folder.iterdir())
        if not file.is_dir() and not any(part.startswith((".", "_")) for part in file.relative_to(folder).parts)
    ]
    for suffixes in suffix_groups:
        if chosen := [file for file in found if file.name.lower().endswith(suffixes)]:
            return chosen
    wanted = ", ".join(suffix for suffixes in suffix_groups for suffix in suffixes)
    raise MissingFileError(
        f"{folder} has no data files ({wanted}); it holds {listing(sorted(file.name for file in found), 5)}. "
        "Check the path, or name the files with a glob."
    )


def fingerprint_files(files: Sequence[Path]) -> str:
    """Hashes every byte of small data. Of large data: each file's size, and probes spread through it."""
    sizes = [file.stat().st_size for file in files]
    whole = sum(sizes) <= _FINGERPRINT_BYTES
    probes = max(2, min(_MOST_PROBES, _FINGERPRINT_BYTES // _PROBE_BYTES // max(1, len(files))))
    hasher = hashlib.sha256(repr(sizes).encode())
    for file, size in zip(files, sizes):
        with open(file, "rb", buffering=0) as stream:
            if whole:
                hasher.update(stream.read())
                continue
            for probe in range(probes):
                stream.seek(max(0, size - _PROBE_BYTES) * probe // (probes - 1))
                hasher.update(stream.read(_PROBE_BYTES))
    return hasher.hexdigest()[:16]


def cache_key(files: Sequence[Path]) -> list[Any]:
    """Names derived data. Where the fingerprint only samples the content, the dates catch an edit that it misses."""
    stats = [file.stat() for file in files]
    dates = [stat.st_mtime_ns for stat in stats] if sum(stat.st_size for stat in stats) > _FINGERPRINT_BYTES else []
    return [fingerprint_files(files), [file.suffixes[-2:] for file in files], dates]


def find_split_files(path: Paths, *suffix_groups: tuple[str, ...]) -> list[Path]:
    """Like `find_files`, but a folder must not hold both training and held-out data."""
    files = find_files(path, *suffix_groups, key=natural)
    kinds = {re.split(r"[^a-z]", file.name.lower())[0] for file in files}
    is_folder = isinstance(path, (str, os.PathLike)) and Path(path).expanduser().is_dir()
    if is_folder and "train" in kinds and kinds & {"dev", "val", "valid", "validation", "test"}:
        raise DataError(f"{path} holds several splits ({listing(file.name for file in files)}). Name the file to read.")
    return files


def name_files(files: Sequence[Path]) -> str:
    return listing(files, most=1) if files else "The dataset"
