"""Opening Parquet files with Arrow, and turning Arrow's values into Python's."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from loaderspec._errors import DataError
from loaderspec._storage import File

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
_PAGE_BYTES = 1 << 20


@contextmanager
def decoding(file: File, fault: Callable[[], str]) -> Iterator[None]:
    """Raises Arrow's errors as a `DataError` that begins with `fault()`, unless the file is unreadable or changed."""
    try:
        with file.reading():
            yield
    except (DataError, MemoryError):
        raise
    except (OSError, pa.ArrowException) as error:
        file.check_unchanged()
        raise DataError(f"{fault()} ({str(error).strip()}). Write it again, or leave it out.") from error


def open_parquet(file: File, ranges: Sequence[tuple[int, int]] = (), **options: Any) -> pq.ParquetFile:
    """Opens a file with Arrow. Of a remote one, each of the byte `ranges` is fetched in one request."""
    with decoding(file, lambda: f"{file} is truncated or is not Parquet"):
        return pq.ParquetFile(file.random_access(_PAGE_BYTES, ranges), **{"pre_buffer": False, **options})


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def plain_values(array: pa.Array) -> list[Any]:
    """Returns an array's values as JSON would hold them.

    Arrow gives every object the keys of all the others in its column, as nulls. Those are left out.
    """
    return [_plain(value, array.type) for value in array.to_pylist()]


def _plain(value: Any, kind: pa.DataType) -> Any:
    if value is None or isinstance(value, (int, float)):
        return value
    if isinstance(kind, pa.JsonType):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    if isinstance(kind, pa.StructType):
        return {key: _plain(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(kind, pa.MapType):
        return {key: _plain(item, kind.item_type) for key, item in value}
    return [_plain(item, kind.value_type) for item in value] if is_list(kind) else value
