"""Datasets that are made of other datasets: the bases of every operation on specs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from loaderspec._errors import DataError
from loaderspec.specs._batch import (
    Batch,
    Documents,
    PadCollate,
    PaddedFields,
    Sample,
    collate_ragged,
    join_batches,
    offsets_of,
)
from loaderspec.specs._contract.dataset import Collate, Dataset, Fetch
from loaderspec.specs._contract.fingerprint import CHOICE_OF_ROWS, digest, source_fingerprints
from loaderspec.specs._contract.own_arrays import OwnArrays, layout_of
from loaderspec.specs._contract.own_dataset import OwnDataset
from loaderspec.specs._contract.reading import Reader
from loaderspec.specs._contract.traits import Traits, check_agree, merged, plan_of
from loaderspec.specs._order import Plan, Rows, concatenated, draw, group_by, make_key, part_of

_DEEPEST_NESTING = 32


class View(Dataset):
    """A dataset made of the rows of other datasets, which are numbered end to end.

    It has its sources' traits, order, fetching and fingerprints. `read` gives their batch, so a subclass overrides
    that to change it. An extension's sources get other keys than it does, so that its draws and theirs are unrelated.

    Args:
        sources: What `source_of` makes of each spec.
        kept: The only rows to have, as ascending row numbers.
    """

    # Whether it is a part of a `split`, and so promises rows that the other parts lack.
    is_split = False

    def __init__(self, sources: Sequence[Reader], kept: np.ndarray | None = None) -> None:
        self.sources, self.kept = list(sources), kept
        self.depth: int = 1 + max(source.dataset.depth if isinstance(source.dataset, View) else 0 for source in sources)
        if self.depth > _DEEPEST_NESTING:
            raise DataError(f"Specs are nested more than {_DEEPEST_NESTING} deep. Join them in one step, as a list.")
        self.bounds = offsets_of(np.array([len(source.dataset) for source in sources]))
        if self.is_extension and kept is not None:
            self.kept = kept = np.asarray(kept)
            if kept.dtype.kind not in "iu" or (np.diff(kept, prepend=-1, append=self.bounds[-1]) <= 0).any():
                raise DataError(f"kept must be ascending row numbers below {self.bounds[-1]}, not {kept!r:.60}.")
        check_agree([source.dataset.traits for source in sources], self.name_of)
        self.allows_threads = self.allows_threads and all(source.dataset.allows_threads for source in sources)
        self.keeps_tuples = all(source.dataset.keeps_tuples for source in sources)
        self.most_threads = max(source.dataset.most_threads for source in sources)

    def __len__(self) -> int:
        return int(self.bounds[-1]) if self.kept is None else len(self.kept)

    def read(self, rows: Rows) -> Batch:
        parts = self._by_source(rows)
        batches = [source.read(own) for source, _, own in parts]
        return batches[0] if len(batches) == 1 else join_batches(batches, _places_of(parts), self.padding)

    def source_samples(self, rows: Rows) -> Iterable[Sample]:
        """The rows one by one, each as its own source gives it."""
        owners, each = np.empty(len(rows), np.int64), []
        for owner, (source, slots, own) in enumerate(self._by_source(rows)):
            owners[slots] = owner
            each.append(iter(source.dataset.samples(own)))
        return (next(each[owner]) for owner in owners.tolist())

    def _by_source(self, rows: Rows) -> list[tuple[Reader, np.ndarray | slice, Rows]]:
        """Returns each source that has some of the rows, their slots, and the rows as that source numbers them."""
        rows = rows if self.kept is None else rows.renumbered(self._source_rows)
        if self.is_extension:
            rows = rows.renumbered(np.asarray)
            rows.keys = draw(rows.keys ^ np.uint64(make_key("view")), 0)
        if len(self.sources) == 1:
            return [(self.sources[0], slice(None), rows)]
        return [(self.sources[source], slots, own) for source, slots, own in rows.by_part(self.bounds)]

    def _source_rows(self, indices: Any) -> Any:
        return indices if self.kept is None else self.kept[indices]

    def rows_beneath(self, indices: np.ndarray | None) -> np.ndarray | None:
        """The sources' rows that these rows are made of. None stands for all rows, in the argument and the result."""
        return self.kept if indices is None else self._source_rows(indices)

    @cached_property
    def padding(self) -> PaddedFields:
        return PaddedFields.of_all([source.dataset.traits.padding for source in self.sources])

    @cached_property
    def collate_fn(self) -> Collate | None:
        """Its samples are rows of finished batches, which a user's own `collate_fn` has never seen."""
        first = self.sources[0].collate_fn
        if all(source.batched and source.collate_fn == first for source in self.sources):
            return first
        return PadCollate(self.padding) if self.padding.groups else collate_ragged

    @property
    def runs_user_code(self) -> bool:
        return not all(source.thread_safe for source in self.sources)

    @property
    def is_random(self) -> bool:
        return self.is_extension or any(source.dataset.is_random for source in self.sources)

    @property
    def traits(self) -> Traits:
        return replace(merged([source.dataset.traits for source in self.sources]), plan=self.plan)

    def plan_of_sources(self) -> Plan:
        plans = [plan_of(source.dataset) for source in self.sources]
        return plans[0] if len(plans) == 1 else concatenated(plans)

    def plan(self) -> Plan:
        plan = self.plan_of_sources()
        return plan if self.kept is None else plan.among(self.kept)

    @property
    def is_fetched(self) -> bool:
        return any(source.dataset.is_fetched for source in self.sources)

    def fetches(self, indices: np.ndarray) -> Iterable[Fetch]:
        rows = self.rows_beneath(indices)
        assert rows is not None
        for source, slots in group_by(part_of(self.bounds, rows)):
            yield from self.sources[source].dataset.fetches(rows[slots] - self.bounds[source])

    def begin_pass(self) -> None:
        for source, rows in zip(self.sources, np.diff(self.bounds).tolist()):
            if len(source.dataset) != rows:
                raise DataError(
                    f"A dataset had {rows} rows when another spec was made of it, and now has {len(source.dataset)}. "
                    "Make that spec again after each change of length."
                )
            source.dataset.begin_pass()

    def source_records(self) -> np.ndarray | None:
        each = [source.dataset.source_records() for source in self.sources]
        if all(records is None for records in each):
            return None
        # No source has more records than rows, so its first row's number keeps them apart from the others'.
        spans = zip(each, self.bounds, self.bounds[1:])
        joined = np.concatenate([np.arange(start, stop) if own is None else start + own for own, start, stop in spans])
        return np.unique(joined[self._source_rows(np.arange(len(self)))], return_inverse=True)[1]

    def spans(self) -> tuple[np.ndarray, np.ndarray] | None:
        each = [source.dataset.spans() for source in self.sources]
        if all(spans is None for spans in each):
            return None
        joined, end = [], 0
        for spans, rows in zip(each, np.diff(self.bounds).tolist()):
            joined.append(end + np.stack((np.arange(rows), np.arange(rows) + 1) if spans is None else spans))
            end = int(joined[-1].max())
        starts, stops = np.concatenate(joined, axis=1)[:, self._source_rows(np.arange(len(self)))]
        return starts, stops

    def locate(self, index: int) -> str | None:
        index = int(self._source_rows(index))
        source = int(part_of(self.bounds, index))
        row = index - int(self.bounds[source])
        place = self.sources[source].dataset.locate(row)
        if len(self.sources) > 1:
            return f"source {self.name_of(source)}: {place or f'row {row}'}"
        return place or (None if self.kept is None else f"row {row} of the source")

    def name_of(self, source: int) -> str:
        return str(source)

    @property
    def given_datasets(self) -> list[Any]:
        """The sources' datasets as their specs had them, without the adapter that reads a user's."""
        return [item.dataset.dataset if isinstance(item.dataset, OwnDataset) else item.dataset for item in self.sources]

    def fingerprint(self) -> dict[str, Any]:
        facts = source_fingerprints(self.given_datasets)
        return facts if self.kept is None else {**facts, CHOICE_OF_ROWS: digest(self.kept)}


