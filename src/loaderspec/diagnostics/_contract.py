"""The test that every dataset must pass, ours or anyone's."""

import json
import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from torch.utils.data import IterableDataset

from loaderspec.diagnostics._comparing import differing_field
from loaderspec.diagnostics._verify import verify
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch import Batch, copied, count_rows, slice_rows
from loaderspec.specs._contract import Reader, borrowed_generators, fingerprint_of, reader_of
from loaderspec.specs._order import Rows, draw

_BATCH_ROWS, _ROWS_TRIED, _THREADS, _READS_ON_THREADS = 5, 40, 8, 200


def check_contract(make_spec: Callable[[], DataloaderSpec]) -> None:
    """Checks that a dataset, an operation or a format keeps the promises that the built-in ones keep.

    A row must depend only on its number and key: not on its batch, on earlier reads or on threads. Batches must be the
    same on any ranks and workers and after a resume, and a second spec must be recognised as the same data.

    Args:
        make_spec: Makes the spec anew at each call. Data of a few dozen rows is enough.

    Raises:
        AssertionError: Names the promise that is broken, and a row and a field that show it.
    """
    spec = make_spec()
    try:
        if not (is_stream := isinstance(spec.dataset, IterableDataset)):
            with borrowed_generators():
                _check_reads(spec, reader_of(spec.dataset, spec.collate_fn))
        first, second = (json.dumps(fingerprint_of(each.dataset)) for each in (spec, make_spec()))
        _require(first == second, f"The same data has the fingerprints {first} and {second}, so no run could resume")
        verify(make_spec, _BATCH_ROWS if is_stream else min(_BATCH_ROWS, len(spec.dataset)))
    except AssertionError:
        raise
    except Exception as error:
        raise AssertionError(f"The contract cannot be kept: {type(error).__name__}: {error}") from error


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise AssertionError(f"{fault}.")


def _require_same(expected: Batch, found: Batch, rows: Rows, when: str) -> None:
    field = differing_field(expected, found)
    _require(field is None, f"Field {field!r} of rows {rows.indices.tolist()} differs {when}")


def _check_reads(spec: DataloaderSpec, reader: Reader) -> None:
    size = len(reader.dataset)
    _require(size, "The dataset has no rows")
    # From the last row to the first and out of order, with a row that comes twice.
    indices = np.random.default_rng(0).permutation(np.linspace(size - 1, 0, _ROWS_TRIED).round().astype(np.int64))
    indices[1] = indices[0]
    tried = Rows(indices, draw(0, np.arange(_ROWS_TRIED)))
    batches = [tried[start : start + _BATCH_ROWS] for start in range(0, _ROWS_TRIED, _BATCH_ROWS)]
    as_returned = [(batch := reader.read(rows), copied(batch)) for rows in batches]
    for rows, (batch, expected) in zip(batches, as_returned):
        _require_same(expected, batch, rows, "after a later read, which must not write to a batch that was returned")
        _require_same(expected, reader.read(rows), rows, "when they are read again. Draw only from the rows' keys")
        if reader.batched:
            _check_batch(reader, rows, expected)
    if reader.thread_safe:
        with ThreadPoolExecutor(_THREADS) as pool:
            for at, batch in enumerate(pool.map(reader.read, batches * (_READS_ON_THREADS // len(batches)))):
                when = "when threads read at once. Share no buffer or file position, or set allows_threads = False"
                _require_same(as_returned[at % len(batches)][1], batch, batches[at % len(batches)], when)
    # Only workers that are spawned need a pickle, so a dataset may have none.
    try:
        pickled = pickle.dumps(spec)
    except (pickle.PicklingError, AttributeError, TypeError):
        return
    twin = pickle.loads(pickled)
    found = reader_of(twin.dataset, twin.collate_fn).read(batches[0])
    _require_same(as_returned[0][1], found, batches[0], "in a pickled copy of the dataset")


def _check_batch(reader: Reader, rows: Rows, batch: Batch) -> None:
    dataset, counter = reader.dataset, reader.dataset.traits.count_rows
    found = count_rows(batch, len(rows)) if counter is None else counter(batch)
    _require(found == len(rows), f"read gives {found} rows for the {len(rows)} rows {rows.indices.tolist()}")
    for slot in range(len(rows) if counter is None else 0):
        alone, own = reader.read(rows[slot : slot + 1]), slice_rows(batch, slot, slot + 1, len(rows))
        when = "alone and in a batch. Keep the order of rows.indices, and let no row depend on the others"
        _require_same(alone, own, rows[slot : slot + 1], when)
    if not dataset.is_random:
        rekeyed = reader.read(Rows(rows.indices, draw(rows.keys, 1)))
        _require_same(batch, rekeyed, rows, "under other keys, although is_random is False")
