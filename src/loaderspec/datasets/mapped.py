"""Your own function over the rows of any spec."""

import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch

from loaderspec._errors import DataError, FunctionError, calling, warn
from loaderspec._operations import source_of, spec_over
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch import (
    ARRAYS,
    Batch,
    BatchFunction,
    Sample,
    children,
    copied,
    count_rows,
    is_dense,
    is_plain_list,
    join_batches,
    leaves,
    rebuild,
    row_of,
    unmarked,
)
from loaderspec.specs._contract import (
    FIELD_READERS,
    Collate,
    Counter,
    Dataset,
    OwnDataset,
    Reader,
    Traits,
    UncountedError,
    View,
    borrowed_generators,
    compared_on_resume,
    next_draws,
    seed_host,
)
from loaderspec.specs._order import Rows, draw, make_key

__all__ = ["spec"]

# No mean and std in use take a pixel this far.
_LARGEST_SCALED_PIXEL = 16
_PICTURES_TRIED, _ROWS_COUNTED = 4, 16


@compared_on_resume(but=("count_loss_tokens",))
def spec(
    spec: DataloaderSpec,
    *,
    function: Callable[[Any], Any],
    batched: bool = False,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    count_loss_tokens: Callable[[Any], int] | Literal["rows"] | None = None,
    shuffle: bool | None = None,
    drop_last: bool | None = None,
) -> DataloaderSpec:
    """What `function` makes of each sample, each time that it is read. The global generators are seeded by row.

    Args:
        batched: Give it whole batches instead, which is faster. It must keep their rows, and treat each on its own.
        collate_fn: Collates the new samples, if the source's own would not.
        count_loss_tokens: What the loss averages over in a batch, or "rows". Training needs it if the function renames
            or drops the field that the source counts by.
    """
    if not callable(function):
        raise DataError(f"function must be a function, not {function!r:.60}. In a YAML, write package.module:function.")
    if not callable(count_loss_tokens) and count_loss_tokens not in (None, "rows"):
        raise DataError(f"count_loss_tokens must be a function of a batch or 'rows', not {count_loss_tokens!r:.60}.")
    view = (_MappedBatches if batched else _MappedSamples)(source_of(spec), function, collate_fn)
    if count_loss_tokens is not None:
        view.given_traits = {"count_loss_tokens": count_loss_tokens if callable(count_loss_tokens) else None}
    if spec.prefetch_fn is not None:
        _refuse_unscaled_pixels(view, spec.prefetch_fn)
    return spec_over(view, [spec], shuffle, drop_last)._replace(collate_fn=collate_fn or view.collate_fn)


class _Mapped(View):
    runs_user_code = is_random = True

    def __init__(self, source: Reader, function: Callable[[Any], Any], collate_fn: Collate | None) -> None:
        super().__init__([source])
        self.function, self.given_collate = function, collate_fn
        self.given_traits: dict[str, Any] = {}

    def call(self, given: Sample | Batch) -> Sample | Batch:
        with calling("the mapped function"):
            result = self.function(given)
        if result is None:
            raise FunctionError("the mapped function returned None. To drop rows, use filtered.spec")
        return result

    def keys_of(self, rows: Rows) -> list[int]:
        """A key for each row that differs from its source's, and from that of any function beneath this one."""
        return draw(rows.keys ^ np.uint64(make_key("mapped", self.depth)), 0).tolist()

    @property
    def traits(self) -> Traits:
        return replace(super().traits, **self._outdated_traits | self.given_traits)

    @cached_property
    def _outdated_traits(self) -> dict[str, Any]:
        """What replaces each of the source's traits that needs a field which the function renames or drops."""
        traits = super().traits
        readers = {name: found for name in FIELD_READERS if (found := getattr(traits, name))}
        if not readers or (batch := _batch_of(Reader(self, self.given_collate), 0)) is None:
            return {}
        outdated: dict[str, Any] = {
            name: None
            for name, read in readers.items()
            if _fails(read, row_of(batch, 0) if name == "decode" else batch)
        }
        if "count_loss_tokens" in outdated and not _rows_count_alike(self.sources[0], readers["count_loss_tokens"]):
            outdated["count_loss_tokens"] = _refuse_to_count
        return outdated


def _batch_of(reader: Reader, row: int) -> Batch | None:
    # If the row cannot be read, the Loader will say so in its turn.
    with borrowed_generators(), suppress(Exception):
        return reader.read(Rows.keyed_by_index(np.array([row])))
    return None


