"""A past and a future around each moment of any spec's rows, for forecasting and for episodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from loaderspec import extend
from loaderspec.datasets._window_starts import links_of, starts_of
from loaderspec.extend import DataError, DataloaderSpec, split_batch

__all__ = ["spec"]

_MOST_ROWS_LISTED = 1 << 20


@extend.compared_on_resume(but=("groups", "time", "max_gap"))
def spec(
    spec: DataloaderSpec,
    *,
    past: int,
    future: int = 0,
    stride: int = 1,
    groups: str | int | Callable[[Any], Any] | Sequence[Any] | None = None,
    time: str | int | Callable[[Any], Any] | Sequence[Any] | None = None,
    max_gap: float = 1.5,
    shuffle: bool | None = None,
    drop_last: bool | None = None,
) -> DataloaderSpec:
    """Batches of `(past, future)`, each the source's batch with an axis of time after the first.

    No window crosses a series, a gap in time or a split, nor from one file into the next unless times or series go on.

    Args:
        past, future: The number of rows in each, which follow one another.
        stride: How many rows after a window the next one starts.
        groups: The field, function of a sample or array that says which series a row is of.
        time: The same for its time, as a number, a date or ISO text. Defaults to the time coordinate of `arrays`. Rows
            must be in its order within each series, and series may then be interleaved.
        max_gap: The longest step in time that is no gap, as a multiple of the usual one.
    """
    source, length = extend.source_of(spec), extend.check_count("past", past) + extend.check_count("future", future, 0)
    dataset = source.dataset
    if time is None and dataset.traits.time is not None:
        time = dataset.traits.time()
    extend.refuse_idle_options("without time", max_gap=max_gap != 1.5 and time is None)
    if not max_gap >= 1:
        raise DataError(f"max_gap is {max_gap}, so every step would be a gap. Give at least 1.")
    links = links_of(dataset, groups, time, max_gap)
    order, starts = links.order, starts_of(links, length, extend.check_count("stride", stride))
    view = _Windows(source, order, starts, past, future)
    view.indexing = [name for name in (groups, time) if isinstance(name, str)]
    made = extend.spec_over(view, [spec], shuffle, drop_last)
    return made._replace(split_fn=split_batch, prefetch_fn=spec.prefetch_fn and _OnEachRow(spec.prefetch_fn))


class _Windows(extend.View):
    """Its `kept` rows are the windows' first. Starts count along `order`, if the source's series are interleaved."""

    kept: np.ndarray
    # The fields that say where a row is, and are no measurements.
    indexing: Sequence[str] = ()

    def __init__(self, source: Any, order: np.ndarray | None, starts: np.ndarray, past: int, future: int) -> None:
        self._order = None if order is None else extend.shared_copy(order)
        self._past, self._length = past, past + future
        self._starts = extend.shared_copy(starts if order is None else starts[order[starts].argsort()])
        super().__init__([source], self._starts if order is None else extend.shared_copy(order[self._starts]))
        first = source.read(extend.Rows.keyed_by_index(self.kept[:1]))
        fields = dict(extend.leaves(first))
        with_offsets = [name for name in fields if name.endswith("offsets")]
        if ragged := [*source.dataset.traits.padding.pad_values, *with_offsets]:
            raise DataError(
                f"Rows differ in the length of {ragged[0]!r}, so they cannot be stacked in time. Leave it out."
            )
        if order is None and source.batched and source.dataset.read_runs(self._starts[:1], 1) is not None:
            # Such a read takes less time than handing its tensors from thread to thread does.
            self.most_threads = 0
        self._sizes = {name: field.numel() for name, field in fields.items() if torch.is_tensor(field)}

    def _source_row(self, places: np.ndarray) -> np.ndarray:
        return places if self._order is None else self._order[places]

    def read(self, rows: extend.Rows) -> tuple[Any, Any]:
        starts, future = self._starts[rows.indices], self._length - self._past
        past = self._runs(starts, self._past, rows.keys)
        if not future:
            return past, extend.map_fields(_without_steps, past)
        return past, self._runs(starts + self._past, future, rows.keys)

    def _runs(self, starts: np.ndarray, length: int, keys: np.ndarray) -> Any:
        [source] = self.sources
        if self._order is None and source.batched and (runs := source.dataset.read_runs(starts, length)) is not None:
            return runs
        # All the rows of a window have its key, and so one crop.
        rows = extend.Rows(self._source_row(starts[:, None] + np.arange(length)).ravel(), keys.repeat(length))
        return extend.map_fields(partial(_folded, length), source.read(rows))

    def rows_beneath(self, indices: np.ndarray | None) -> np.ndarray:
        starts = self._starts if indices is None else self._starts[indices]
        if len(starts) * self._length <= _MOST_ROWS_LISTED:
            return self._source_row(starts[:, None] + np.arange(self._length)).ravel()
        begun = np.bincount(starts, minlength=self.bounds[-1]).cumsum()
        return self._source_row(np.flatnonzero(begun > np.pad(begun, (self._length, 0))[: len(begun)]))

    def spans(self) -> tuple[np.ndarray, np.ndarray]:
        return self._starts, self._starts + self._length

    def source_records(self) -> None:
        """Gives nothing: a window is a record by itself."""

    @property
    def traits(self) -> extend.Traits:
        of_rows = super().traits
        return extend.Traits(
            learned=of_rows.learned,
            meanings=of_rows.meanings,
            plan=lambda: replace(self.plan(), lengths=None, bucket=False, max_tokens=None),
            model_options=self._model_options,
            identifiers=tuple(self.indexing),
            values_of=partial(self._values_of, as_stored=False),
            stored_values_of=partial(self._values_of, as_stored=True),
        )

    def _values_of(self, name: str, as_stored: bool) -> np.ndarray:
        """A window has its last row's value."""
        values = extend.row_values(self.sources[0].dataset, name, "A window's value", as_stored)
        return values[self._source_row(self._starts + self._length - 1)]

    def _model_options(self) -> dict[str, Any]:
        traits = self.sources[0].dataset.traits
        of_rows = dict((traits.model_options or dict)())
        others = {*self.indexing, *of_rows.get("cardinalities", ())}
        measured = {name: size for name, size in self._sizes.items() if name.rpartition(".")[2] not in others}
        labels = [name for name in measured if traits.label_columns and name.partition(".")[0] == "1"]
        own = {"past": self._past, "future": self._length - self._past, "inputs": measured}
        return of_rows | own | {"targets": labels or list(measured)}

    def locate(self, index: int) -> str:
        return f"{self._length} rows from {super().locate(index)}"

    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint() | ({} if self._order is None else {"series": extend.digest(self._order)})


