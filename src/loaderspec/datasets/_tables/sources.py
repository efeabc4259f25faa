"""A table as a sequence of row groups: Parquet files, text tables by way of the cache, or a table in memory."""

import os
import re
from collections.abc import Sequence
from typing import Any, Protocol
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from loaderspec._errors import DataError, listing
from loaderspec._formats import DELIMITED_SUFFIXES, PARQUET_SUFFIXES, ParquetShard, Shards, as_parquet, is_list, is_text
from loaderspec._storage import (
    File,
    Folder,
    cache_key,
    entries_of,
    find_files,
    fingerprint_files,
    name_files,
    natural,
    with_compression,
)
from loaderspec.datasets._tables.merlin_schema import Described, read_schema
from loaderspec.specs._contract import digest
from loaderspec.specs._order import part_of

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class TableSource(Protocol):
    """Block i is rows `bounds[i]` to `bounds[i + 1]`. `described` is what a Merlin schema file says."""

    place: str
    schema: pa.Schema
    bounds: np.ndarray
    described: dict[str, Described]

    def check(self, columns: Sequence[str], chosen: bool) -> None:
        """That all files agree on `columns`, and unless the user has `chosen` those, have no others."""

    def has_nulls(self, name: str) -> bool:
        """As far as can be told without reading the rows."""

    def read(self, block: int, columns: Sequence[str]) -> dict[str, pa.Array | pa.ChunkedArray]: ...

    def locate(self, row: int) -> str: ...

    def fingerprint(self) -> str: ...

    def cache_key(self, name: str) -> object | None:
        """Names what is derived from a column, if that is worth keeping."""


def open_source(
    path: Any, hints: Sequence[str], text: Sequence[str], decimal: str | None, encoding: str
) -> TableSource:
    if not isinstance(path, (str, os.PathLike, list, tuple)):
        return MemoryTable(path)
    files = find_files(path, PARQUET_SUFFIXES, with_compression(*DELIMITED_SUFFIXES), recursive=True, key=natural)
    is_delimited = [file.suffix in (*DELIMITED_SUFFIXES, ".txt") for file in files]
    if len(set(is_delimited)) > 1:
        raise DataError(f"{name_files(files)} mixes Parquet and text files. Read them as a concat of two specs.")
    first = entries_of(path)[0]
    named = Folder(first).absolute()
    folder = named if named.exists() else files[0].parent
    # Below the folder that was named; for a glob or a list, wherever the path has them.
    root = named if named.exists() and all(file.parts_below(named) for file in files) else None
    partitions = {} if File(first).exists() and len(files) == 1 else _partitions(files, root)
    if not is_delimited[0]:
        return ParquetTable(files, files, folder, partitions)
    if partitions:
        raise DataError(f"{folder} is partitioned by {listing(partitions)}, which needs Parquet files. Convert it.")
    return ParquetTable([as_parquet(files, hints, text, decimal, encoding)], files, folder, {})


def _partitions(files: Sequence[File], root: Folder | None) -> dict[str, pa.Array]:
    """Hive's `key=value` folders: each key's value for every file."""
    found = [dict(part.split("=", 1) for part in file.parent.parts_below(root) or () if "=" in part) for file in files]
    columns = {}
    for key in dict.fromkeys(key for keys in found for key in keys):
        if missing := [file for file, keys in zip(files, found) if key not in keys]:
            raise DataError(f"{missing[0]} is not in a {key}=... folder, as other files are. Move it, or leave it out.")
        values = pa.array([None if keys[key] == _HIVE_NULL else unquote(keys[key]) for keys in found], pa.string())
        # A leading zero marks a code, which a number would change.
        are_numbers = all(re.fullmatch(r"0|-?[1-9]\d{0,17}", value) for value in values.drop_null().to_pylist())
        columns[key] = values.cast(pa.int64()) if are_numbers else values
    return columns


def _essence(kind: pa.DataType) -> str:
    """A type, less what differs between writers of the same data."""
    if pa.types.is_dictionary(kind):
        return _essence(kind.value_type)
    if is_list(kind):
        return f"list<{_essence(kind.value_type)}>{getattr(kind, 'list_size', '')}"
    return "string" if is_text(kind) else str(kind)


class ParquetTable:
    """Parquet `files`, which are the user's own `originals` or were converted from them."""

    def __init__(
        self, files: list[File], originals: list[File], folder: Folder, partitions: dict[str, pa.Array]
    ) -> None:
        self.originals, self.place = originals, name_files(originals)
        self.described = read_schema(folder) or {}
        self.shards = Shards([ParquetShard(file) for file in files])
        self.bounds = self.shards.block_bounds()
        stored = self.shards.parts[0].schema
        self.partitions = {key: values for key, values in partitions.items() if key not in stored.names}
        self.schema = pa.schema([*stored, *((key, values.type) for key, values in self.partitions.items())])

    def check(self, columns: Sequence[str], chosen: bool) -> None:
        first, *others = self.shards.parts
        expected = {field.name: _essence(field.type) for field in first.schema}
        for shard in others:
            found = {field.name: _essence(field.type) for field in shard.schema}
            for name in columns if chosen else {**expected, **found}:
                if expected.get(name) != found.get(name) and not name.startswith("__index_level_"):
                    raise DataError(
                        f"Schemas disagree on column {name!r}: {expected.get(name, 'absent')} in {first.file}, but "
                        f"{found.get(name, 'absent')} in {shard.file}. Rewrite one, or leave it out of columns."
                    )

    def has_nulls(self, name: str) -> bool:
        return self.shards.parts[0].has_nulls(name)

    def read(self, block: int, columns: Sequence[str]) -> dict[str, pa.Array | pa.ChunkedArray]:
        first, stop = self.bounds[block : block + 2].tolist()
        shard, row = self.shards.find(first)
        table = shard.take_block(row, [name for name in columns if name not in self.partitions])
        own = {key: values[part_of(self.shards.bounds, first)] for key, values in self.partitions.items()}
        return {name: pa.repeat(own[name], stop - first) if name in own else table[name] for name in columns}

    def locate(self, row: int) -> str:
        return self.shards.locate(row) if self.shards.files == self.originals else f"{self.place}, data row {row}"

    def fingerprint(self) -> str:
        partitions = {key: values.to_pylist() for key, values in self.partitions.items()}
        return digest([fingerprint_files(self.originals), partitions])

    def cache_key(self, name: str) -> object | None:
        return None if name in self.partitions else [cache_key(self.shards.files), name]


class MemoryTable:
    """An Arrow table or a DataFrame, as one block."""

    def __init__(self, table: Any) -> None:
        try:
            self.table = (
                pa.Table.from_pandas(table, preserve_index=False) if hasattr(table, "iloc") else pa.table(table)
            )
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise DataError(
                f"Expected a path, an Arrow table or a DataFrame whose columns each have one type: {error}"
            ) from error
        self.place = "The table"
        self.described: dict[str, Described] = {}
        self.schema, self.bounds = self.table.schema, np.array([0, len(self.table)])

    def check(self, columns: Sequence[str], chosen: bool) -> None:
        """One table agrees with itself."""

    def has_nulls(self, name: str) -> bool:
        return self.table[name].null_count > 0

    def read(self, block: int, columns: Sequence[str]) -> dict[str, pa.Array | pa.ChunkedArray]:
        return {name: self.table[name] for name in columns}

    def locate(self, row: int) -> str:
        return f"row {row} of the table"

    def fingerprint(self) -> str:
        return digest(self.table.take(np.arange(0, len(self.table), max(1, len(self.table) // 1024))).to_pydict())

    def cache_key(self, name: str) -> object | None:
        return None
