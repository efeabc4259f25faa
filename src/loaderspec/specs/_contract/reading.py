"""Turning rows into a batch, wherever that runs: inline, on a thread, in a worker or beneath a view."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loaderspec._errors import DataError, FunctionError, NotTheRowsFaultError, RemoteError
from loaderspec.specs._batch import Batch, Sample, rows_if_clear
from loaderspec.specs._contract.borrowing import borrowed_generators, mark_of_host
from loaderspec.specs._contract.collating import Collator
from loaderspec.specs._contract.dataset import Collate, Dataset
from loaderspec.specs._contract.faults import RowFault, UnreadableRowError
from loaderspec.specs._contract.own_dataset import OwnDataset, name_row
from loaderspec.specs._contract.seeding import OwnGenerators, seed_host
from loaderspec.specs._contract.traits import plan_of
from loaderspec.specs._order import Rows, StandIns, make_key, uniform

_REPLACEMENT_TRIES = 32


@dataclass
class Step:
    """One rank's part of the global batch that covers positions `start` to `stop` of `epoch`."""

    seed: int
    epoch: int
    start: int
    stop: int
    # This rank's first slot in the global batch, and its number of real rows. With none, `rows` are filler.
    first: int
    count: int
    rows: Rows | None = None
    is_last: bool = False
    # Why each replaced row could not be read, by its index.
    bad_rows: dict[int, str] = field(default_factory=dict)
    # See `Collator.has_reshaped`.
    is_reshaped: bool = False
    # Where a stream would resume after this step.
    stream_state: Any = None
    # When each microbatch is made on its own: a step for each of this rank's.
    microbatches: list["Step"] = field(default_factory=list)
    # If a trainer has asked for them: this rank's terms of the checksums of the rows' numbers and of their values.
    checksums: tuple[int, int | None] | None = None

    @property
    def slots(self) -> np.ndarray:
        """Where in the global batch each of this rank's real rows is."""
        return np.concatenate([np.arange(own.first, own.first + own.count) for own in self.microbatches or [self]])

    @property
    def indices(self) -> np.ndarray | None:
        """The number of each of this rank's real rows, or None in a stream."""
        parts = [own.rows.indices[: own.count] for own in self.microbatches or [self] if own.rows is not None]
        return np.concatenate(parts) if parts else None

    def key(self, purpose: str) -> int:
        """Returns a key for this step on this rank."""
        return make_key(purpose, self.seed, self.epoch, self.start + self.first)


class Reader:
    """A dataset with a spec's `collate_fn`. It reads whole batches unless that function was replaced."""

    def __init__(self, dataset: Dataset, collate_fn: Collate | None) -> None:
        self.dataset, self.collate_fn = dataset, collate_fn or dataset.collate_fn
        self.keeps_collate = self.collate_fn == dataset.collate_fn
        self.batched = dataset.reads_batches and self.keeps_collate
        self.collator = Collator(self.collate_fn, dataset.padding)

    @property
    def thread_safe(self) -> bool:
        return self.batched and self.dataset.allows_threads and not self.dataset.runs_user_code

    @property
    def seeds_generators(self) -> bool:
        """Whether a read that is not `thread_safe` sets the global generators."""
        return not isinstance(self.dataset, OwnDataset) or self.collate_fn is not None or self.dataset.seeds_generators

    def fetch(self, rows: Rows) -> Batch | list[Sample]:
        """Returns a whole batch if `batched`, or else the samples to collate."""
        return self.dataset.read(rows) if self.batched else self.dataset.to_collate(rows, self.collate_fn)

    def read(self, rows: Rows) -> Batch:
        """Returns a whole batch for a view. A view knows of no step, so the first row seeds the `collate_fn`."""
        fetched = self.fetch(rows)
        if self.batched:
            return fetched
        seed_host(int(rows.keys[0]), self.collate_fn)
        try:
            return self.collate(fetched, rows)
        except (DataError, MemoryError):
            raise
        except Exception as error:
            # Above a view, any other error would be taken for a row's.
            raise FunctionError(f"The collate_fn raised {type(error).__name__}: {error}") from error

    def collate(self, fetched: Any, rows: Rows) -> Batch:
        is_finished = isinstance(self.dataset, OwnDataset) and self.dataset.makes_batches
        pick = (lambda slots: self.fetch(rows[np.array(slots)])) if is_finished else None
        batch = self.collator(fetched, len(rows), pick)
        is_tuple = self.collate_fn is None and self.dataset.keeps_tuples and type(fetched[0]) is tuple
        return tuple(batch) if is_tuple else batch


