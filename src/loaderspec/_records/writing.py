"""Writes tables one after another into a Parquet or JSON Lines file."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from loaderspec._errors import DataError
from loaderspec._storage import File

Write = Callable[[pyarrow.Table], None]

_ROW_GROUP_BYTES = 16 << 20
_TABLES_IN_ROW_GROUP = 1024


def check_writable(file: File) -> None:
    if not file.name.lower().endswith(tuple(_WRITERS)):
        raise DataError(f"{file}: its suffix chooses the format. End it in .parquet or .jsonl.")


@contextmanager
def table_writer(file: File) -> Iterator[Write]:
    """Gives a function that appends a table. The file appears, or is replaced, only if the `with` block succeeds."""
    writer = next(writer for suffix, writer in _WRITERS.items() if file.name.lower().endswith(suffix))
    with file.written_atomically() as temporary, temporary.create() as stream, writer(stream) as write:
        yield write


@contextmanager
def _parquet(stream: IO[bytes]) -> Iterator[Write]:
    waiting: list[pyarrow.Table] = []
    writer, size = None, 0

    def flush() -> None:
        nonlocal writer, size
        group = pyarrow.concat_tables(waiting or [pyarrow.table({})], promote_options="default")
        writer = writer or pyarrow.parquet.ParquetWriter(stream, group.schema)
        writer.write_table(group.cast(writer.schema))
        waiting.clear()
        size = 0

    def write(table: pyarrow.Table) -> None:
        nonlocal size
        waiting.append(table)
        size += table.nbytes
        if size >= _ROW_GROUP_BYTES or len(waiting) >= _TABLES_IN_ROW_GROUP:
            flush()

    try:
        yield write
        if waiting or writer is None:
            flush()
    finally:
        if writer is not None:
            writer.close()


@contextmanager
def _json_lines(stream: IO[bytes]) -> Iterator[Write]:
    yield lambda table: stream.writelines(f"{to_strict_json(row)}\n".encode() for row in table.to_pylist())


def to_strict_json(value: Any) -> str:
    """Returns a value as JSON, with null for NaN and infinity, which JSON does not have, and times as text."""
    return json.dumps(_finite(value), ensure_ascii=False, default=str)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


_WRITERS = {".parquet": _parquet, ".pq": _parquet, ".jsonl": _json_lines, ".ndjson": _json_lines}
