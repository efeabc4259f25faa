"""Several specs drawn from by weight."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate

from loaderspec._errors import DataError, check_count
from loaderspec._formats.arrays import group_by
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch.joining import join_batches
from loaderspec.specs._contract.dataset import BatchDataset, order_of
from loaderspec.specs._contract.fingerprint import fingerprint_of
from loaderspec.specs._contract.reading import Reader, locate
from loaderspec.specs._order.base import Order, OrderRequest, Rows
from loaderspec.specs._order.quotas import Stage, assign
from loaderspec.specs._runtime.stream_rows import Stream

__all__ = ["spec"]


def spec(
    specs: Sequence[DataloaderSpec],
    *,
    weights: Sequence[float],
    stages: Sequence[Mapping[str, Any]] | None = None,
    num_samples: int | None = None,
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Batches whose rows come from `specs` in exact proportion. Each source goes through its own passes.

    Args:
        specs: Sources whose batches have the same fields. Their rows are numbered end to end.
        weights: One for each source; only their ratios matter.
        stages: Later weights, as `{"start": rows drawn since the run began, "weights": [...]}`, ascending.
        num_samples: Rows in an epoch. Defaults to all the sources' rows together.
        shuffle: False reads every source in its stored order; True leaves that to the source's own spec.
    """
    if isinstance(specs, DataloaderSpec) or not specs or not all(isinstance(item, DataloaderSpec) for item in specs):
        raise DataError("specs must be a list of one or more DataloaderSpecs.")
    schedule = _schedule([{"start": 0, "weights": weights}, *(stages or ())], len(specs))
    num_samples = None if num_samples is None else check_count("num_samples", num_samples)
    _check_ids_agree([item.dataset for item in specs])
    fields = {name: _common(specs, name) for name in ("prefetch_fn", "split_fn")}
    for name in "multiprocessing_context", "generator":
        fields[name] = next((getattr(item, name) for item in specs if getattr(item, name) is not None), None)
    if set_ups := [item.worker_init_fn for item in specs if item.worker_init_fn]:
        fields["worker_init_fn"] = partial(_call_all, set_ups)
    if any(isinstance(item.dataset, IterableDataset) for item in specs):
        if num_samples is not None:
            raise DataError("A mixture with a stream is endless. Leave out num_samples, and set max_duration.")
        stream = Stream(_MixedStream(specs, schedule, shuffle))
        return DataloaderSpec(stream, drop_last, shuffle, collate_fn=_common(specs, "collate_fn"), **fields)
    return _Mixture(specs, schedule, num_samples).as_spec(shuffle=shuffle, drop_last=drop_last, **fields)


def _schedule(stages: Sequence[Mapping[str, Any]], sources: int) -> list[Stage]:
    schedule: list[Stage] = []
    for stage in stages:
        if not isinstance(stage, Mapping) or set(stage) != {"start", "weights"}:
            raise DataError(f"A stage is {{start: rows, weights: [...]}}, not {stage!r}.")
        weights = stage["weights"]
        sound = np.ndim(weights) == 1 and np.asarray(weights).dtype.kind in "iuf"
        if not sound or len(weights) != sources or min(weights) < 0 or not 0 < sum(weights) < math.inf:
            raise DataError(f"weights must be {sources} finite numbers, none negative and not all 0, not {weights!r}.")
        start = check_count("A stage's start", stage["start"], least=schedule[-1].start + 1 if schedule else 0)
        schedule.append(Stage(start, tuple(map(float, weights))))
    return schedule


def _common(specs: Sequence[DataloaderSpec], name: str) -> Any:
    first = getattr(specs[0], name)
    if any(getattr(item, name) != first for item in specs):
        raise DataError(f"The sources have different {name}s, but a mixed batch can have one. Give all the same.")
    return first


