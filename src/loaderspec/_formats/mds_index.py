"""The `index.json` of Mosaic Streaming's MDS datasets."""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import permutations
from typing import Any, NamedTuple

from loaderspec._errors import DataError, MissingFileError, listing
from loaderspec._formats.hashes import KNOWN_HASHES, Hash
from loaderspec._storage import (
    HELD_OUT_NAMES,
    File,
    Folder,
    Location,
    Paths,
    entries_of,
    is_hidden,
    is_url,
    matches_of,
    read_json,
    refuse_mixed_splits,
    root_of,
)

_NAME = "index.json"
# Other tools write files of that name too, beside files that `tokens` reads.
_MARK, _HEAD_BYTES = re.compile(rb'"shards"\s*:\s*\[\s*(\]|\{[^}]*"(column|raw_data|compression))'), 8 << 10
_LARGEST_INDEX = 1 << 30
# A shard's offsets have 32 bits.
_LARGEST_SHARD = 1 << 32
CODECS = {"zstd": "zstd", "gz": "gzip", "br": "brotli", "snappy": "snappy", "bz2": "bz2"}


class Column(NamedTuple):
    name: str
    encoding: str
    # Its bytes in each row, or None if that varies.
    size: int | None


class Stored(NamedTuple):
    """One form of a shard, compressed or not."""

    name: str
    size: int
    hash: Hash | None


class ShardEntry(NamedTuple):
    folder: Folder
    rows: int
    raw: Stored
    codec: str | None
    compressed: Stored | None
    columns: tuple[Column, ...]
    # The bytes of all its rows, without the offsets and the settings that come before them.
    rows_size: int


def find_indexes(path: Paths) -> list[File]:
    """Returns the indexes that `path` names, or those of its folders. If any folder has one, all must."""
    indexes, lacking, folders = [], [], []
    for entry in entries_of(path):
        found, matches = [], _matches(entry)
        for match in matches:
            index = match.file(_NAME) if isinstance(match, Folder) else match
            if _is_index(index):
                found.append(index.pinned())
                # Listing a bucket's many shards would take far longer than reading their index.
                folders += [match] if isinstance(match, Folder) and not match.is_remote else []
            elif isinstance(match, Folder) or match.suffix in (".h5", ".hdf5", ".npy", ".bin"):
                lacking += [] if len(matches) > 1 and is_hidden(match.name) else [match]
        if len(found) > 1:
            names = ["/".join(index.parts_below(root) or ()) for root in [root_of(entry)] for index in found]
            refuse_mixed_splits(entry, names, "Name the folders of one split, or give a list to confirm")
        indexes += found
    if indexes and lacking:
        raise MissingFileError(
            f"{listing(lacking, 3)} has no {_NAME} of MDS shards, as {indexes[0].parent} has. If its writer did not "
            "finish, write it again; or else leave it out."
        )
    named = set(indexes)
    for folder in folders:
        _refuse_unlisted_parts(folder, named)
    return indexes


def _is_index(file: File) -> bool:
    return file.name == _NAME and file.exists() and bool(_MARK.search(file.read(_HEAD_BYTES)))


def _refuse_unlisted_parts(folder: Folder, indexes: set[File]) -> None:
    """Refuses a folder whose index leaves out the shards of a folder within it, unless that is another split's."""
    parts: list[Folder] = []
    # A folder may be closed to listing.
    with suppress(DataError):
        walk = folder.walk(lambda name: is_hidden(name) or name.lower() in HELD_OUT_NAMES)
        parts = [inner for inner, names in walk if _NAME in names and inner.file(_NAME) not in indexes]
    if not (parts := [part for part in parts if part != folder]):
        return
    paths = {posixpath.normpath(shard.raw.name) for shard in read_indexes([folder.file(_NAME)])}
    listed = {tuple(path.split("/")[:depth]) for path in paths for depth in range(1, path.count("/") + 1)}
    for part in (part for part in parts if part.parts_below(folder) not in listed and _is_index(part.file(_NAME))):
        if read_json(part.file(_NAME))["shards"]:
            raise DataError(
                f"{part} holds shards that {folder.file(_NAME)} does not list. To read them too, give a list of both "
                "folders, or merge the indexes again; to leave them out, give that index.json as the path."
            )


def _matches(entry: Location) -> list[File | Folder]:
    # A URL is taken for a folder without listing it: that costs a bucket many requests, and a web server cannot.
    if is_url(entry) and not File(entry).suffix and not set("*?[").intersection(str(entry)):
        return [Folder(entry)]
    try:
        return matches_of(entry)
    except MissingFileError:
        return [Folder(entry)]


