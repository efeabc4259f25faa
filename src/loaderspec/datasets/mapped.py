"""Your own function over the rows of any spec."""

import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from loaderspec._errors import DataError, FunctionError, calling, warn
from loaderspec.datasets._operations import source_of, spec_over
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch import (
    Batch,
    BatchFunction,
    PadCollate,
    Sample,
    children,
    collate_ragged,
    count_rows,
    is_plain_list,
    join_batches,
    leaves,
    rebuild,
    row_of,
    unmarked,
)
from loaderspec.specs._contract import (
    FIELD_READERS,
    BatchDataset,
    Collate,
    Reader,
    Traits,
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


@compared_on_resume()
def spec(
    spec: DataloaderSpec,
    *,
    function: Callable[[Any], Any],
    batched: bool = False,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    shuffle: bool | None = None,
    drop_last: bool | None = None,
) -> DataloaderSpec:
    """What `function` makes of each sample, each time that it is read. The global generators are seeded by row.

    Args:
        batched: Give it whole batches instead, which is faster. It must keep their rows, and treat each on its own.
        collate_fn: For samples that the source's own would not collate.
    """
    if not callable(function):
        raise DataError(f"function must be a function, not {function!r:.60}. In a YAML, write package.module:function.")
    view = (_MappedBatches if batched else _MappedSamples)(source_of(spec), function, collate_fn)
    if spec.prefetch_fn is not None:
        _warn_of_unscaled_pixels(view)
    return spec_over(view, [spec], shuffle, drop_last)._replace(collate_fn=collate_fn or view.collate_fn)


class _Mapped(View):
    runs_user_code = is_random = True
    documents = BatchDataset.documents

    def __init__(self, source: Reader, function: Callable[[Any], Any], collate_fn: Collate | None) -> None:
        super().__init__([source])
        self.function, self.given_collate = function, collate_fn

    def call(self, given: Sample | Batch) -> Sample | Batch:
        with calling("the mapped function"):
            result = self.function(given)
        if result is None:
            raise FunctionError("the mapped function returned None. To drop rows, use filtered.spec")
        return result

    def keys_of(self, rows: Rows) -> list[int]:
        """Other keys than the source's, and than those of any function beneath this one."""
        return draw(rows.keys ^ np.uint64(make_key("mapped", self.depth)), 0).tolist()

    @property
    def traits(self) -> Traits:
        return replace(super().traits, values_of=None, **self._outdated_traits)

    @cached_property
    def _outdated_traits(self) -> dict[str, Any]:
        """None for each of the source's traits that needs a field which the function renames or drops."""
        traits = super().traits
        readers = {name: found for name in FIELD_READERS if (found := getattr(traits, name))}
        if not readers or (batch := _first_batch(Reader(self, self.given_collate))) is None:
            return {}
        outdated = [
            name for name, read in readers.items() if _fails(read, row_of(batch, 0) if name == "decode" else batch)
        ]
        if "count_loss_tokens" in outdated:
            warn(
                "The mapped function drops a field that its source counts loss tokens by, so microbatches are weighed "
                "by rows. Keep the field, or pass count_loss_tokens to to_dataspec."
            )
        return dict.fromkeys(outdated)


def _first_batch(reader: Reader) -> Batch | None:
    # If the row cannot be read, the Loader will say so in its turn.
    with borrowed_generators(), suppress(Exception):
        return reader.read(Rows.keyed_by_index(np.zeros(1, np.int64)))
    return None


def _warn_of_unscaled_pixels(view: _Mapped) -> None:
    batches = _first_batch(view.sources[0]), _first_batch(Reader(view, view.given_collate))
    given, made = (next(leaves(batch), ("", None))[1] for batch in batches)
    if not (torch.is_tensor(given) and torch.is_tensor(made)):
        return
    if given.dtype == torch.uint8 and made.is_floating_point() and made.max() > _LARGEST_SCALED_PIXEL:
        warn(
            f"The mapped function turns bytes into floats of up to {made.max():.0f}, and an image spec normalises only "
            "bytes. Scale them in the function, or return bytes."
        )


def _fails(function: Callable[[Any], Any], argument: Any) -> bool:
    with suppress(Exception):
        function(argument)
        return False
    return True


class _MappedSamples(_Mapped):
    def __init__(self, source: Reader, function: Callable[[Any], Any], collate_fn: Collate | None) -> None:
        super().__init__(source, function, collate_fn)
        self.reads_batches, self._collates_samples = False, True

    def samples(self, rows: Rows) -> Iterable[Sample]:
        mapped = []
        for sample, key in zip(list(super().samples(rows)), self.keys_of(rows)):
            seed_host(key, self.function)
            mapped.append(self.call(_in_new_containers(sample)))
        return mapped


class _MappedBatches(_Mapped):
    def __init__(self, source: Reader, function: Callable[[Any], Any], collate_fn: Collate | None) -> None:
        super().__init__(source, function, collate_fn)
        self.reads_batches, self._draws, self._count_rows = True, False, source.dataset.traits.count_rows
        self._batch_function = BatchFunction(self.call, "The mapped function")
        if not source.batched:
            # Its samples are rows of finished batches, which the source's collate_fn has never seen.
            self.collate_fn = PadCollate(self.padding) if self.padding.groups else collate_ragged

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
        singles = [self._read_with(rows[slot : slot + 1], key) for slot, key in enumerate(self.keys_of(rows))]
        return join_batches(singles, np.arange(len(rows)), self.padding)

    def _read_with(self, rows: Rows, key: int) -> Batch:
        given = self.sources[0].read(rows)
        seed_host(key, self.function)
        batch = self._batch_function(given, len(rows))
        found = count_rows(batch, len(rows)) if self._count_rows is None else self._count_rows(unmarked(batch))
        if found != len(rows):
            raise FunctionError(f"The batched function made {found} rows of {len(rows)}. Use filtered.spec instead.")
        return batch

    samples = BatchDataset.samples


def _in_new_containers(sample: Sample) -> Sample:
    """Functions often edit a dict or a list, which may be the one that a user's dataset keeps."""
    parts = None if is_plain_list(sample) else children(sample)
    if parts is None:
        return copy.copy(sample) if type(sample) is list else sample
    return rebuild(sample, {key: _in_new_containers(part) for key, part in parts.items()})
