"""Finding the files that a user's `path` names, and downloading those of a published dataset when asked."""

import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import starmap
from pathlib import Path
from typing import Any

from loaderspec._errors import DataError, MissingFileError, RemoteError, listing
from loaderspec._storage.atomic import cleared, put_contents_in_place
from loaderspec._storage.data_files import data_among, data_in, refuse_unpacked_copies
from loaderspec._storage.file import COMPRESSED_SUFFIXES, File, Folder, Location, is_url
from loaderspec._storage.locks import locked
from loaderspec._storage.splits import refuse_mixed_splits
from loaderspec._threads import in_parallel

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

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
    key: Callable[[File | Folder], Any] = str,
    counts_all_others: bool = False,
) -> list[File]:
    """Returns the data files that a file, a folder, a glob or a list of them gives, each pinned as it is now.

    Args:
        suffix_groups: The kinds of file that the caller reads. A folder must hold only one kind.
        key: Sorts the files of each folder or glob.
        counts_all_others: Warn of any other file in a folder, since the caller could read it if it were named.
    """
    if not (entries := entries_of(path)):
        raise MissingFileError("The list of paths is empty. Give a file, a folder or a glob.")
    files: list[File] = []
    for entry, matches in zip(entries, _matches_of(entries)):
        found: list[File] = []
        if len(matches) > 1:
            matches = data_among(matches, root_of(entry), suffix_groups)
        for match in sorted(matches, key=key):
            if isinstance(match, Folder):
                found += sorted(data_in(match, suffix_groups, counts_all_others), key=key)
            else:
                found.append(match)
        if len(found) > 1:
            root = root_of(entry)
            names = ["/".join(file.parts_below(root) or ()) for file in found]
            refuse_mixed_splits(entry, names, "Name the files of one split, or list the files if all are meant")
            refuse_unpacked_copies(entry, names)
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
    """Returns the files and folders that a path names, without looking into those folders."""
    return [match for matches in _matches_of(entries_of(path)) for match in sorted(matches, key=natural)]


def _matches(entry: Location, file: File) -> list[File | Folder]:
    folder = Folder(entry).absolute()
    if file.is_remote and _before_pattern(str(entry)) is None:
        if file.exists():
            return [file]
        # `exists` would hide a denial, whereas listing the folder raises it.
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
    """Returns the deepest folder that holds all that a path names. Only names below it can mark a split."""
    entries = entries_of(path)
    root = _fixed_folder(entries[0])
    for entry in entries[1:]:
        while File(entry).absolute().parts_below(root) is None and root.parent != root:
            root = root.parent
    return root


def _fixed_folder(entry: Location) -> Folder:
    """Returns the folder in which an entry or its pattern begins. A local name that exists is never a pattern."""
    folder = Folder(entry).absolute()
    if folder.is_remote:
        fixed = _before_pattern(str(entry))
        return Folder(fixed) if fixed else folder if folder.exists() else folder.parent
    while not folder.exists():
        folder = folder.parent
    return folder


def _before_pattern(url: str) -> str | None:
    """Returns the folder in which a URL's glob pattern begins, or None if it has no pattern."""
    match = re.match(r"([^/]+//[^/]*(?:/[^/*?[]*)*)/[^/]*[*?[]", url)
    return match and match[1]


def find_split_files(path: Paths, *suffix_groups: tuple[str, ...]) -> list[File]:
    """Like `find_files`, but sorts numbered files by their numbers."""
    return find_files(path, *suffix_groups, key=natural)


def as_pattern(file: File) -> str:
    """Returns a glob that matches this file alone."""
    return glob.escape(file.local_path())


def name_files(files: Sequence[File]) -> str:
    return listing(files, most=1) if files else "The dataset"


def find_published(root: Folder, folders: Sequence[str], names: Sequence[str]) -> File | None:
    """Returns the first file that has one of these names in one of these folders of `root`."""
    places = (root.folder(folder).file(name) for folder in folders for name in names)
    return next((place for place in places if place.exists()), None)


def missing(root: Folder, name: str) -> MissingFileError:
    return MissingFileError(f"{root} has no {name}. Check the path, or set download=True.")


def fetch(urls: Sequence[str], target: Folder, download: Callable[[str, str], object]) -> None:
    """Downloads a file from the first of `urls` that works. `download(url, folder)` also checks and may unpack it.

    Ranks take turns, and a file that is already whole is not fetched again.
    """
    if target.is_remote:
        raise DataError(f"download=True needs a local folder, not {target}. Upload the files there yourself.")
    folder = Path(str(target))
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / ".download.lock"):
        for url in urls:
            archive = url.rpartition("/")[2]
            try:
                if not (folder / archive).exists():
                    with cleared(folder / ".unfinished") as unfinished:
                        download(url, str(unfinished))
                        put_contents_in_place(unfinished, folder, last=archive)
                return
            except (OSError, RuntimeError) as error:
                cause = error
    raise DataError(f"Cannot download {url}: {cause}. Fetch it yourself into {folder}.")
