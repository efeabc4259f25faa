"""Rows of other datasets, renumbered: the base of every operation on specs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from loaderspec._errors import DataError
from loaderspec.specs._batch import Batch, Documents, Sample, join_batches, offsets_of
from loaderspec.specs._contract.collating import Collator
from loaderspec.specs._contract.dataset import Dataset, Fetch
from loaderspec.specs._contract.fingerprint import CHOICE_OF_ROWS, digest, source_fingerprints
from loaderspec.specs._contract.own_arrays import OwnArrays, layout_of
from loaderspec.specs._contract.own_dataset import OwnDataset
from loaderspec.specs._contract.reading import Reader
from loaderspec.specs._contract.seeding import seed_host
from loaderspec.specs._contract.traits import Traits, check_agree, merged, plan_of
from loaderspec.specs._order import Plan, Rows, concatenated, group_by, part_of

_DEEPEST_NESTING = 32


class View(Dataset):
    """The rows of `sources`, end to end; or of those, the ones that `kept` lists in ascending order.

    It reads, locates and fingerprints its sources, and has all their traits. So a subclass only chooses rows, changes
    the `plan`, or transforms what is read. A row's key passes down untouched.
    """

    # Whether it is a part of a `split`, and so promises rows that the other parts lack.
    is_split = False

    def __init__(self, sources: Sequence[Reader], kept: np.ndarray | None = None) -> None:
        self.sources, self.kept = list(sources), kept
        self.depth: int = 1 + max(source.dataset.depth if isinstance(source.dataset, View) else 0 for source in sources)
        if self.depth > _DEEPEST_NESTING:
            raise DataError(f"Specs are nested more than {_DEEPEST_NESTING} deep. Join them in one step, as a list.")
        self.bounds = offsets_of(np.array([len(source.dataset) for source in sources]))
        traits = [source.dataset.traits for source in sources]
        check_agree(traits)
        self.padding = merged(traits).padding
        self.collate_fn = sources[0].collate_fn
        self.most_threads = max(source.dataset.most_threads for source in sources)
        self.rows_read_together = sources[0].dataset.rows_read_together if len(sources) == 1 else None
        # Only a user's collate_fn knows how to pad that user's samples, so it must see all of a batch's.
        self._collates_samples = not _give_like_batches(sources) and all(
            source.collate_fn == self.collate_fn for source in sources
        )
        self.reads_batches = not self._collates_samples

    def __repr__(self) -> str:
        if type(self) is not View:
            return super().__repr__()
        return f"<Part: {len(self):,} rows of {', '.join(repr(source.dataset) for source in self.sources)}>"

    def __len__(self) -> int:
        return int(self.bounds[-1]) if self.kept is None else len(self.kept)

    @property
    def runs_user_code(self) -> bool:
        return self._collates_samples or not all(source.thread_safe for source in self.sources)

    @property
    def is_random(self) -> bool:
        return any(source.dataset.is_random for source in self.sources)

    @property
    def traits(self) -> Traits:
        inherited = merged([source.dataset.traits for source in self.sources])
        return replace(inherited, plan=self.plan, values_of=self._values_of)

    def plan(self) -> Plan:
        plans = [plan_of(source.dataset) for source in self.sources]
        plan = plans[0] if len(plans) == 1 else concatenated(plans)
        return plan if self.kept is None else plan.among(self.kept)

    @property
    def is_fetched(self) -> bool:
        return any(source.dataset.is_fetched for source in self.sources)

    def fetches(self, indices: np.ndarray) -> Iterable[Fetch]:
        rows = self._source_rows(indices)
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

    def _values_of(self, name: str) -> np.ndarray | None:
        parts = []
        for source in self.sources:
            values_of = source.dataset.traits.values_of
            if values_of is None or (found := values_of(name)) is None:
                return None
            parts.append(found)
        values = np.concatenate(parts)
        return values if self.kept is None else values[self.kept]

    def source_records(self) -> np.ndarray | None:
        each = [source.dataset.source_records() for source in self.sources]
        if all(records is None for records in each):
            return None
        # No source has more records than rows, so its first row's number keeps them apart from the others'.
        spans = zip(each, self.bounds, self.bounds[1:])
        joined = np.concatenate([np.arange(start, stop) if own is None else start + own for own, start, stop in spans])
        return np.unique(joined[self._source_rows(np.arange(len(self)))], return_inverse=True)[1]

    def _by_source(self, rows: Rows) -> list[tuple[Reader, np.ndarray | slice, Rows]]:
        """Each source that has some of the rows, their slots, and the rows as that source knows them."""
        rows = rows if self.kept is None else rows.renumbered(self._source_rows)
        if len(self.sources) == 1:
            return [(self.sources[0], slice(None), rows)]
        return [(self.sources[source], slots, own) for source, slots, own in rows.by_part(self.bounds)]

    def _source_rows(self, indices: Any) -> Any:
        return indices if self.kept is None else self.kept[indices]

    def rows_beneath(self, indices: np.ndarray | None) -> np.ndarray | None:
        """The sources' rows, numbered end to end, that these rows are made of. None stands for all."""
        if indices is None:
            return None if self.kept is None else self._source_rows(np.arange(len(self)))
        return self._source_rows(indices)

    @cached_property
    def _collator(self) -> Collator:
        return Collator(self.collate_fn, self.padding)

    def read(self, rows: Rows) -> Batch:
        if self._collates_samples:
            seed_host(int(rows.keys[0]), self.collate_fn)
            return self._collator(list(self.samples(rows)), len(rows))
        parts = self._by_source(rows)
        batches = [source.read(own) for source, _, own in parts]
        if len(batches) == 1:
            return batches[0]
        return join_batches(batches, np.concatenate([slots for _, slots, _ in parts]).argsort(), self.padding)

    def read_many(self, batches: Sequence[Rows]) -> Sequence[Batch]:
        if len(self.sources) > 1 or self.runs_user_code:
            return super().read_many(batches)
        return self.sources[0].dataset.read_many([own for rows in batches for _, _, own in self._by_source(rows)])

    def samples(self, rows: Rows) -> Iterable[Sample]:
        owners, each = np.empty(len(rows), np.int64), []
        for owner, (source, slots, own) in enumerate(self._by_source(rows)):
            owners[slots] = owner
            each.append(iter(source.dataset.samples(own)))
        return (next(each[owner]) for owner in owners.tolist())

    def documents(self, rows: Rows) -> Documents:
        parts = self._by_source(rows)
        each = [source.dataset.documents(own) for source, _, own in parts]
        if len(each) == 1:
            return each[0]
        return Documents.joined(each).take(np.concatenate([slots for _, slots, _ in parts]).argsort())

    def locate(self, index: int) -> str | None:
        index = int(self._source_rows(index))
        source = int(part_of(self.bounds, index))
        row = index - int(self.bounds[source])
        place = self.sources[source].dataset.locate(row)
        if len(self.sources) > 1:
            return f"source {source}: {place or f'row {row}'}"
        return place or (None if self.kept is None else f"row {row} of the source")

    def fingerprint(self) -> dict[str, Any]:
        datasets = [source.dataset for source in self.sources]
        given = [dataset.dataset if isinstance(dataset, OwnDataset) else dataset for dataset in datasets]
        facts = source_fingerprints(given)
        return facts if self.kept is None else {**facts, CHOICE_OF_ROWS: digest(self.kept)}


def _give_like_batches(sources: Sequence[Reader]) -> bool:
    """A user's arrays may differ from the others in dtype, which torch's collation widens and joining refuses."""
    first, *others = (isinstance(item.dataset, OwnArrays) and layout_of(item.dataset.dataset) for item in sources)
    return all(source.batched for source in sources) and all(other == first for other in others)
