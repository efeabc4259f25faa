"""A table as a sequence of row groups: Parquet files, text tables by way of the cache, or a table in memory."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from loaderspec._errors import DataError, listing
from loaderspec._formats.arrow import is_list, is_text
from loaderspec._formats.cell_types import as_parquet
from loaderspec._formats.records import DELIMITED_SUFFIXES, PARQUET_SUFFIXES, open_parquet, with_gzip
from loaderspec._storage.finding import find_files, fingerprint_files, name_files, natural
from loaderspec._storage.text import format_suffix
from loaderspec.datasets._tables.merlin_schema import Described, read_schema
from loaderspec.specs._contract.fingerprint import digest

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def open_table(source: Any, hints: Sequence[str], text: Sequence[str], decimal: str | None, encoding: str) -> Any:
    if not isinstance(source, (str, os.PathLike, list, tuple)):
        return MemoryTable(source)
    files = find_files(source, PARQUET_SUFFIXES, with_gzip(*DELIMITED_SUFFIXES), recursive=True, key=natural)
    is_delimited = [format_suffix(file) in (*DELIMITED_SUFFIXES, ".txt") for file in files]
    if len(set(is_delimited)) > 1:
        raise DataError(f"{name_files(files)} mixes Parquet and text files. Read them as a mixture of two specs.")
    first = Path(source if isinstance(source, (str, os.PathLike)) else source[0]).expanduser().absolute()
    folder = first if first.is_dir() else files[0].parent
    # Below the folder that was named; for a glob or a list, wherever the path has them.
    root = first if first.is_dir() and all(file.is_relative_to(first) for file in files) else Path(files[0].anchor)
    partitions = {} if first.is_file() and len(files) == 1 else _partitions(files, root)
    if not is_delimited[0]:
        return ParquetTable(files, files, folder, partitions)
    if partitions:
        raise DataError(f"{folder} is partitioned by {listing(partitions)}, which needs Parquet files. Convert it.")
    return ParquetTable([as_parquet(files, hints, text, decimal, encoding)], files, folder, {})


def _partitions(files: Sequence[Path], root: Path) -> dict[str, Any]:
    """Hive's `key=value` folders: each key's value for every file."""
    found = [dict(part.split("=", 1) for part in file.relative_to(root).parts[:-1] if "=" in part) for file in files]
    columns = {}
    for key in dict.fromkeys(key for keys in found for key in keys):
        if missing := [file for file, keys in zip(files, found) if key not in keys]:
            raise DataError(f"{missing[0]} is not in a {key}=... folder, as other files are. Move it, or leave it out.")
        values = pa.array([None if keys[key] == _HIVE_NULL else unquote(keys[key]) for keys in found], pa.string())
        # A leading zero marks a code, which a number would change.
        are_numbers = all(re.fullmatch(r"0|-?[1-9]\d{0,17}", value) for value in values.drop_null().to_pylist())
        columns[key] = values.cast(pa.int64()) if are_numbers else values
    return columns


def _essence(kind: Any) -> str:
    """A type, less what differs between writers of the same data."""
    if pa.types.is_dictionary(kind):
        return _essence(kind.value_type)
    if is_list(kind):
        return f"list<{_essence(kind.value_type)}>{getattr(kind, 'list_size', '')}"
    return "string" if is_text(kind) else str(kind)


class ParquetTable:
    def __init__(self, files: list[Path], sources: list[Path], folder: Path, partitions: dict[str, Any]) -> None:
        self.files, self.sources, self.place = files, sources, name_files(sources)
        self.described: dict[str, Described] | None = read_schema(folder)
        self.footers, self.schemas = [], []
        for path in files:
            with open_parquet(path) as file:
                self.footers.append(file.metadata)
                self.schemas.append(file.schema_arrow)
        self.partitions = {key: values for key, values in partitions.items() if key not in self.schemas[0].names}
        self.schema = pa.schema([*self.schemas[0], *((key, values.type) for key, values in self.partitions.items())])
        # From the row groups, since some writers leave the footer's total at 0.
        groups = [
            (at, group, footer.row_group(group).num_rows)
            for at, footer in enumerate(self.footers)
            for group in range(footer.num_row_groups)
        ]
        self.groups = np.array([group for group in groups if group[2]], np.int64).reshape(-1, 3)
        self.bounds = np.cumsum([0, *self.groups[:, 2]])

    def check(self, columns: Sequence[str], chosen: bool) -> None:
        """That all files agree on `columns`, and unless the user has `chosen` those, have no others."""
        first = {field.name: _essence(field.type) for field in self.schemas[0]}
        for path, schema in zip(self.files[1:], self.schemas[1:]):
            theirs = {field.name: _essence(field.type) for field in schema}
            for name in columns if chosen else {**first, **theirs}:
                if first.get(name) != theirs.get(name) and not name.startswith("__index_level_"):
                    raise DataError(
                        f"Schemas disagree on column {name!r}: {first.get(name, 'absent')} in {self.files[0]}, but "
                        f"{theirs.get(name, 'absent')} in {path}. Rewrite one, or leave it out of columns."
                    )

    def has_nulls(self, name: str) -> bool:
        """As far as the first file's statistics tell."""
        footer = self.footers[0]
        places = [at for at in range(footer.num_columns) if footer.schema.column(at).path == name]
        statistics = [
            footer.row_group(group).column(at).statistics for at in places for group in range(footer.num_row_groups)
        ]
        return any(found is not None and found.null_count for found in statistics)

    def read(self, block: int, columns: Sequence[str]) -> dict[str, Any]:
        at, group, rows = self.groups[block].tolist()
        stored = [name for name in columns if name not in self.partitions]
        try:
            with open_parquet(
                self.files[at], metadata=self.footers[at], page_checksum_verification=True, pre_buffer=False
            ) as file:
                table = file.read_row_group(group, stored, use_threads=False)
            if len(table) != rows:
                raise OSError(f"it holds {len(table)} rows, not {rows}")
        except (OSError, pa.ArrowException) as error:
            raise DataError(
                f"{self.files[at]}: row group {group} is corrupt ({str(error).strip()}). Write the file again."
            ) from error
        return {name: table[name] if name in stored else pa.repeat(self.partitions[name][at], rows) for name in columns}

    def locate(self, row: int) -> str:
        if self.files != self.sources:
            return f"{self.place}, data row {row}"
        block = int(self.bounds.searchsorted(row, "right")) - 1
        at, group, _ = self.groups[block]
        return f"{self.files[at]}, row group {group}, row {row - self.bounds[block]}"

    def content(self) -> str:
        return digest(
            [fingerprint_files(self.sources), {key: values.to_pylist() for key, values in self.partitions.items()}]
        )


class MemoryTable:
    described, place = None, "The table"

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

    def check(self, columns: Sequence[str], chosen: bool) -> None:
        """One table agrees with itself."""

    def has_nulls(self, name: str) -> bool:
        return self.table[name].null_count > 0

    def read(self, block: int, columns: Sequence[str]) -> dict[str, Any]:
        return {name: self.table[name] for name in columns}

    def locate(self, row: int) -> str:
        return f"row {row} of the table"

    def content(self) -> str:
        return digest(self.table.take(np.arange(0, len(self.table), max(1, len(self.table) // 1024))).to_pydict())
