"""Dealing whole microbatches to ranks, and making each on its own, so that none depends on which rank has it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby, islice
from typing import NamedTuple

from loaderspec.specs._batch import Batch
from loaderspec.specs._contract import Step, StepReader, finish


class Microbatches(list[Batch]):
    """A rank's batch, as one batch for each of its step's `microbatches`."""


def microbatches_of(count: int, rank: int, world_size: int) -> range:
    """Returns which of `count` microbatches a rank takes. Doubling the ranks cuts each share in two."""
    return range(-(-count * rank // world_size), -(-count * (rank + 1) // world_size))


class Dealing(NamedTuple):
    """How ranks take whole microbatches: each a stretch of the batch, or, as FSDP needs, one each in turn."""

    microbatch_size: int
    in_turn: bool = False

    def indices(self, count: int, rank: int, world_size: int) -> range:
        """Returns a rank's among `count` microbatches. Those from `count` on are filler, so that no rank idles."""
        if self.in_turn:
            return range(rank, count + -count % world_size, world_size)
        return microbatches_of(count, rank, world_size) or range(count, count + 1)


def bundled(microbatches: Iterable[Step]) -> Iterator[Step]:
    """Yields one step for all the microbatches of each global batch."""
    for _, group in groupby(microbatches, lambda step: step.start):
        yield _bundle(list(group))


def _bundle(microbatches: list[Step]) -> Step:
    return replace(
        microbatches[-1],
        first=microbatches[0].first,
        count=sum(step.count for step in microbatches),
        rows=None,
        bad_rows={index: fault for step in microbatches for index, fault in step.bad_rows.items()},
        is_reshaped=any(step.is_reshaped for step in microbatches),
        microbatches=microbatches,
    )


class MicrobatchReader:
    """Reads each microbatch of a bundled step by itself, and gives them together as `Microbatches`."""

    def __init__(self, read: StepReader) -> None:
        self._read = read

    def __call__(self, step: Step) -> tuple[Step, Batch]:
        return self._gathered(map(self._read, step.microbatches))

    def many(self, steps: list[Step]) -> Iterator[tuple[Step, Batch]]:
        read = self._read.many([microbatch for step in steps for microbatch in step.microbatches])
        return (self._gathered(islice(read, len(step.microbatches))) for step in steps)

    @staticmethod
    def _gathered(read: Iterable[tuple[Step, Batch]]) -> tuple[Step, Batch]:
        steps, batches = zip(*read)
        return _bundle(list(steps)), Microbatches(map(finish, batches))