def _folded(length: int, field: Any) -> Any:
    """Gives a field of rows an axis of time after the first."""
    if isinstance(field, (list, tuple)):
        return extend.RowList(list(field[start : start + length]) for start in range(0, len(field), length))
    return field.reshape(len(field) // length, length, *field.shape[1:]) if getattr(field, "ndim", 0) else field


def _unfolded(field: Any) -> Any:
    if isinstance(field, list):
        return [item for steps in field for item in steps]
    return field.reshape(field.shape[0] * field.shape[1], *field.shape[2:]) if getattr(field, "ndim", 0) else field


def _without_steps(field: Any) -> Any:
    if isinstance(field, list):
        return extend.RowList([] for _ in field)
    return field[:, :0] if getattr(field, "ndim", 0) else field


@dataclass(frozen=True)
class _OnEachRow:
    """Runs the source's `prefetch_fn`, which knows nothing of an axis of time."""

    function: Callable[[Any], Any]

    def __call__(self, batch: Any) -> tuple[Any, Any]:
        lengths = [next(field.shape[1] for _, field in extend.leaves(side) if torch.is_tensor(field)) for side in batch]
        past, future = (
            length and extend.map_fields(partial(_folded, length), self.function(extend.map_fields(_unfolded, side)))
            for side, length in zip(batch, lengths)
        )
        return past, future if lengths[1] else extend.map_fields(_without_steps, past)
