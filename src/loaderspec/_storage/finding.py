"""From a user's `path` to files."""

import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice, starmap
from typing import Any

from loaderspec._errors import DataError, MissingFileError, RemoteError, listing, warn
from loaderspec._storage.file import COMPRESSED_SUFFIXES, File, Folder, Location
from loaderspec._storage.splits import HELD_OUT_NAMES, TRAINING_NAMES, refuse_mixed_splits
from loaderspec._storage.threads import in_parallel
from loaderspec._storage.urls import before_pattern, is_url

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

# Suffixes of data that some reader takes, which are worth a word when they are passed over.
_DATA_SUFFIXES = (
    ".h5",
    ".hdf5",
    ".npy",
    ".bin",
    ".parquet",
    ".csv",
    ".tsv",
    ".jsonl",
    ".ndjson",
    ".arrow",
    ".tar",
    ".mds",
)
_MOST_FOLDERS_SEARCHED = 1000
_NOTED_BYTES = 32 << 20
# For so many files of one remote folder, listing it takes fewer requests than asking for each.
_LISTED_FROM = 64


def entries_of(path: Paths) -> list[Location]:
    return [path] if isinstance(path, (str, os.PathLike)) else list(path)


def with_compression(*suffixes: str) -> tuple[str, ...]:
    return tuple(suffix + codec for suffix in suffixes for codec in ("", *COMPRESSED_SUFFIXES))