class StepReader:
    """Reads a step's rows, and names or replaces those that cannot be read."""

    def __init__(self, reader: Reader, replace_bad_rows: bool = False, stand_ins: StandIns | None = None) -> None:
        self.reader, self.replace_bad_rows, self.stand_ins = reader, replace_bad_rows, stand_ins
        self._own_generators = OwnGenerators()

    def begin_pass(self) -> None:
        """Forgets what it knew of the dataset, which may have changed since the last pass."""
        self.reader.dataset.begin_pass()
        self._own_generators = OwnGenerators()

    def __call__(self, step: Step) -> tuple[Step, Batch]:
        if self.reader.thread_safe:
            return step, self._fetch(step)
        with borrowed_generators() if self.reader.seeds_generators else nullcontext():
            return step, self._own_generators.run(self._fetch if self.reader.batched else self._collated, step)

    def watched(self, step: Step) -> tuple[Step, Batch]:
        """Reads a step on this thread, and refuses the two slips of an extension that would otherwise go unseen."""
        dataset, before = self.reader.dataset, mark_of_host()
        is_unseeded = self.reader.batched and not dataset.runs_user_code
        batch = self._fetch(step) if is_unseeded else self(step)[1]
        if is_unseeded and mark_of_host() != before:
            raise DataError(
                f"The read of {dataset} draws from a global generator, so its rows would differ from run to run. Draw "
                "from each row's key, as in numpy.random.default_rng(key) for key in rows.keys."
            )
        assert step.rows is not None
        is_countable = self.reader.batched and dataset.traits.count_rows is None
        if is_countable and (found := rows_if_clear(batch, len(step.rows))) not in (None, len(step.rows)):
            raise DataError(
                f"The read of {dataset} gave {found} rows for {len(step.rows)}. Give one for each of rows.indices, or "
                "declare Traits(count_rows=...) if they are not along the first axis."
            )
        return step, batch

    def _collated(self, step: Step) -> Batch:
        samples = self._fetch(step)
        assert step.rows is not None
        if self.reader.collate_fn is not None:
            seed_host(step.key("collate"), self.reader.collate_fn)
        batch = self.reader.collate(samples, step.rows)
        step.is_reshaped = self.reader.collator.has_reshaped(samples, batch, len(step.rows))
        return batch

    def many(self, steps: list[Step]) -> Iterator[tuple[Step, Batch]]:
        """Reads several steps at once, which only a `thread_safe` reader can. Batches may be `Deferred`."""
        try:
            return zip(steps, self.reader.dataset.read_many([step.rows for step in steps if step.rows is not None]))
        except RemoteError:
            raise
        except Exception:
            # Reading step by step raises the same error again, in its turn, and names its row.
            return map(self, steps)

    def _fetch(self, step: Step) -> Batch | list[Sample]:
        assert step.rows is not None
        try:
            return self.reader.fetch(step.rows)
        except (MemoryError, NotTheRowsFaultError):
            raise
        except Exception:
            if isinstance(self.reader.dataset, OwnDataset) and not self.replace_bad_rows:
                raise
            # Reading one row at a time shows which are at fault.
            indices = [self._readable(step, step.rows[slot : slot + 1]) for slot in range(len(step.rows))]
            if not step.bad_rows:
                raise
        step.rows = Rows(np.array(indices), step.rows.keys)
        return self.reader.fetch(step.rows)

    def _readable(self, step: Step, row: Rows) -> int:
        """Returns the index of `row` if it can be read, or else that of a replacement which its key picks."""
        index = original = int(row.indices[0])
        for attempt in range(_REPLACEMENT_TRIES):
            try:
                self.reader.fetch(Rows(np.array([index]), row.keys))
                return index
            except Exception as error:
                fault = RowFault(name_row(self.reader.dataset, index), error)
                if not self.replace_bad_rows:
                    raise fault.error() from error
                fault.raise_unless_the_rows_own()
                step.bad_rows.setdefault(original, str(fault))
            chance = float(uniform(row.keys ^ make_key("replacement"), attempt)[0])
            index = plan_of(self.reader.dataset).replacement(original, chance, step.stop - step.start)
            if self.stand_ins is not None and self.stand_ins.are_excluded(np.array([index]))[0]:
                index = self.stand_ins.of(index, int(row.keys[0]), step.stop - step.start)
        raise UnreadableRowError(
            f"{step.bad_rows[original]} Nor could {_REPLACEMENT_TRIES - 1} others that may take its place. "
            f"{fault.remedy}."
        )
