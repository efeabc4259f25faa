"""From a user's `path` to files."""

import glob
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from loaderspec._errors import DataError, MissingFileError, listing
from loaderspec._storage.file import COMPRESSED_SUFFIXES, File, Folder, Location

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

# What files and folders of each split are called, in the order in which they are looked for.
TRAINING_NAMES = ("train", "training")
HELD_OUT_NAMES = ("val", "valid", "validation", "test", "testing", "dev")
VALIDATION_NAMES = tuple(name for name in HELD_OUT_NAMES if not name.startswith("test"))


def entries_of(path: Paths) -> list[Location]:
    return [path] if isinstance(path, (str, os.PathLike)) else list(path)


def with_compression(*suffixes: str) -> tuple[str, ...]:
    return tuple(suffix + codec for suffix in suffixes for codec in ("", *COMPRESSED_SUFFIXES))


def natural(entry: File | Folder) -> list[int | str]:
    """A sort key that puts `part_2` before `part_10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", str(entry)))]


def find_files(
    path: Paths, *suffix_groups: tuple[str, ...], recursive: bool = False, key: Callable[[File | Folder], Any] = str
) -> list[File]:
    """Expand a file, folder, glob or list of them. A folder gives the files of the first group of suffixes it has."""
    if not (entries := entries_of(path)):
        raise MissingFileError("The list of paths is empty. Give a file, a folder or a glob.")
    files: list[File] = []
    for entry in entries:
        given = str(File(entry).absolute())
        matches = [given] if os.path.exists(given) else glob.glob(given, recursive=True)
        if not matches:
            raise MissingFileError(f"{entry}: no such file or folder (looked for {given}). Check the path.")
        for match in sorted(matches, key=lambda match: key(File(match))):
            folder = Folder(match)
            files += sorted(_in_folder(folder, suffix_groups, recursive), key=key) if folder.exists() else [File(match)]
    if repeated := [file for file, count in Counter(files).items() if count > 1]:
        raise DataError(f"{repeated[0]} is named twice, which would count its rows twice. Name each file once.")
    return files


def _in_folder(folder: Folder, suffix_groups: Sequence[tuple[str, ...]], recursive: bool) -> list[File]:
    # Writers keep unfinished files and their own records under names that start with a dot or an underscore.
    found = [
        file
        for file in folder.files(recursive)
        if not any(part.startswith((".", "_")) for part in file.parts_below(folder) or ())
    ]
    groups = [[file for file in found if file.name.lower().endswith(suffixes)] for suffixes in suffix_groups]
    # A folder that has other data files keeps the rows that it had before zstd and bzip2 were read.
    for group in groups:
        if chosen := [file for file in group if not file.name.lower().endswith((".zst", ".bz2"))]:
            if passed_over := sorted(file.name for file in set(group) - set(chosen)):
                names = listing(passed_over, 3)
                warnings.warn(f"{folder}: passed over {names}. To read all its files, use a glob.", stacklevel=1)
            return chosen
    if chosen := next(filter(None, groups), []):
        return chosen
    wanted = [suffix for suffixes in suffix_groups for suffix in suffixes if not suffix.endswith(COMPRESSED_SUFFIXES)]
    held = listing(sorted(file.name for file in found), 5)
    raise MissingFileError(
        f"{folder} has no data files ({', '.join(wanted)}); it holds {held}. "
        "Check the path, or name the files with a glob."
    )


def find_split_files(path: Paths, *suffix_groups: tuple[str, ...]) -> list[File]:
    """Like `find_files`, but a folder must not hold both training and held-out data."""
    files = find_files(path, *suffix_groups, key=natural)
    kinds = {re.split(r"[^a-z]", file.name.lower())[0] for file in files}
    is_folder = isinstance(path, (str, os.PathLike)) and Folder(path).exists()
    if is_folder and kinds.intersection(TRAINING_NAMES) and kinds.intersection(HELD_OUT_NAMES):
        raise DataError(f"{path} holds several splits ({listing(file.name for file in files)}). Name the file to read.")
    return files


def name_files(files: Sequence[File]) -> str:
    return listing(files, most=1) if files else "The dataset"
