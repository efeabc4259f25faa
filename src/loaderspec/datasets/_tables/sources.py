"""A table as a sequence of row groups: Parquet files, text tables by way of the cache, or a table in memory."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from loaderspec._errors import DataError, listing, refuse_idle_options
from loaderspec._formats import SHUFFLED_FULLY_UP_TO, ParquetShard, Shards, common_type, essence
from loaderspec._records import DELIMITED_SUFFIXES, PARQUET_SUFFIXES, TextOptions, as_parquet, is_text, rows_by_file
from loaderspec._storage import (
    File,
    FileInputs,
    Folder,
    Range,
    entries_of,
    find_files,
    fingerprint_files,
    for_each_file,
    mirror,
    name_files,
    natural,
    root_of,
    with_compression,
)
from loaderspec.datasets._tables.merlin_schema import Described, find_schema
from loaderspec.specs._contract import digest, spread
from loaderspec.specs._order import part_of

# Files of these kinds are tables if they are named outright.
_PLAIN_SUFFIXES = (".txt", ".data", ".dat")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class TableSource:
    """A table's stored blocks, of which number i is rows `bounds[i]` to `bounds[i + 1]`."""

    place: str
    schema: pa.Schema
    bounds: np.ndarray
    # What a Merlin schema file says of each column.
    described: Mapping[str, Described] = {}
    # The user's own files, from which a text table has been converted.
    originals: Sequence[File] = ()
    is_fetched = False

    def read(self, block: int, columns: Sequence[str]) -> dict[str, pa.Array | pa.ChunkedArray]:
        raise NotImplementedError

    def locate(self, row: int) -> str:
        raise NotImplementedError

    def fingerprint(self) -> str:
        raise NotImplementedError

    def check(self, columns: Sequence[str], chosen: bool) -> None:
        """Refuses files that disagree on `columns`, or on any column unless the user has `chosen` those."""

    def has_nulls(self, name: str) -> bool:
        """Whether a column is known to have nulls without reading its rows."""
        return False

    def bytes_of(self, columns: Sequence[str]) -> int:
        """Returns the memory that these columns take as numbers. It decides the order, so it is a stored format."""
        return 0

    def ranges(self, block: int, columns: Sequence[str]) -> list[Range]:
        """Returns the bytes that `read` must fetch."""
        return []

    def cache_key(self, name: str) -> object | None:
        """Returns the key under which to cache what is learned from a column, or None if that is not worth keeping."""
        return None

    def file_bounds(self) -> np.ndarray | None:
        """Returns each file's first row, among all that the files hold."""
        return None

    def as_written(self, name: str) -> "TableSource":
        """Returns a table that has a column's own text, if that was converted to times or nulls, or else this one."""
        return self


def open_source(
    path: Any,
    hints: Sequence[str],
    text: Sequence[str],
    decimal: str | None,
    reading: TextOptions,
    order: str | None,
    are_chosen: bool,
) -> TableSource:
    """Opens a path or a table in memory. `as_parquet` describes the arguments for text files."""
    if not isinstance(path, (str, os.PathLike, list, tuple)):
        _refuse_text_options("to a table in memory", decimal, reading)
        return MemoryTable(path)
    files = find_files(path, PARQUET_SUFFIXES, with_compression(*DELIMITED_SUFFIXES), key=natural)
    is_delimited = [reading.is_delimited(file) or file.suffix in _PLAIN_SUFFIXES for file in files]
    if len(set(is_delimited)) > 1:
        raise DataError(f"{name_files(files)} mixes Parquet and text files. Read them as a concat of two specs.")
    named, root = Folder(entries_of(path)[0]).absolute(), root_of(path)
    if not is_delimited[0]:
        _refuse_text_options("to Parquet files", decimal, reading)
        if order == "full":
            mirror(files, name_files(files))
        table = ParquetTable(files, files, _partitions(files, root, hints), is_probed=order == "blocks")
    elif partitions := _partitions(files, root, ()):
        raise DataError(f"{root} is partitioned by {listing(partitions)}, which needs Parquet files. Convert it.")
    else:
        convert = partial(as_parquet, files, hints, decimal=decimal, options=reading, reads_times=True)
        table = _TextTable(files, convert, text, are_chosen)
    table.described = find_schema(named if named.exists() else files[0].parent, root, table.schema.names)
    return table


