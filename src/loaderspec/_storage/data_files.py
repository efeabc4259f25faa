"""Telling a folder's or a glob's data files from the markers and notes that lie among them."""

import os
import re
from collections.abc import Sequence

from loaderspec._errors import DataError, MissingFileError, listing, warn
from loaderspec._storage.file import COMPRESSED_SUFFIXES, File, Folder

# The kinds of file that a caller reads, each as its suffixes, the preferred kind first.
Kinds = Sequence[tuple[str, ...]]

_ARCHIVE_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz|lzma|lz4|br|sz|snappy|zip|7z|z)$", re.I)
# What writers, tokenizers and publishers leave beside data.
_NOTE = re.compile(
    r"(readme|licen[cs]e|copying|notice|success|done|(md5|sha\d+|check)sums?)(\.txt)?"
    r"|(vocab|merges|requirements)\.txt|thumbs\.db|desktop\.ini"
    r"|(vocab|config|tokenizer(_config)?|special_tokens_map|added_tokens|dataset_(infos?|dict)|state|data_params)\.json"
    r"|.*\.(crc|md5|sha\d+|lock|done)",
    re.I,
)
_WRITERS_FOLDERS = {"_temporary", "_delta_log", "_spark_metadata", "__MACOSX"}
# Beside data of another kind, files with these suffixes are its settings and its description.
_OFTEN_NOTES = (".txt", ".json")


def data_in(folder: Folder, kinds: Kinds, counts_all_others: bool = False) -> list[File]:
    """Returns the data files in a folder and its subfolders, or raises if it also holds data that would not be read."""
    files = _files_below(folder)
    candidates = [file for file in files if not _NOTE.fullmatch(file.name)]
    if not (chosen := _first_kind(candidates, kinds) or _first_kind(files, kinds)):
        wanted = [suffix for suffixes in kinds for suffix in suffixes if not suffix.endswith(COMPRESSED_SUFFIXES)]
        raise MissingFileError(
            f"{folder} has no data files ({', '.join(wanted)}); it holds {_names(files, folder, 5)}. "
            "Check the path, or name the files with a glob."
        )
    others = sorted(set(candidates).difference(chosen), key=str)
    if unread := _data_among_others(others, chosen, kinds):
        raise DataError(
            f"{folder} holds {_names(unread, folder)} beside {_names(chosen, folder)}, and they cannot be read "
            f"together. Unpack or convert them, or name the files that are meant: {folder}/**/*{_ending(chosen[0])}."
        )
    if others and counts_all_others:
        warn(
            f"{folder}: passed over {_names(others, folder)}. If they are data, name them with a glob, such as "
            f"{folder}/**/*{_ending(others[0])}."
        )
    return chosen


def data_among(matches: list[File | Folder], root: Folder, kinds: Kinds) -> list[File | Folder]:
    """Returns a glob's matches without markers, notes and data files' companions, such as `00000_stats.json`."""
    suffixes = _all_of(kinds)
    stems = {_stem(match) for match in matches if match.name.lower().endswith(suffixes)}
    visible = {match.suffix for match in matches if isinstance(match, File) and not is_hidden(match.name)} - {""}

    def is_data(match: File | Folder) -> bool:
        if _WRITERS_FOLDERS.intersection(match.parts_below(root) or ()):
            return False
        if isinstance(match, Folder):
            return not is_hidden(match.name)
        if is_hidden(match.name) and match.suffix not in visible:
            return False
        is_companion = _stem(match).removesuffix("_stats") in stems and not _unpacked(match.name).endswith(suffixes)
        return not is_companion and not _NOTE.fullmatch(match.name)

    # If nothing is left, the glob asks for just such names.
    return list(filter(is_data, matches)) or matches


def refuse_unpacked_copies(place: object, names: Sequence[str]) -> None:
    """Refuses a file that lies beside its own archive, as `gunzip --keep` leaves it."""
    first_of: dict[str, str] = {}
    for name in names:
        if (twin := first_of.setdefault(_ARCHIVE_SUFFIX.sub("", name), name)) != name:
            raise DataError(
                f"{place} holds both {twin} and {name}, which would count their rows twice. Name one form with a "
                "glob, or list the files if they differ."
            )


def is_hidden(name: str) -> bool:
    """Whether this is the kind of name under which writers keep unfinished files and their own records."""
    return name.startswith((".", "_"))


def _files_below(folder: Folder) -> list[File]:
    """Returns the files that are not hidden. Links are followed, and a folder reached in two ways counts once."""
    files: dict[str, list[File]] = {}
    for inner, names in folder.walk(is_hidden):
        real = str(inner) if inner.is_remote else os.path.realpath(str(inner))
        files.setdefault(real, [inner.file(name) for name in names if not is_hidden(name)])
    return [file for found in files.values() for file in found]


def _first_kind(files: list[File], kinds: Kinds) -> list[File]:
    of_each = ([file for file in files if file.name.lower().endswith(suffixes)] for suffixes in kinds)
    return next(filter(None, of_each), [])


def _data_among_others(others: list[File], chosen: list[File], kinds: Kinds) -> list[File]:
    """Returns the other files that the caller could read too, as they are or once they were unpacked."""
    if not others:
        return []
    endings = {os.path.splitext(_unpacked(file.name))[1] for file in chosen}
    suffixes = tuple(suffix for suffix in _all_of(kinds) if suffix in endings or suffix not in _OFTEN_NOTES)
    read = {_unpacked(str(file)) for file in chosen}
    return [file for file in others if _unpacked(file.name).endswith(suffixes) and _unpacked(str(file)) not in read]


def _all_of(kinds: Kinds) -> tuple[str, ...]:
    return tuple(suffix for suffixes in kinds for suffix in suffixes)


def _unpacked(name: str) -> str:
    return _ARCHIVE_SUFFIX.sub("", name).lower()


def _stem(entry: File | Folder) -> str:
    return os.path.splitext(str(entry))[0]


def _ending(file: File) -> str:
    """Returns a file's suffix together with its compression's, such as ".csv.gz"."""
    return file.name[len(os.path.splitext(_unpacked(file.name))[0]) :]


def _names(files: Sequence[File], folder: Folder, most: int = 3) -> str:
    return listing(sorted("/".join(file.parts_below(folder) or ()) for file in files), most)
