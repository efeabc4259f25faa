"""One value for every row of a source: a field's, a function's, or those that the user lists."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaderspec._errors import DataError, suggest
from loaderspec._labels import LABEL_FIELDS
from loaderspec._progress import progress_bar
from loaderspec._storage import cache_limit, cached_bytes
from loaderspec.specs._batch import Sample, children
from loaderspec.specs._contract import (
    Dataset,
    OwnGenerators,
    RowFault,
    borrowed_generators,
    digest,
    name_row,
    seed_host,
)
from loaderspec.specs._order import Rows, in_chunks, make_key

# A field's name or place, a function of a sample, or the values themselves.
Selector = str | int | Callable[[Sample], Any] | Sequence[Any] | np.ndarray

MOST_ROWS = 1 << 30
_SHARED_FROM_ROWS = 1 << 20
_ROWS_READ_AT_ONCE = 256


def check_not_too_many(dataset: Dataset, operation: str) -> None:
    if len(dataset) > MOST_ROWS:
        raise DataError(
            f"{operation} holds a number for each row, and {len(dataset)} are over 2^30. Use data_subset, or mix "
            "smaller specs."
        )


def shared(key: object, rows: int, dtype: Any, make: Callable[[], np.ndarray]) -> np.ndarray:
    """Returns the array that `make` gives. A large one is made once on a machine for each `key`, and mapped."""
    if rows < _SHARED_FROM_ROWS or rows * np.dtype(dtype).itemsize > cache_limit():
        return make()
    entry = cached_bytes(["row values", digest(key)], "A number for each row", lambda: [make().view(np.uint8).data])
    return entry.data.view(dtype)


def shared_copy(values: np.ndarray) -> np.ndarray:
    """Returns a number for each row as a read-only array that, if it is large, all ranks on the machine share."""
    return shared(values, len(values), values.dtype, lambda: values)


def row_values(dataset: Dataset, selector: Selector, option: str, as_stored: bool = False) -> np.ndarray:
    """Returns one value for each row.

    Args:
        selector: A field's name or place, a function of a sample, or the values themselves.
        option: What errors call the selector.
        as_stored: Whether to take a table's column as it is before any transform.
    """
    if isinstance(selector, bool):
        raise DataError(f"{option} is {selector}. Name the field instead, as in {option}='label'.")
    if isinstance(selector, (str, int)):
        values = _field_values(dataset, str(selector), option, as_stored)
    else:
        values = _scan(dataset, selector, option) if callable(selector) else as_array(selector, option)
    if values.shape not in ((len(dataset),), (len(dataset), 1)):
        raise DataError(
            f"{option} must give one value for each of {len(dataset)} rows, and gives the shape {values.shape}. To "
            "combine fields, or to look a value up by class, give a function of a sample."
        )
    return values.ravel()


def row_classes(dataset: Dataset, selector: Selector, option: str, as_stored: bool = False) -> np.ndarray:
    """Returns each of `row_values` as its rank from 0 among the distinct ones. All nulls are one value."""
    values = row_values(dataset, selector, option, as_stored)
    if values.dtype.kind != "O":
        distinct = np.unique(np.concatenate([np.unique(values[part]) for part in in_chunks(len(values))]))
        ranks = np.empty(len(values), np.min_scalar_type(len(distinct)))
        for part in in_chunks(len(values)):
            ranks[part] = distinct.searchsorted(values[part])
        return ranks
    try:
        encoded = pc.dictionary_encode(pa.array(values, from_pandas=True), null_encoding="encode")
        return pc.sort_indices(encoded.dictionary).to_numpy().argsort()[encoded.indices.fill_null(0).to_numpy()]
    except pa.ArrowException as error:
        raise DataError(f"{option} must give each row one number or text, and all the same kind: {error}") from None


def as_array(values: Any, option: str) -> np.ndarray:
    values = sorted(values) if isinstance(values, Set) else values
    try:
        array = np.asarray(values)
    except ValueError:
        raise DataError(f"{option} must give one value a row, but gives lists of different lengths.") from None
    # NumPy would turn numbers that stand among text into text, and pad all text to the longest.
    return np.array(values, object) if array.dtype.kind in "SU" else array


def _field_values(dataset: Dataset, name: str, option: str, as_stored: bool) -> np.ndarray:
    traits = dataset.traits
    values_of = (traits.stored_values_of if as_stored else None) or traits.values_of
    if values_of is not None and (values := values_of(name)) is not None:
        return values
    with borrowed_generators():
        [sample] = _samples(dataset, np.zeros(1, np.int64), option)
    paths = {".".join(map(str, path)): path for path in _paths(sample)}
    label_names = [*LABEL_FIELDS, *(traits.label_columns or ())]
    matches = (
        [path for dotted, path in paths.items() if dotted == name]
        or [path for path in paths.values() if path[-1:] == (name,)]
        or [path for dotted, path in paths.items() if name in label_names and dotted in (*LABEL_FIELDS, "1")]
    )
    if len(matches) != 1:
        found = "several fields" if matches else "no field"
        raise DataError(f"{option}: the samples have {found} named {name!r}. {suggest(name, paths)}")
    return _scan(dataset, partial(reduce, lambda node, key: (children(node) or {})[key], matches[0]), option)


def _paths(node: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """The keys that lead to each field of a sample. A list within it is one field."""
    parts = None if path and type(node) is list else children(node)
    if parts is None:
        yield path
    for key, part in (parts or {}).items():
        yield from _paths(part, (*path, key))


def _scan(dataset: Dataset, function: Callable[[Sample], Any], option: str) -> np.ndarray:
    """Runs `function` on every sample, seeded alike on every rank and in every run."""
    values = []
    with (
        borrowed_generators(),
        OwnGenerators().lent(),
        progress_bar(f"Reading for {option}", total=len(dataset), unit=" rows") as bar,
    ):
        for start in range(0, len(dataset), _ROWS_READ_AT_ONCE):
            samples = _samples(dataset, np.arange(start, min(start + _ROWS_READ_AT_ONCE, len(dataset))), option)
            seed_host(make_key("scan", start), function)
            for index, sample in enumerate(samples, start):
                try:
                    value = function(sample)
                except Exception as error:
                    raise DataError(f"{option} failed on row {index}: {type(error).__name__}: {error}") from error
                values.append(_single(value, index, option))
            bar.update(len(samples))
    return as_array(values, option)


def _samples(dataset: Dataset, indices: np.ndarray, option: str) -> list[Sample]:
    try:
        return list(dataset.samples(Rows.keyed_by_index(indices, in_order=True)))
    except Exception as error:
        if len(indices) > 1:
            return [sample for single in indices[:, None] for sample in _samples(dataset, single, option)]
        fault = RowFault(name_row(dataset, int(indices[0])), error)
        raise fault.error(f"or give {option} as an array, which reads no row") from error


def _single(value: Any, index: int, option: str) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    while isinstance(value, (list, tuple)) and len(value) == 1:
        [value] = value
    if isinstance(value, (list, tuple, Mapping)):
        raise DataError(f"{option} must give one value a row, but gives {value!r:.60} for row {index}.")
    return value
