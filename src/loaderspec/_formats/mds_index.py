"""The `index.json` of Mosaic Streaming's MDS datasets."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from loaderspec._errors import DataError, MissingFileError, listing
from loaderspec._formats.hashes import Hash
from loaderspec._storage import (
    File,
    Folder,
    Location,
    Paths,
    entries_of,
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
    # None if it varies.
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


def find_indexes(path: Paths) -> list[File]:
    """Of the folders that `path` names, or named themselves. If any folder has one, all must."""
    indexes, lacking = [], []
    for entry in entries_of(path):
        found = []
        for match in _matches(entry):
            index = match.file(_NAME) if isinstance(match, Folder) else match
            if index.name == _NAME and index.exists() and _MARK.search(index.read(_HEAD_BYTES)):
                found.append(index.pinned())
            elif isinstance(match, Folder) or match.suffix in (".h5", ".hdf5", ".npy", ".bin"):
                lacking.append(match)
        if len(found) > 1:
            names = ["/".join(index.parts_below(root) or ()) for root in [root_of(entry)] for index in found]
            refuse_mixed_splits(entry, names, "Name the folders of one split, or give a list to confirm")
        indexes += found
    if indexes and lacking:
        raise MissingFileError(
            f"{listing(lacking, 3)} has no {_NAME} of MDS shards, as {indexes[0].parent} has. If its writer did not "
            "finish, write it again; or else leave it out."
        )
    return indexes


def _matches(entry: Location) -> list[File | Folder]:
    # Unlisted, which spares a bucket many requests, and which a web server could not be.
    if is_url(entry) and not File(entry).suffix and not set("*?[").intersection(str(entry)):
        return [Folder(entry)]
    try:
        return matches_of(entry)
    except MissingFileError:
        return [Folder(entry)]


def refuse_as_not_mds(path: Paths) -> NoReturn:
    raise MissingFileError(
        f"{listing(matches_of(path), 3)} has no {_NAME} that lists MDS shards. Give the folder that has one; for the "
        "folders within it, a glob such as data/train/*."
    )


def read_indexes(indexes: Sequence[File]) -> tuple[list[Column], list[ShardEntry]]:
    """The shards that have rows, in the order in which they are listed."""
    columns, first, shards = None, "", []
    for index in indexes:
        if index.size > _LARGEST_INDEX:
            raise DataError(f"{index} is larger than 1 GiB. List its folders' own indexes instead.")
        listed, folder = read_json(index), index.parent
        try:
            if listed["version"] != 2:
                raise DataError(f"{index} has version {listed['version']}, and only 2 is known. Upgrade loaderspec.")
            for shard in listed["shards"]:
                shards.append(_entry(shard, folder, index))
                own = shard["column_names"], shard["column_encodings"], shard["column_sizes"]
                columns, first = columns or own, first or f"{shards[-1].raw.name} of {index}"
                if own != columns:
                    raise DataError(
                        f"{first} has the columns {_described(columns)}, but {shards[-1].raw.name} of {index} has "
                        f"{_described(own)}. Read them with separate specs."
                    )
        except (KeyError, TypeError, AttributeError) as error:
            raise DataError(f"{index} is not an index of MDS shards ({error!r}). Write the dataset again.") from error
    if columns is None or not any(shard.rows for shard in shards):
        raise DataError(f"{listing(indexes, 3)} lists no rows. Check the path.")
    names = Counter(f"{shard.folder}/{shard.raw.name}" for shard in shards)
    for name in (name for name, count in names.items() if count > 1):
        raise DataError(
            f"{name} is listed twice by {listing(indexes, 3)}, which would count its rows twice. Give a merged index "
            "without its parts, or mend the index."
        )
    return list(map(Column._make, zip(*columns, strict=True))), [shard for shard in shards if shard.rows]


def _described(columns: Sequence[Sequence[Any]]) -> str:
    return listing(f"{name} ({encoding})" for name, encoding, _ in zip(*columns))


def _entry(shard: dict[str, Any], folder: Folder, index: File) -> ShardEntry:
    if shard["format"] != "mds":
        raise DataError(f"{index} lists shards of {shard['format']!r}, not of MDS. Name those files in another spec.")
    raw, codec = _stored(shard["raw_data"], index), shard["compression"] and shard["compression"].partition(":")[0]
    if codec and codec not in CODECS:
        raise DataError(f"{index}: the compression {codec!r} is not one of {listing(CODECS)}. Write the dataset again.")
    if not isinstance(shard["samples"], int) or not 0 <= 4 * shard["samples"] < raw.size:
        raise DataError(f"{index}: {raw.name} cannot hold {shard['samples']} rows in {raw.size} bytes. Mend the index.")
    return ShardEntry(folder, shard["samples"], raw, codec, _stored(shard["zip_data"], index) if codec else None)


def _stored(entry: dict[str, Any], index: File) -> Stored:
    name, size = entry["basename"], entry["bytes"]
    if name.startswith("/") or ".." in name.split("/") or not 0 < size < _LARGEST_SHARD:
        raise DataError(f"{index}: {name!r} must lie within its folder and be under 4 GiB. Mend the index.")
    return Stored(name, size, Hash.among(entry["hashes"]) if entry["hashes"] else None)
