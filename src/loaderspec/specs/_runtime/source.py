"""Where a cursor's batches come from: an indexed dataset or a stream, behind one interface."""

import re
from collections.abc import Generator, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from loaderspec._errors import DataError, check_count
from loaderspec.specs._batch import Batch
from loaderspec.specs._contract import DataloaderSpec, Step, Traits
from loaderspec.specs._order import Course, Epochs, Mark, Numbering, OrderName, OrderRequest
from loaderspec.specs._runtime.excluding import Exclusions
from loaderspec.specs._runtime.microbatches import Dealing
from loaderspec.specs._runtime.ranks import share_of
from loaderspec.specs._steering import Clock, Planner, StreamPlanner

Batches = Generator[tuple[Step, Batch], None, None]


class Position(NamedTuple):
    epoch: int
    rows: int
    stream_state: Any = None
    # Whether the epoch's last batch has been handed out.
    done: bool = False


class Skips(NamedTuple):
    """The steps to leave out of a run, numbered from 0 and across epochs."""

    ranges: tuple[range, ...] = ()

    @classmethod
    def of(cls, steps: Iterable[int | str | range]) -> "Skips":
        if isinstance(steps, (int, str)):
            raise DataError(f"skip_steps must be a list, such as [{steps!r}].")
        ranges = []
        for item in steps:
            if isinstance(item, str):
                match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", item)
                if not match or int(match[2] or match[1]) < int(match[1]):
                    raise DataError(f'skip_steps: {item!r} is not a step, or a range such as "200-210".')
                item = range(int(match[1]), int(match[2] or match[1]) + 1)
            ranges.append(
                item if isinstance(item, range) else range(check_count("A skipped step", item, least=0), item + 1)
            )
        return cls(tuple(ranges))

    def has(self, numbering: Numbering, epoch: int, step: int) -> bool:
        """Returns whether an epoch's step is left out. One whose number is not known never is."""
        number = numbering.number(epoch, step) if self.ranges else None
        return number is not None and self.has_number(number)

    def has_number(self, number: int) -> bool:
        return any(number in skipped for skipped in self.ranges)


class Settings(NamedTuple):
    """A Loader's options with the seed and the rank worked out."""

    seed: int
    batch_size: int
    each_once: bool
    rank: int
    world_size: int
    # If set, ranks take whole microbatches, and a batch is `Microbatches`.
    dealing: Dealing | None
    num_workers: int
    prefetch_factor: int
    persistent_workers: bool
    filler_rows: int
    replace_bad_rows: bool
    pin_memory: bool
    skips: Skips
    excluded: Exclusions
    # What steps are counted from, and the number that a trainer cuts each epoch to.
    mark: Mark
    cut: int | None
    course: Course | None
    clock: Clock
    has_checksums: bool
    # In a replay, the run's own number of ranks, each of whose shares one rank now takes whole.
    replayed_ranks: int | None
    earlier_plan: str | None
    # False when the caller chose another rank than its own, as one process that plays several does.
    ranks_are_live: bool

    def order_request(self, spec: DataloaderSpec) -> OrderRequest:
        return OrderRequest(self.seed, spec.shuffle, self.batch_size, spec.drop_last, self.each_once)

    def slots(self, rows: int) -> list[tuple[int, int]]:
        """Returns the stretches of a global batch that this rank reads one by one. Filler's stretch is empty."""
        if self.dealing is None and self.replayed_ranks:
            ranks = share_of(self.replayed_ranks, self.rank, self.world_size)
            first, last = (share_of(rows, rank, self.replayed_ranks)[0] for rank in ranks)
            return [(min(first, rows), min(last, rows))]
        if self.dealing is None:
            return [share_of(rows, self.rank, self.world_size)]
        size = self.dealing.microbatch_size
        own = self.dealing.indices(-(-rows // size), self.rank, self.world_size)
        return [(min(rows, at * size), min(rows, (at + 1) * size)) for at in own]


class Source(Protocol):
    """One rank's batches of a spec, under one set of settings."""

    spec: DataloaderSpec
    settings: Settings
    numbering: Numbering

    @property
    def planner(self) -> Planner | StreamPlanner | None:
        """What lays out its course. A stream that is no mixture has none."""

    @property
    def names(self) -> Sequence[str] | None:
        """The names of its sources, or None if it is no mixture."""

    @property
    def epochs(self) -> Epochs | None:
        """How draws fall into epochs, or None for a stream."""

    @property
    def name(self) -> OrderName: ...

    @property
    def traits(self) -> Traits: ...

    @property
    def size(self) -> int | None:
        """The number of rows in the dataset, or None for a stream without a length."""

    @property
    def steps(self) -> int | None:
        """The number of steps in a whole epoch, or None for a stream without a length."""

    @property
    def is_outgrown(self) -> bool:
        """Whether the dataset's length is no longer the one that the order was made for."""

    @property
    def is_used_up(self) -> bool:
        """Whether a batch that has been read cannot be read again."""

    def course_in(self, epoch: int) -> Course | None:
        """Returns the course of a mixture or of a run that has been steered, or else None."""

    def sources_of(self, step: Step) -> np.ndarray:
        """Returns the place in `names` of the source of each of a step's real rows on this rank."""

    def checksums_of(self, step: Step, batch: Batch) -> tuple[int, int | None]:
        """Returns this rank's terms of the checksums of a step's row numbers and, if those can be known, its values."""

    def passes_by(self, position: Position) -> dict[int, float]:
        """Returns how often each of a mixture's sources has been gone through, by its place, where that is known."""

    def drawn_by(self, position: Position) -> int:
        """Returns how many rows were read to reach a position, with those that wait in a shuffle buffer."""

    def batches(self, position: Position) -> Batches:
        """Yields each step and its batch, from a position to the end of its epoch."""

    def probe(self) -> tuple[Step, Batch]:
        """Returns a batch to take the schema from, read aside from any pass."""

    def close(self) -> None:
        """Frees threads and workers."""
