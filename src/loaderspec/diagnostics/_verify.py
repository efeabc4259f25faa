"""Replaying a pipeline across topologies, to prove that it keeps the promises."""

import json
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from loaderspec._errors import DataError, check_count, warn
from loaderspec.diagnostics._comparing import Difference, differing_field, first_difference, missing_row
from loaderspec.specs import DataloaderSpec, Loader
from loaderspec.specs._batch import (
    copied,
    count_rows,
    is_not_by_row,
    leaves,
    marked,
    row_lists_of,
    rows_if_clear,
    slice_rows,
    unmarked,
)
from loaderspec.specs._contract import Step, Stream, borrowed_generators, reader_of, seed_host, traits_of
from loaderspec.specs._order import Rows
from loaderspec.specs._runtime import cursor_of
from loaderspec.specs._steering import AT_THE_START

Batches = dict[int, tuple[Step, Any]]
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


class VerificationError(DataError, AssertionError):
    """A pipeline gave different rows where it should have given the same."""


def verify(
    spec: DataloaderSpec | Callable[[], DataloaderSpec],
    global_batch_size: int,
    *,
    seed: int | None = None,
    steps: int = 4,
    world_sizes: Sequence[int] = (2, 3),
    worker_counts: Sequence[int] = (1, 2),
    **loader_options: Any,
) -> list[str]:
    """Checks that a spec's batches do not depend on ranks, workers, a resume or microbatching.

    Args:
        spec: The spec, or a function that makes it. A function also shows whether a second spec is the same.
        global_batch_size, seed, loader_options: These are passed to each `Loader`.
        steps: How many steps to read from the start. The two around the end of the first epoch are read too.
        world_sizes, worker_counts: The numbers of ranks and of workers to compare with one plain process.

    Returns:
        A few words for each check that was made.

    Raises:
        AssertionError: Names the first step, row and field that differ, and the likely cause.
    """
    make = (lambda: spec) if isinstance(spec, DataloaderSpec) else spec
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Replaying")
        replay = _Replay(make(), global_batch_size, check_count("steps", steps), {"seed": seed, **loader_options})
        return list(replay.check_all(make, world_sizes, worker_counts))