def _rows_all_along(reader: Reader, count: int) -> list[int]:
    return sorted({(len(reader.dataset) - 1) * at // count for at in range(count)})


def _rows_count_alike(source: Reader, count: Counter) -> bool:
    """Whether all rows have as many loss tokens, as windows of text do. A mean over rows is then one over tokens."""
    if source.dataset.traits.padding.groups:
        return False
    batches = (_batch_of(source, row) for row in _rows_all_along(source, _ROWS_COUNTED))
    with suppress(UncountedError):
        return len({count(batch) for batch in batches if batch is not None}) == 1
    return False


def _refuse_to_count(batch: Batch) -> int:
    raise UncountedError(
        "The mapped function renames or drops the field that its source counts loss tokens by, so microbatches cannot "
        "be weighed. Give mapped.spec a count_loss_tokens function, or 'rows' if the loss is a mean over rows."
    )


def _refuse_unscaled_pixels(view: _Mapped, prefetch_fn: Callable[[Batch], Batch]) -> None:
    """Refuses floats of up to 255, which an image spec's `prefetch_fn` would take to be normalised already."""
    source, mapped = view.sources[0], Reader(view, view.given_collate)
    for row in _rows_all_along(source, _PICTURES_TRIED):
        given = _batch_of(source, row)
        if not is_dense(pixels := _first_field(given)) or pixels.dtype != torch.uint8:
            return
        if 0 < _largest_float(prefetch_fn, given) <= _LARGEST_SCALED_PIXEL:
            made = _batch_of(mapped, row)
            largest = min(_largest_float(prefetch_fn, made), _largest_float(lambda batch: batch, made))
            if largest > _LARGEST_SCALED_PIXEL:
                raise DataError(
                    f"The mapped function turns bytes into floats of up to {largest:.0f}, and the spec normalises only "
                    "bytes. Return bytes, or normalise in the function. To train on such floats, give the source as "
                    "spec._replace(prefetch_fn=None)."
                )


def _first_field(batch: Batch) -> Any:
    return next(leaves(batch), ("", None))[1]


def _largest_float(function: Callable[[Batch], Batch], batch: Batch) -> float:
    """The largest magnitude in the first field of the function's result, or 0 if that has no floats."""
    with borrowed_generators(), suppress(Exception):
        field = _first_field(function(copied(batch)))
        return float(field.abs().max()) if field.is_floating_point() else 0
    return 0


def _fails(function: Callable[[Any], Any], argument: Any) -> bool:
    with suppress(Exception):
        function(argument)
        return False
    return True


class _MappedSamples(_Mapped):
    reads_batches = False

    @cached_property
    def collate_fn(self) -> Collate | None:
        return self.sources[0].collate_fn

    def samples(self, rows: Rows) -> Iterable[Sample]:
        mapped, arrays_too = [], _gives_users_arrays(self.sources[0].dataset)
        for sample, key in zip(list(self.source_samples(rows)), self.keys_of(rows)):
            seed_host(key, self.function)
            mapped.append(self.call(_editable(sample, arrays_too)))
        return mapped


class _MappedBatches(_Mapped):
    def __init__(self, source: Reader, function: Callable[[Any], Any], collate_fn: Collate | None) -> None:
        super().__init__(source, function, collate_fn)
        self._draws, self._count_rows = False, source.dataset.traits.count_rows
        self._batch_function = BatchFunction(self.call, "The mapped function")

    def read(self, rows: Rows) -> Batch:
        if not self._draws:
            batch = self._read_with(rows, key=0)
            if next_draws(owner=self.function) == next_draws(after_seed=0, owner=self.function):
                return batch
            self._draws = True
            warn(
                "The batched function draws random numbers, so it is given one row at a time: a row's draws must not "
                "depend on the ranks. To mix a batch's rows, use the spec's prefetch_fn."
            )
        singles = self._singles(rows)
        try:
            return join_batches(singles, np.arange(len(rows)), self.padding)
        except DataError as error:
            raise FunctionError(f"The batched function's results for single rows do not join. {error}") from error

    def _singles(self, rows: Rows) -> list[Batch]:
        return [self._read_with(rows[slot : slot + 1], key) for slot, key in enumerate(self.keys_of(rows))]

    def _read_with(self, rows: Rows, key: int) -> Batch:
        source = self.sources[0]
        given = source.read(rows)
        seed_host(key, self.function)
        # A user's collate_fn may list the very arrays that the dataset keeps.
        batch = self._batch_function(given if source.thread_safe else _editable(given, True), len(rows))
        try:
            found = count_rows(batch, len(rows)) if self._count_rows is None else self._count_rows(unmarked(batch))
        except Exception as error:
            raise FunctionError(f"the rows that the batched function made cannot be counted: {error}") from error
        if found != len(rows):
            raise FunctionError(f"The batched function made {found} rows of {len(rows)}. Use filtered.spec instead.")
        return batch

    def samples(self, rows: Rows) -> Iterable[Sample]:
        if not self.padding.groups:
            return super().samples(rows)
        # The function may leave no trace of where rows end, but a batch of one row has no padding.
        return [row_of(self.padding.trim_padding(single), 0) for single in self._singles(rows)]


def _gives_users_arrays(dataset: Dataset) -> bool:
    """Whether its samples may hold arrays that a user's code keeps, rather than new ones at each read."""
    within = [source.dataset for source in dataset.sources] if isinstance(dataset, View) else []
    return isinstance(dataset, OwnDataset) or dataset.runs_user_code or any(map(_gives_users_arrays, within))


def _editable(node: Any, arrays_too: bool) -> Any:
    """A copy of its containers and arrays, which may be those that a dataset keeps: functions often edit them."""
    if arrays_too and isinstance(node, ARRAYS):
        # A file that is mapped for reading cannot be edited, and the function may want only a part of it.
        return node if isinstance(node, np.memmap) and not node.flags.writeable else copied(node)
    parts = None if is_plain_list(node) else children(node)
    if parts is None:
        return copy.copy(node) if type(node) is list else node
    return rebuild(node, {key: _editable(part, arrays_too) for key, part in parts.items()})
