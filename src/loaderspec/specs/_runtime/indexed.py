"""Where a Loader's batches come from."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from loaderspec._errors import DataError
from loaderspec.specs._contract.dataset import finish, order_of
from loaderspec.specs._contract.reading import Reader, Step
from loaderspec.specs._contract.spec import DataloaderSpec
from loaderspec.specs._order.base import Order, OrderRequest, Share
from loaderspec.specs._runtime.device import pin
from loaderspec.specs._runtime.ranks import share_of
from loaderspec.specs._runtime.skipping import Skips
from loaderspec.specs._runtime.threads import end_background_work, map_ahead, usable_cores
from loaderspec.specs._runtime.workers import Workers

Batches = Generator[tuple[Step, Any], None, None]

_ROWS_PLANNED_AT_ONCE = 8192
_STEPS_PLANNED_AT_ONCE = 256


class Position(NamedTuple):
    epoch: int
    rows: int
    stream_state: Any = None
    # Whether the epoch's last batch has been handed out.
    done: bool = False


class Settings(NamedTuple):
    """A Loader's options with the seed and the rank worked out."""

    request: OrderRequest
    rank: int
    world_size: int
    num_workers: int
    prefetch_factor: int
    filler_rows: int
    replace_bad_rows: bool
    pin_memory: bool
    skips: Skips
    # False when the caller chose another rank than its own, as one process that plays several does.
    ranks_are_live: bool


class IndexedSource:
    """Batches of a dataset that can be indexed."""

    def __init__(self, spec: DataloaderSpec, settings: Settings) -> None:
        self.spec, self.settings = spec, settings
        self.order: Order = order_of(spec.dataset, settings.request)
        self.reader = Reader(spec, settings.replace_bad_rows)
        self._workers: Workers | None = None
        if self.order.size == 0:
            raise DataError("The dataset has 0 rows, so there is no batch to load. Check its path and filters.")
        if self.order.steps == 0:
            raise DataError(
                f"The dataset has {self.order.size} rows, fewer than one global batch of "
                f"{settings.request.batch_size}, and drop_last leaves a short batch out. "
                "Lower the batch size or set drop_last=False."
            )

    @property
    def name(self) -> str:
        return self.order.name

    @property
    def steps(self) -> int:
        return self.order.steps

    def start_of(self, epoch: int, step: int) -> int:
        return self.order.start_of(epoch, step)

    def plan(self, epoch: int, start: int) -> Iterator[Step]:
        """This rank's steps from `start` to the end of the epoch, without reading any."""
        order, settings = self.order, self.settings
        stop = order.stop_of(epoch, start)
        while stop is not None:
            steps: list[Step] = []
            shares, planned = [], 0
            while stop is not None and planned < _ROWS_PLANNED_AT_ONCE and len(steps) < _STEPS_PLANNED_AT_ONCE:
                first, last = share_of(stop - start, settings.rank, settings.world_size)
                steps.append(Step(settings.request.seed, epoch, start, stop, first, last - first))
                shares.append(Share(start, stop, first, last) if last > first else Share(start, stop, 0, 1))
                planned += last - first
                start, stop = stop, order.stop_of(epoch, stop)
            steps[-1].is_last = stop is None
            for step, rows in zip(steps, order.select(epoch, shares)):
                if settings.skips.ranges and settings.skips.has(epoch, order.step_at(epoch, step.start), order.steps):
                    continue
                step.rows = rows if step.count else rows[np.zeros(max(1, settings.filler_rows), np.int64)]
                yield step

    def batches(self, position: Position) -> Batches:
        spec, settings = self.spec, self.settings
        steps = self.plan(position.epoch, position.rows)
        wants_processes = spec.worker_init_fn is not None or spec.multiprocessing_context is not None
        if settings.num_workers and (wants_processes or not self.reader.thread_safe):
            yield from self._started_workers().run(steps)
        elif self.reader.thread_safe and settings.prefetch_factor:
            threads = settings.num_workers or min(usable_cores(), spec.dataset.most_threads)
            read = self._read_pinned if settings.pin_memory else self.reader.many
            with closing(map_ahead(read, steps, threads, settings.prefetch_factor)) as batches:
                yield from ((step, finish(batch)) for step, batch in batches)
        else:
            yield from map(self.reader, steps)

    def probe(self) -> tuple[Step, Any]:
        """A batch to take the schema from, read aside from any pass."""
        return self.reader(next(step for epoch in itertools.count() for step in self.plan(epoch, 0)))

    def _read_pinned(self, steps: list[Step]) -> Iterator[tuple[Step, Any]]:
        return ((step, pin(finish(batch))) for step, batch in self.reader.many(steps))

    def _started_workers(self) -> Workers:
        settings = self.settings
        if self._workers is None or not self._workers.alive:
            self._workers = Workers(
                self.reader,
                self.spec,
                seed=settings.request.seed,
                rank=settings.rank,
                count=settings.num_workers,
                depth=settings.prefetch_factor,
            )
        return self._workers

    def close(self) -> None:
        end_background_work()
        if self._workers is not None:
            self._workers.close()