def _check_ids_agree(datasets: Sequence[Any]) -> None:
    meanings: dict[str, str] = {}
    for dataset in datasets:
        stated = (
            {"tokenizer": getattr(dataset, "facts", {}).get("tokenizer")} if isinstance(dataset, BatchDataset) else {}
        )
        stated |= (
            {"features": dataset.model_options().get("features")}
            if hasattr(dataset, "count_loss_tokens") and isinstance(dataset, BatchDataset)
            else {}
        )
        for name, value in (stated | getattr(dataset, "learned", {})).items():
            meaning = json.dumps(value, default=lambda item: item.to_json())
            if value is not None and meanings.setdefault(name, meaning) != meaning:
                raise DataError(
                    f"The sources differ in {name}, so one id would mean two things. Give all the same {name}."
                )


def _share_counters(mixture: Any, datasets: Sequence[Any]) -> None:
    for name in "count_rows", "count_tokens", "count_loss_tokens":
        if counters := [getattr(dataset, name) for dataset in datasets if hasattr(dataset, name)]:
            setattr(mixture, name, counters[0])


def _fingerprint(specs: Sequence[DataloaderSpec], stages: list[Stage]) -> dict[str, Any]:
    return {**{f"source {index}": fingerprint_of(item.dataset) for index, item in enumerate(specs)}, "weights": stages}


def _call_all(functions: Sequence[Callable[[int], None]], worker_id: int) -> None:
    for function in functions:
        function(worker_id)


class _Mixture(BatchDataset):
    def __init__(self, specs: Sequence[DataloaderSpec], stages: list[Stage], num_samples: int | None) -> None:
        self.specs, self.stages, self.num_samples = list(specs), stages, num_samples
        self.readers = [Reader(item) for item in specs]
        sizes = [len(item.dataset) for item in specs]
        if 0 in sizes:
            raise DataError(f"Source {sizes.index(0)} of the mixture has no rows. Leave it out.")
        self.bounds = np.cumsum([0, *sizes])
        datasets = [item.dataset for item in specs]
        self.is_random = any(getattr(dataset, "is_random", True) for dataset in datasets)
        self.collate_fn = specs[0].collate_fn
        shares_collate = all(item.collate_fn == self.collate_fn for item in specs)
        # Only a user's collate knows how to pad that user's samples.
        self.by_sample = shares_collate and not all(reader.batched for reader in self.readers)
        self.pad_values = _agreed([getattr(dataset, "pad_values", {}) for dataset in datasets])
        self.learned = getattr(datasets[0], "learned", {})
        _share_counters(self, datasets)

    def __len__(self) -> int:
        return int(self.bounds[-1])

    @property
    def runs_user_code(self) -> bool:
        return not all(reader.thread_safe for reader in self.readers)

    def source_of(self, indices: Any) -> Any:
        return self.bounds.searchsorted(indices, "right") - 1

    def _by_source(self, rows: Rows) -> tuple[list[tuple[Reader, Rows]], np.ndarray]:
        """Each source's own rows, and the order that puts them back in their slots."""
        groups = group_by(self.source_of(rows.indices))
        parts = [
            (
                self.readers[source],
                Rows(rows.indices[slots] - self.bounds[source], rows.positions[slots], rows.epoch_key),
            )
            for source, slots in groups
        ]
        return parts, np.concatenate([slots for _, slots in groups]).argsort()

    def samples(self, rows: Rows) -> list[Any]:
        parts, order = self._by_source(rows)
        samples = [sample for reader, own in parts for sample in reader.samples(own)]
        return [samples[index] for index in order.tolist()]

    def read(self, rows: Rows) -> Any:
        if self.by_sample:
            return (self.collate_fn or default_collate)(self.samples(rows))
        parts, order = self._by_source(rows)
        batches = [reader.collate(reader.fetch(own), int(own.keys[0])) for reader, own in parts]
        return batches[0] if len(batches) == 1 else join_batches(batches, order, self.pad_values)

    def make_order(self, request: OrderRequest) -> Order:
        # Evaluation sees each row once, whatever the weights.
        return _MixtureOrder(self, request) if request.mode == "train" else Order(len(self), request)

    def fingerprint(self) -> dict[str, Any]:
        return {**_fingerprint(self.specs, self.stages), "num_samples": self.num_samples}

    def locate(self, index: int) -> str:
        source = int(self.source_of(index))
        row = index - int(self.bounds[source])
        return f"source {source}: {locate(self.specs[source].dataset, row) or f'row {row}'}"

    def decode(self, sample: Any) -> str | None:
        first = self.specs[0].dataset
        return first.decode(sample) if isinstance(first, BatchDataset) and hasattr(first, "decode") else None

    def model_options(self) -> dict[str, Any]:
        options: list[Any] = [getattr(item.dataset, "model_options", dict)() for item in self.specs]
        return {
            name: max(found.get(name) or 0 for found in options) if isinstance(value, int) else value
            for name, value in options[0].items()
        }