class _Replay:
    def __init__(self, spec: DataloaderSpec, size: int, steps: int, options: dict[str, Any]) -> None:
        self.spec, self.size, self.steps, self.options = spec, size, steps, options
        self.states: dict[int, Any] = {}
        self.expected = self.read(spec)

    def read(self, spec: DataloaderSpec, resume_after: int | None = None, **options: Any) -> Batches:
        batches = {}
        with Loader(spec, self.size, **{"rank": 0, "world_size": 1, **self.options, **options}) as loader:
            cursor = cursor_of(loader)
            # Nothing changes the dataset between these passes, so workers need not start anew for each.
            cursor.persistent_workers = True
            cursor.set_clock(AT_THE_START)
            start, last = 0, None if cursor.is_stream else len(loader) - 1
            if resume_after is not None:
                loader.load_state_dict(json.loads(json.dumps(self.states[resume_after])))
                start = resume_after + 1
            count = min(self.steps, self.steps if last is None else last)
            for number, batch in enumerate(islice(cursor.batches(), max(0, count - start)), start):
                batches[number] = cursor.step, copied(batch)
                self.states.setdefault(number, loader.state_dict())
            for epoch, step in [(0, last), (1, 0)] if last is not None else ():
                loader.seek(epoch, step)
                batch = copied(next(cursor.batches()))
                batches[(last or 0) + epoch] = cursor.step, batch
        return batches  # type: ignore[return-value]

    def check_all(
        self, make: Callable[[], Any], world_sizes: Sequence[int], worker_counts: Sequence[int]
    ) -> Iterator[str]:
        cause = "the spec is made differently each time, as by an unseeded split"
        self.compare("on a second run", self.read(make()), cause)
        yield "a second run"
        for count in worker_counts:
            cause = "rows depend on the worker or on worker_init_fn"
            self.compare(f"with {count} workers", self.read(self.spec, num_workers=count), cause)
            yield f"{count} worker{'s' * (count != 1)}"
        for after in list(self.states)[:1]:
            cause = "rows depend on those read before them"
            self.compare("after a resume", self.read(self.spec, resume_after=after), cause)
            yield "a resume"
        can_cut = all(
            rows_if_clear(batch) == step.count and not step.is_reshaped for step, batch in self.expected.values()
        )
        if can_cut and not (isinstance(self.spec.dataset, Stream) and self.spec.dataset.sharded):
            for world in world_sizes:
                ranks = [self.read(self.spec, rank=rank, world_size=world) for rank in range(world)]
                for number in self.expected:
                    for found in ranks:
                        cause = "a row depends on the others in its batch, or the code reads the rank"
                        self.compare(f"on {world} ranks", {number: found[number]}, cause)
                yield f"{world} ranks"
        else:
            warn("Other world sizes were not checked: these batches cannot be compared row by row.")
        if all(self.check_split(number, *expected) for number, expected in self.expected.items()):
            yield "microbatch splits"

    def compare(self, when: str, found: Batches, otherwise: str) -> None:
        for number, (step, batch) in found.items():
            whole, expected = self.expected[number]
            if step.count != whole.count:
                expected = slice_rows(expected, step.first, step.first + step.count, whole.count)
            if step.count and (difference := first_difference(expected, batch, rows_if_clear(expected))):
                cause = _likely_cause(self.spec, whole.rows, otherwise)
                raise self.error(
                    number, whole, difference._replace(slot=step.first + difference.slot), f"differs {when}", cause
                )

    def check_split(self, number: int, step: Step, batch: Any) -> bool:
        """Checks that the `split_fn` keeps each row once, and returns False if that cannot be checked."""
        own_counter, lists = traits_of(self.spec.dataset).count_rows, row_lists_of(batch)
        for name, leaf in leaves(batch) if own_counter is None else ():
            if is_not_by_row(leaf):
                fix = "Give the spec a split_fn, and its dataset a count_rows(batch) method"
                cause = f"the rows are not along its first axis. {fix}"
                raise self.error(number, step, Difference(0, name), "is as long as the batch only by chance", cause)
        if own_counter is None and (step.is_reshaped or rows_if_clear(batch) is None):
            warn(
                "Microbatch splits were not checked: the first axis of these batches is not their rows. To cut them, "
                "give the spec a split_fn, and its dataset a count_rows(batch) method."
            )
            return False

        def counter(part: Any) -> int:
            return count_rows(part) if own_counter is None else own_counter(unmarked(part))

        for pieces in sorted({1, min(2, step.count), min(3, step.count)}):
            given = copied(batch)
            parts = [marked(part, lists, any_length=True) for part in self.spec.split_fn(given, pieces)]
            if field := differing_field(batch, given):
                raise self.error(
                    number, step, Difference(0, field), "is changed by splitting", "split_fn edits its input"
                )
            counts = [counter(part) for part in parts]
            lost = missing_row(batch, parts) if rows_if_clear(batch) == counter(batch) else None
            if lost or sum(counts) != counter(batch):
                cause = f"split_fn turns {counter(batch)} rows into pieces of {counts}; each row must stay"
                raise self.error(
                    number, step, lost or Difference(0, "(all)"), f"is lost or repeated in {pieces} microbatches", cause
                )
        return True

    @staticmethod
    def error(number: int, step: Step, difference: Difference, what: str, cause: str) -> VerificationError:
        indices: Any = [] if step.rows is None else step.rows.indices[difference.slot :]
        row = f"row {difference.slot} of the batch" + (f" (dataset row {indices[0]})" if len(indices) else "")
        return VerificationError(f"At step {number}, {row}, field {difference.field!r} {what}. Likely cause: {cause}.")


def _likely_cause(spec: DataloaderSpec, rows: Rows | None, otherwise: str) -> str:
    """Runs each stage twice, and names the one that gives two results. If none does, returns `otherwise`."""
    if rows is None:
        return f"the stream owns a random generator or other state, or {otherwise}"
    reader = reader_of(spec.dataset, spec.collate_fn)

    def run(function: Any, given: Any, key: int) -> Any:
        seed_host(key)
        return copied(function(copied(given)))

    with borrowed_generators():
        given = reader.fetch(rows)
        if differing_field(copied(given), reader.fetch(rows)):
            fix = "Draw from random, numpy.random or torch, which are seeded for each row"
            return f"{_state_of('the dataset', spec.dataset)}. {fix}"
        for name, function in (
            ("collate_fn", None if reader.batched else reader.collate_fn or default_collate),
            ("prefetch_fn", spec.prefetch_fn),
        ):
            if function is None:
                continue
            result = run(function, given, 1)
            if any(differing_field(result, run(function, given, 1)) for _ in range(3)):
                return f"{_state_of(name, function)}. Make it a pure function of its argument"
            if any(differing_field(result, run(function, given, key << 32 | key)) for key in range(2, 6)):
                return f"{name} is random, and is seeded by step and rank, not by row. Move that into __getitem__"
            given = result
    return otherwise


def _state_of(name: str, holder: Any) -> str:
    owned = [key for key, value in getattr(holder, "__dict__", {}).items() if isinstance(value, _GENERATORS)]
    if owned:
        return f"{name} owns a random generator (RNG), .{owned[0]}"
    return f"{name} is stateful: it keeps state between calls, such as a counter or an RNG of its own"