def read_indexes(indexes: Sequence[File]) -> list[ShardEntry]:
    """Returns the shards that have rows, in the order in which they are listed."""
    shards: list[ShardEntry] = []
    for index in indexes:
        if index.size > _LARGEST_INDEX:
            raise DataError(f"{index} is larger than 1 GiB. List its folders' own indexes instead.")
        listed, folder = read_json(index), index.parent
        try:
            if listed["version"] != 2:
                raise DataError(f"{index} has version {listed['version']}, and only 2 is known. Upgrade loaderspec.")
            shards += [_entry(shard, folder, index) for shard in listed["shards"]]
        except DataError:
            raise
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise DataError(f"{index} is not an index of MDS shards ({error!r}). Write the dataset again.") from error
    if not any(shard.rows for shard in shards):
        raise DataError(f"{listing(indexes, 3)} lists no rows. Check the path.")
    names = Counter(f"{shard.folder}/{shard.raw.name}" for shard in shards)
    for name in (name for name, count in names.items() if count > 1):
        raise DataError(
            f"{name} is listed twice by {listing(indexes, 3)}, which would count its rows twice. Give a merged index "
            "without its parts, or mend the index."
        )
    return [shard for shard in shards if shard.rows]


def shared_columns(shards: Sequence[ShardEntry]) -> tuple[list[Column], dict[str, str]]:
    """Returns the columns that all shards have alike, and for each other one a sentence that says how they differ."""
    places = {shard.columns: f"{shard.folder}/{shard.raw.name}" for shard in reversed(shards)}
    unshared = {}
    for (own, here), (others, there) in permutations(places.items(), 2):
        theirs = {column.name: column for column in others}
        for column in own:
            if column.name not in theirs:
                unshared[column.name] = f"{here} has the column {column.name!r}, which {there} lacks"
            elif theirs[column.name] != column and {theirs[column.name].encoding, column.encoding} != {"jpeg", "png"}:
                kinds = column.encoding, theirs[column.name].encoding
                unshared[column.name] = (
                    f"{here} has the column {column.name!r} as {kinds[0]}, and {there} as {kinds[1]}"
                )
    if not (shared := [column for column in shards[0].columns if column.name not in unshared]):
        raise DataError(
            f"No columns are in all shards: {listing(unshared.values(), 2)}. Read them with separate specs."
        )
    return shared, unshared


@lru_cache(maxsize=64)
def _columns(*columns: tuple[str, str, int | None]) -> tuple[Column, ...]:
    """Returns one shared tuple for the many shards that have the same columns."""
    return tuple(map(Column._make, columns))


def _entry(shard: dict[str, Any], folder: Folder, index: File) -> ShardEntry:
    if shard["format"] != "mds":
        raise DataError(f"{index} lists shards of {shard['format']!r}, not of MDS. Name those files in another spec.")
    raw, codec = _stored(shard["raw_data"], index), shard["compression"] and shard["compression"].partition(":")[0]
    if codec and codec not in CODECS:
        raise DataError(f"{index}: the compression {codec!r} is not one of {listing(CODECS)}. Write the dataset again.")
    if not isinstance(shard["samples"], int) or not 0 <= 4 * shard["samples"] < raw.size:
        raise DataError(f"{index}: {raw.name} cannot hold {shard['samples']} rows in {raw.size} bytes. Mend the index.")
    columns = _columns(*zip(shard["column_names"], shard["column_encodings"], shard["column_sizes"], strict=True))
    compressed = _stored(shard["zip_data"], index) if codec else None
    settings = json.dumps({name: shard[name] for name in shard if name not in ("raw_data", "zip_data", "samples")})
    rows_size = raw.size - 4 * (shard["samples"] + 2) - len(settings)
    return ShardEntry(folder, shard["samples"], raw, codec, compressed, columns, rows_size)


def _stored(entry: dict[str, Any], index: File) -> Stored:
    name, size = entry["basename"], entry["bytes"]
    if name.startswith("/") or ".." in name.split("/") or not 0 < size < _LARGEST_SHARD:
        raise DataError(f"{index}: {name!r} must lie within its folder and be under 4 GiB. Mend the index.")
    digests = entry["hashes"]
    if not digests:
        return Stored(name, size, None)
    quickest = min(digests, key=lambda algorithm: (algorithm not in KNOWN_HASHES, not algorithm.startswith("xxh")))
    return Stored(name, size, Hash(quickest, digests[quickest].lower()))