def _refuse_text_options(reason: str, decimal: str | None, reading: TextOptions) -> None:
    reading.refuse_unless_delimited((), reason)
    refuse_idle_options(reason, decimal=decimal, encoding=reading.encoding != "utf-8")


def _partitions(files: Sequence[File], root: Folder, named: Collection[str]) -> dict[str, pa.Array]:
    """Returns every file's value for each key of Hive's `key=value` folders. One above `root` must be `named`."""

    def keys_in(parts: Sequence[str] | None) -> dict[str, str]:
        return dict(part.split("=", 1) for part in parts or () if "=" in part)

    above = {key: value for key, value in keys_in(root.parts_below(None)).items() if key in named}
    found = [above | keys_in(file.parent.parts_below(root)) for file in files]
    columns = {}
    for key in dict.fromkeys(key for keys in found for key in keys):
        if missing := [file for file, keys in zip(files, found) if key not in keys]:
            raise DataError(f"{missing[0]} is not in a {key}=... folder, as other files are. Move it, or leave it out.")
        values = pa.array([None if keys[key] == _HIVE_NULL else unquote(keys[key]) for keys in found], pa.string())
        # A leading zero marks a code, which a number would change.
        are_numbers = all(re.fullmatch(r"0|-?[1-9]\d{0,17}", value) for value in values.drop_null().to_pylist())
        columns[key] = values.cast(pa.int64()) if are_numbers else values
    return columns


class ParquetTable(TableSource):
    """The row groups of Parquet `files`. If it `is_probed`, its fingerprint samples only some of the files."""

    def __init__(
        self, files: Sequence[File], originals: Sequence[File], partitions: dict[str, pa.Array], is_probed: bool = False
    ) -> None:
        self.originals, self.place, self._is_probed = originals, name_files(originals), is_probed
        self.is_fetched = not all(file.is_at_hand for file in files)
        self.shards = Shards(list(for_each_file(ParquetShard, files)))
        self.bounds = self.shards.block_bounds()
        first = self.shards.parts[0]
        # The first shard, and those with another schema.
        self._unlike = [first, *(shard for shard in self.shards.parts if not shard.schema.equals(first.schema))]
        self.partitions = {key: values for key, values in partitions.items() if key not in first.types}
        keys = [pa.field(key, values.type) for key, values in self.partitions.items()]
        self.schema = pa.schema([*map(self._widened, first.schema), *keys])

    def _widened(self, field: pa.Field) -> pa.Field:
        # A column that the files disagree on is an error only if it is read.
        with suppress(DataError):
            return field.with_type(common_type(self._unlike, field.name))
        return field

    def check(self, columns: Sequence[str], chosen: bool) -> None:
        for name in dict.fromkeys(name for shard in self._unlike for name in shard.types):
            if (name in columns or not chosen) and not name.startswith("__index_level_"):
                common_type(self._unlike, name)

    def has_nulls(self, name: str) -> bool:
        return any(shard.has_nulls(name) for shard in [*spread(self.shards.parts), *self._unlike[1:]])

    def bytes_of(self, columns: Sequence[str]) -> int:
        # Counting can stop once the answer is "too many", which spares a large table's many footers.
        total = 0
        for shard in self.shards.parts:
            if (total := total + shard.bytes_of(columns)) > SHUFFLED_FULLY_UP_TO:
                break
        return total

    def read(self, block: int, columns: Sequence[str]) -> dict[str, pa.Array | pa.ChunkedArray]:
        first, stop = self.bounds[block : block + 2].tolist()
        shard, row = self.shards.find(first)
        table = shard.take_block(row, [name for name in columns if name not in self.partitions])
        own = {key: values[part_of(self.shards.bounds, first)] for key, values in self.partitions.items()}
        return {
            name: pa.repeat(own[name], stop - first) if name in own else self._as_common(table[name], name, shard)
            for name in columns
        }

    def ranges(self, block: int, columns: Sequence[str]) -> list[Range]:
        shard, row = self.shards.find(int(self.bounds[block]))
        return [Range(shard.file, start, stop) for start, stop in shard.ranges(row, columns)]

    def _as_common(self, column: pa.ChunkedArray, name: str, shard: ParquetShard) -> pa.ChunkedArray:
        if len(self._unlike) == 1 or essence(column.type) == (kind := essence(self.schema.field(name).type)):
            return column
        try:
            return column.cast(kind)
        except pa.ArrowException as error:
            raise DataError(
                f"{shard.file}: column {name!r} is {column.type}, and cannot become the {kind} that other files need "
                f"({error}). Write all with one type."
            ) from error

    def locate(self, row: int) -> str:
        return self.shards.locate(row)

    def file_bounds(self) -> np.ndarray:
        return self.shards.bounds[:-1]

    def fingerprint(self) -> str:
        partitions = {key: values.to_pylist() for key, values in self.partitions.items()}
        return digest([fingerprint_files(self.originals, is_spread=self._is_probed), partitions])

    def cache_key(self, name: str) -> object | None:
        return None if name in self.partitions else [FileInputs(self.shards.files), name]