def _agreed(pad_values: list[dict[str, Any]]) -> dict[str, Any]:
    merged = {name: value for values in pad_values for name, value in values.items()}
    if any(merged[name] != value for values in pad_values for name, value in values.items()):
        raise DataError(f"The sources pad differently ({pad_values}). Give them one tokenizer.")
    return merged


class _MixtureOrder(Order):
    def __init__(self, mixture: _Mixture, request: OrderRequest) -> None:
        size = mixture.num_samples or len(mixture)
        # An epoch draws only what it hands out, so that drop_last costs no source a row.
        is_cut = request.drop_last and size > request.batch_size
        super().__init__(size - size % request.batch_size * is_cut, request)
        self.mixture = mixture
        self.sources = [
            order_of(item.dataset, _source_request(request, self.key("source", index), item))
            for index, item in enumerate(mixture.specs)
        ]

    @property
    def name(self) -> str:
        return f"mixture of {self.size} rows an epoch ({', '.join(order.name for order in self.sources)})"

    def rows_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        sources, rows = assign(epoch * self.size + positions, self.mixture.stages)
        for source, slots in group_by(sources):
            rows[slots] = self.mixture.bounds[source] + self.sources[source].rows_across_epochs(rows[slots])
        return rows


def _source_request(request: OrderRequest, seed: int, source: DataloaderSpec) -> OrderRequest:
    return OrderRequest(seed, request.shuffle and source.shuffle, batch_size=1, drop_last=False, mode="source")


class _MixedStream:
    """With a stream among its sources a mixture is a stream too, and an endless one."""

    is_endless = True

    def __init__(self, specs: Sequence[DataloaderSpec], stages: list[Stage], shuffle: bool) -> None:
        if any(getattr(item.dataset, "sharded", False) for item in specs):
            raise DataError("A sharded stream cannot be mixed: every rank must see the same rows. Pass it unsharded.")
        self.specs, self.stages, self.shuffle = specs, stages, shuffle
        _share_counters(self, [item.dataset for item in specs])

    def fingerprint(self) -> dict[str, Any]:
        return _fingerprint(self.specs, self.stages)

    def __iter__(self) -> Iterator[Any]:
        # The Loader has just seeded torch by its seed and the epoch.
        sources = [self._passes(item, int(torch.randint(2**62, ()))) for item in self.specs]
        turns = (assign(np.arange(start, start + 4096), self.stages)[0].tolist() for start in count(0, 4096))
        return (next(sources[source]) for turn in turns for source in turn)

    def _passes(self, item: DataloaderSpec, seed: int) -> Iterator[Any]:
        for epoch in count():
            rows: Any = item.dataset
            if not isinstance(rows, IterableDataset):
                order = Order(len(rows), OrderRequest(seed, self.shuffle and item.shuffle, 1, False))
                starts = range(0, order.size, 4096)
                blocks = (order.rows_at(epoch, np.arange(at, min(at + 4096, order.size))) for at in starts)
                rows = (item.dataset[index] for block in blocks for index in block.tolist())
            seen = 0
            for seen, row in enumerate(rows, 1):  # noqa: B007
                yield row
            if not seen:
                raise DataError(
                    "A source of the mixture is empty, or cannot start again. Pass a function that makes it."
                )