class Selection(View):
    """A view that chooses rows or their order, and changes none. So it is read in whatever way its sources are."""

    def __init__(self, sources: Sequence[Reader], kept: np.ndarray | None = None) -> None:
        super().__init__(sources, kept)
        self._shares_collate = all(source.collate_fn == sources[0].collate_fn for source in sources)
        self.rows_read_together = sources[0].dataset.rows_read_together if len(sources) == 1 else None

    def __repr__(self) -> str:
        if type(self) is not Selection:
            return super().__repr__()
        return f"<Part: {len(self):,} rows of {', '.join(repr(source.dataset) for source in self.sources)}>"

    @cached_property
    def collate_fn(self) -> Collate | None:
        needs_padding = self.padding.groups and not self._shares_collate and _give_like_batches(self.sources)
        return PadCollate(self.padding) if needs_padding else self.sources[0].collate_fn

    @property
    def reads_batches(self) -> bool:  # type: ignore[override]
        """Whether it is read by `read`. A user's `collate_fn` must see all of a batch's samples to pad them."""
        return _give_like_batches(self.sources) or not self._shares_collate

    def read_many(self, batches: Sequence[Rows]) -> Sequence[Batch]:
        if len(self.sources) > 1 or self.runs_user_code:
            return super().read_many(batches)
        return self.sources[0].dataset.read_many([own for rows in batches for _, _, own in self._by_source(rows)])

    def samples(self, rows: Rows) -> Iterable[Sample]:
        return self.source_samples(rows)

    def documents(self, rows: Rows) -> Documents:
        parts = self._by_source(rows)
        each = [source.dataset.documents(own) for source, _, own in parts]
        return each[0] if len(each) == 1 else Documents.joined(each).take(_places_of(parts))

    def read_runs(self, starts: np.ndarray, length: int) -> Batch | None:
        if len(self.sources) > 1 or not self.sources[0].batched:
            return None
        firsts = self._source_rows(starts)
        are_runs = self.kept is None or (self.kept[starts + length - 1] - firsts == length - 1).all()
        return self.sources[0].dataset.read_runs(firsts, length) if are_runs else None

    @property
    def traits(self) -> Traits:
        as_stored = partial(self._values_of, as_stored=True)
        return replace(super().traits, values_of=self._values_of, stored_values_of=as_stored, time=self._time)

    def _time(self) -> str | None:
        time = self.sources[0].dataset.traits.time if len(self.sources) == 1 else None
        return None if time is None else time()

    def _values_of(self, name: str, as_stored: bool = False) -> np.ndarray | None:
        parts = []
        for traits in (source.dataset.traits for source in self.sources):
            values_of = (traits.stored_values_of if as_stored else None) or traits.values_of
            if values_of is None or (found := values_of(name)) is None:
                return None
            parts.append(found)
        values = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return values if self.kept is None else values[self.kept]


def _places_of(parts: list[tuple[Reader, Any, Rows]]) -> np.ndarray:
    """Returns, for each slot of a batch, the place of its row among the parts' rows laid end to end."""
    return np.concatenate([slots for _, slots, _ in parts]).argsort()


def _give_like_batches(sources: Sequence[Reader]) -> bool:
    """Whether the sources' batches can be joined. Users' arrays may differ in dtype, which only collation widens."""
    first, *others = (isinstance(item.dataset, OwnArrays) and layout_of(item.dataset.dataset) for item in sources)
    return all(source.batched for source in sources) and all(other == first for other in others)