class _TextTable(ParquetTable):
    """Delimited files, read from the Parquet file that `convert` makes of them. The columns in `text` stay text."""

    def __init__(
        self, files: Sequence[File], convert: Callable[..., File], text: Sequence[str], are_chosen: bool
    ) -> None:
        super().__init__([convert(text, are_chosen=are_chosen)], files, {})
        self._convert, self._text = convert, text

    def locate(self, row: int) -> str:
        return f"{self.place}, data row {row}"

    def file_bounds(self) -> np.ndarray:
        return np.cumsum([0, *rows_by_file(self.shards.files[0])[:-1]])

    def as_written(self, name: str) -> TableSource:
        if not (self.schema.field(name).metadata or {}).get(b"respelled"):
            return self
        return _TextTable(self.originals, self._convert, [*self._text, name], are_chosen=True)


class MemoryTable(TableSource):
    """An Arrow table or a DataFrame, as one block."""

    place = "The table"

    def __init__(self, table: Any) -> None:
        try:
            self.table = (
                pa.Table.from_pandas(table, preserve_index=False) if hasattr(table, "iloc") else pa.table(table)
            )
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise DataError(
                f"Expected a path, an Arrow table or a DataFrame whose columns each have one type: {error}"
            ) from error
        self.schema, self.bounds = self.table.schema, np.array([0, len(self.table)])

    def has_nulls(self, name: str) -> bool:
        return self.table[name].null_count > 0

    def read(self, block: int, columns: Sequence[str]) -> dict[str, pa.Array | pa.ChunkedArray]:
        return {name: self.table[name] for name in columns}

    def locate(self, row: int) -> str:
        return f"row {row} of the table"

    def fingerprint(self) -> str:
        return digest(self.table.take(np.arange(0, len(self.table), max(1, len(self.table) // 1024))).to_pydict())


class SomeRows(TableSource):
    """The rows of another table with the ascending numbers `kept`. It knows of no nulls: they may be in other rows."""

    def __init__(self, whole: TableSource, kept: np.ndarray) -> None:
        self.whole, self.kept = whole, kept
        self.place, self.schema, self.described = whole.place, whole.schema, whole.described
        self.is_fetched, self.originals = whole.is_fetched, whole.originals
        bounds = kept.searchsorted(whole.bounds)
        self._blocks, self.bounds = np.flatnonzero(np.diff(bounds)), np.unique(bounds)

    def check(self, columns: Sequence[str], chosen: bool) -> None:
        self.whole.check(columns, chosen)

    def bytes_of(self, columns: Sequence[str]) -> int:
        return self.whole.bytes_of(columns)

    def read(self, block: int, columns: Sequence[str]) -> dict[str, pa.Array | pa.ChunkedArray]:
        stored = int(self._blocks[block])
        rows = self.kept[self.bounds[block] : self.bounds[block + 1]] - self.whole.bounds[stored]
        arrays = self.whole.read(stored, columns).items()
        # Arrow cannot take rows of string views.
        return {
            name: (item.cast(essence(item.type)) if is_text(item.type) else item).take(rows) for name, item in arrays
        }

    def ranges(self, block: int, columns: Sequence[str]) -> list[Range]:
        return self.whole.ranges(int(self._blocks[block]), columns)

    def locate(self, row: int) -> str:
        return self.whole.locate(int(self.kept[row]))

    def file_bounds(self) -> np.ndarray | None:
        return self.whole.file_bounds()

    def fingerprint(self) -> str:
        return self.whole.fingerprint()

    def cache_key(self, name: str) -> object | None:
        key = self.whole.cache_key(name)
        return key and [key, digest(self.kept)]

    def as_written(self, name: str) -> TableSource:
        written = self.whole.as_written(name)
        return self if written is self.whole else SomeRows(written, self.kept)
