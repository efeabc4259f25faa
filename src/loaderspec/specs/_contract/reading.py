"""Turning one step's rows into a batch, wherever that runs: inline, on a thread or in a worker."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import default_collate

from loaderspec._errors import DataError
from loaderspec.specs._contract.dataset import BatchDataset
from loaderspec.specs._contract.seeding import borrowed_generators, seed_host
from loaderspec.specs._contract.spec import DataloaderSpec
from loaderspec.specs._order.base import Rows
from loaderspec.specs._order.hashing import below, make_key

_REPLACEMENT_TRIES = 32
_POLICY = "Repair the data, or set max_bad_rows to replace such rows in training."


class UnreadableRowError(DataError):
    """A row could not be read."""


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
    # Where a stream would resume after this step.
    stream_state: Any = None

    def key(self, purpose: str) -> int:
        """A key for this step on this rank."""
        return make_key(purpose, self.seed, self.epoch, self.start + self.first)


class Reader:
    def __init__(self, spec: DataloaderSpec, replace_bad_rows: bool = False) -> None:
        self.dataset = spec.dataset
        self.collate_fn = spec.collate_fn or default_collate
        self.replace_bad_rows = replace_bad_rows
        self.built_in = isinstance(spec.dataset, BatchDataset)
        self.batched = self.built_in and spec.collate_fn in (None, spec.dataset.collate_fn)

    @property
    def thread_safe(self) -> bool:
        return self.batched and not self.dataset.runs_user_code

    def __call__(self, step: Step) -> tuple[Step, Any]:
        if self.thread_safe:
            return step, self._read(step)
        with borrowed_generators():
            return step, self._read(step)

    def many(self, steps: list[Step]) -> Iterator[tuple[Step, Any]]:
        """Several steps of a `thread_safe` reader, in one read if the dataset can. Batches may be `Deferred`."""
        if hasattr(self.dataset, "read_many"):
            # Step by step, the same error comes again, in its turn and with its row.
            with suppress(Exception):
                return zip(steps, self.dataset.read_many([step.rows for step in steps]))
        return map(self, steps)

    def _read(self, step: Step) -> Any:
        assert step.rows is not None
        try:
            fetched = self.fetch(step.rows)
        except MemoryError:
            raise
        except Exception as error:
            if isinstance(error, UnreadableRowError) and not self.built_in and not self.replace_bad_rows:
                raise
            rows = self._mend(step, step.rows)
            if not step.bad_rows:
                raise
            step.rows, fetched = rows, self.fetch(rows)
        return self.collate(fetched, step.key("collate"))

    def fetch(self, rows: Rows) -> Any:
        """A whole batch if `batched`, else the samples to collate."""
        return self.dataset.read(rows) if self.batched else self.samples(rows)

    def collate(self, fetched: Any, key: int) -> Any:
        if self.batched:
            return fetched
        seed_host(key)
        return self.collate_fn(fetched)

    def samples(self, rows: Rows) -> list[Any]:
        if self.built_in:
            return self.dataset.samples(rows)
        samples = []
        for index, key in zip(rows.indices.tolist(), rows.keys.tolist()):
            seed_host(key)
            try:
                samples.append(self.dataset[index])
            except Exception as error:
                raise UnreadableRowError(f"{self._describe(index, error)} {_POLICY}") from error
        return samples

    def _mend(self, step: Step, rows: Rows) -> Rows:
        """Find the rows at fault by reading one at a time, and replace each by one that its key picks."""
        mended = Rows(rows.indices.copy(), rows.positions, rows.epoch_key)
        for slot in range(len(rows)):
            row = mended[slot : slot + 1]
            for attempt in range(_REPLACEMENT_TRIES):
                try:
                    self.fetch(row)
                    break
                except Exception as error:
                    cause = error
                    while isinstance(cause, UnreadableRowError) and isinstance(cause.__cause__, Exception):
                        cause = cause.__cause__
                    fault = self._describe(int(row.indices[0]), cause)
                    if not self.replace_bad_rows:
                        raise UnreadableRowError(f"{fault} {_POLICY}") from cause
                    if attempt == 0:
                        step.bad_rows[int(row.indices[0])] = fault
                    row.indices[:] = below(row.keys ^ make_key("replacement"), attempt, len(self.dataset))
            else:
                raise UnreadableRowError(f"{fault} Nor could {_REPLACEMENT_TRIES - 1} others. Repair the data.")
        return mended

    def _describe(self, index: int, error: Exception) -> str:
        place = locate(self.dataset, index)
        cause = str(error) if isinstance(error, DataError) else f"{type(error).__name__}: {error}"
        return f"Row {index}{f' ({place})' if place else ''} could not be read: {cause.rstrip('.')}."


def locate(dataset: Any, index: int) -> str | None:
    if callable(getattr(dataset, "locate", None)):
        return dataset.locate(index)
    # torchvision's folder datasets list (path, label) pairs.
    if hasattr(dataset, "root") and isinstance(getattr(dataset, "samples", None), list):
        return str(dataset.samples[index][0])
    return None