def natural(entry: File | Folder) -> list[int | str]:
    """A sort key that puts `part_2` before `part_10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", str(entry)))]


def find_files(
    path: Paths,
    *suffix_groups: tuple[str, ...],
    recursive: bool = False,
    key: Callable[[File | Folder], Any] = str,
    counts_all_others: bool = False,
) -> list[File]:
    """Expand a file, folder, glob or list of them. A folder gives the files of the first group of suffixes it has.

    The files are pinned. It warns of data that a folder holds and does not give; with `counts_all_others`, of any file.
    """
    if not (entries := entries_of(path)):
        raise MissingFileError("The list of paths is empty. Give a file, a folder or a glob.")
    files: list[File] = []
    for entry, matches in zip(entries, _matches_of(entries)):
        found: list[File] = []
        for match in sorted(matches, key=key):
            if isinstance(match, Folder):
                chosen = _in_folder(match, suffix_groups, recursive)
                _warn_of_others(match, chosen, suffix_groups, counts_all_others)
                found += sorted(chosen, key=key)
            else:
                found.append(match)
        if len(found) > 1:
            root = root_of(entry)
            names = ("/".join(file.parts_below(root) or ()) for file in found)
            refuse_mixed_splits(entry, names, "Name the files of one split, or give a list to confirm")
        files += found
    if repeated := [file for file, count in Counter(files).items() if count > 1]:
        raise DataError(f"{repeated[0]} is named twice, which would count its rows twice. Name each file once.")
    pinned = [file.pinned() for file in files]
    # Scripts write their small files anew for each spec, or on each rank.
    if not any(file.is_remote for file in pinned) and sum(file.size for file in pinned) <= _NOTED_BYTES:
        for file in pinned:
            file.note_bytes()
    return pinned


def _matches_of(entries: list[Location]) -> Iterable[list[File | Folder]]:
    given = [File(entry).absolute() for entry in entries]
    for parent, count in Counter(file.parent for file in given if file.is_remote).items():
        with suppress(RemoteError):
            listed = {file: file for file in parent.files()} if count >= _LISTED_FROM else {}
            given = [listed.get(file, file) for file in given] if listed else given
    pairs = zip(entries, given)
    return in_parallel(lambda pair: _matches(*pair), pairs) if any(map(is_url, entries)) else starmap(_matches, pairs)


def matches_of(path: Paths) -> list[File | Folder]:
    """The files and folders that a path names, without looking into those."""
    return [match for matches in _matches_of(entries_of(path)) for match in sorted(matches, key=natural)]


def _matches(entry: Location, file: File) -> list[File | Folder]:
    folder = Folder(entry).absolute()
    if file.is_remote and before_pattern(str(entry)) is None:
        if file.exists():
            return [file]
        # Listed whole, so that a refusal is named.
        is_folder = not str(entry).startswith("http") and bool(folder.files() or folder.folders())
        matches: list[File | Folder] = [folder] * is_folder
    elif not file.is_remote and os.path.lexists(str(file)):
        matches = [folder if folder.exists() else file]
    else:
        root = root_of(entry)
        matches = root.glob(file.parts_below(root) or ())
    if not matches:
        looked_for = "" if file.is_remote else f" (looked for {file})"
        raise MissingFileError(f"{entry}: no such file or folder{looked_for}. Check the path.")
    return matches


def root_of(path: Paths) -> Folder:
    """The deepest folder that holds all that a path names. No name above it means anything."""
    entries = entries_of(path)
    root = _fixed_folder(entries[0])
    for entry in entries[1:]:
        while File(entry).absolute().parts_below(root) is None and root.parent != root:
            root = root.parent
    return root


def _fixed_folder(entry: Location) -> Folder:
    """A local folder that exists is meant as it is spelled, whatever brackets it has."""
    folder = Folder(entry).absolute()
    if folder.is_remote:
        fixed = before_pattern(str(entry))
        return Folder(fixed) if fixed else folder if folder.exists() else folder.parent
    while not folder.exists():
        folder = folder.parent
    return folder


def _is_hidden(name: str) -> bool:
    """Writers keep unfinished files and their own records under such names."""
    return name.startswith((".", "_"))


def _in_folder(folder: Folder, suffix_groups: Sequence[tuple[str, ...]], recursive: bool) -> list[File]:
    found = [file for file in folder.files(recursive) if not any(map(_is_hidden, file.parts_below(folder) or ()))]
    groups = [[file for file in found if file.name.lower().endswith(suffixes)] for suffixes in suffix_groups]
    # A folder that has other data files keeps the rows that it had before zstd and bzip2 were read.
    plain = ([file for file in group if not file.name.lower().endswith((".zst", ".bz2"))] for group in groups)
    if chosen := next(filter(None, [*plain, *groups]), []):
        return chosen
    wanted = [suffix for suffixes in suffix_groups for suffix in suffixes if not suffix.endswith(COMPRESSED_SUFFIXES)]
    held = listing(sorted([*(file.name for file in found), *(f"{inner.name}/" for inner in folder.folders())]), 5)
    raise MissingFileError(
        f"{folder} has no data files ({', '.join(wanted)}); it holds {held}. "
        "Check the path, or name the files with a glob."
    )


def _warn_of_others(
    folder: Folder, chosen: list[File], suffix_groups: Sequence[tuple[str, ...]], counts_all: bool
) -> None:
    read, suffixes = set(chosen), tuple(suffix for group in suffix_groups for suffix in group)
    read_suffixes, others = {file.suffix for file in chosen}, []
    for inner, names in islice(folder.walk(_is_hidden), _MOST_FOLDERS_SEARCHED):
        files = (inner.file(name) for name in names if not name.startswith("." if counts_all else (".", "_")))
        others += [
            "/".join(file.parts_below(folder) or ())
            for file in files
            if file not in read and (counts_all or _is_data(file, suffixes, read_suffixes))
        ]
    if others:
        warn(
            f"{folder}: passed over {listing(sorted(others), 3)}. To read other files, name them with a glob, such as "
            f"{folder}/**/*{File(min(others)).suffix}."
        )


def _is_data(file: File, wanted: tuple[str, ...], read_suffixes: set[str]) -> bool:
    """Text and JSON beside data of another kind are mostly its vocabulary, its settings and its notes."""
    if file.suffix in (".txt", ".json"):
        return file.suffix in read_suffixes
    return file.suffix in _DATA_SUFFIXES or file.name.lower().endswith(wanted)


def find_split_files(path: Paths, *suffix_groups: tuple[str, ...]) -> list[File]:
    """Like `find_files`, but a folder whose files' names begin with those of several splits is refused."""
    if isinstance(path, (str, os.PathLike)) and (folder := Folder(path)).exists():
        names = sorted(file.name for file in _in_folder(folder.absolute(), suffix_groups, recursive=False))
        kinds = {re.split(r"[^a-z]", name.lower())[0] for name in names}
        if kinds.intersection(TRAINING_NAMES) and kinds.intersection(HELD_OUT_NAMES):
            raise DataError(f"{path} holds several splits ({listing(names)}). Name the file to read.")
    return find_files(path, *suffix_groups, key=natural)


def as_pattern(file: File) -> str:
    """A glob that matches this file alone."""
    return glob.escape(file.local_path())


def name_files(files: Sequence[File]) -> str:
    return listing(files, most=1) if files else "The dataset"
