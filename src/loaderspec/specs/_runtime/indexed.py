"""Batches of a dataset that can be indexed."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property

import numpy as np

from loaderspec._errors import DataError
from loaderspec.specs._batch import Batch, PaddedFields
from loaderspec.specs._contract import DataloaderSpec, Step, StepReader, Traits, datasets_within, finish, traits_of
from loaderspec.specs._order import Course, MixedOrder, Share, StandIns, part_of
from loaderspec.specs._runtime.checksums import checksums_of, has_known_rows
from loaderspec.specs._runtime.device import pin
from loaderspec.specs._runtime.fetching import FetchAhead, warn_if_machines_share_blocks
from loaderspec.specs._runtime.microbatches import MicrobatchReader, bundled
from loaderspec.specs._runtime.migration import reading_by
from loaderspec.specs._runtime.source import Batches, Position, Settings
from loaderspec.specs._runtime.threads import map_ahead, usable_cores
from loaderspec.specs._runtime.workers import Workers
from loaderspec.specs._steering import Planner, mixture_within, numbering_of

_ROWS_PLANNED_AT_ONCE = 8192
_STEPS_PLANNED_AT_ONCE = 256


class IndexedSource:
    """Plans this rank's steps by the order, and reads them on threads, in workers or in place."""

    is_used_up = False

    def __init__(self, spec: DataloaderSpec, settings: Settings) -> None:
        self.spec, self.settings = spec, settings
        self.reader, self.plan = reading_by(settings.earlier_plan, spec)
        request, shows_sources = settings.order_request(spec), mixture_within(spec.dataset) is not None
        self.planner = Planner(self.plan, request, settings.clock, settings.mark, settings.cut, shows_sources)
        self.order = self.planner.order(settings.course)
        self.numbering, self.epochs = numbering_of(self.order, settings.mark, settings.cut), self.order.unsorted.epochs
        self.names, self.bounds = self.planner.mix.names, self.planner.mix.bounds
        excluded = () if settings.each_once else settings.excluded.among(self.names or [None], self.bounds)
        self._stand_ins = StandIns(self.plan, np.asarray(excluded)) if len(excluded) else None
        self._read_rows = StepReader(self.reader, settings.replace_bad_rows, self._stand_ins)
        self._read = MicrobatchReader(self._read_rows) if settings.dealing else self._read_rows
        self.name, self.size, self.steps = self.order.name, len(spec.dataset), self.order.steps
        self._is_untried = any(getattr(each, "is_extension", None) is True for each in datasets_within(spec.dataset))
        self._workers: Workers | None = None
        if self.order.size == 0:
            raise DataError("The dataset has 0 rows, so there is no batch to load. Check its path and filters.")
        if self.steps == 0:
            rows = "packed rows" if traits_of(spec.dataset).is_packed else "rows"
            raise DataError(
                f"The dataset has {self.order.size} {rows}, fewer than one global batch of "
                f"{settings.batch_size}, and drop_last leaves a short batch out. "
                "Lower the batch size or set drop_last=False."
            )

    @property
    def traits(self) -> Traits:
        return self.reader.dataset.traits

    @property
    def is_outgrown(self) -> bool:
        return len(self.spec.dataset) != self.size or self.reader.dataset.has_other_rows()

    def course_in(self, epoch: int) -> Course | None:
        drawn, has_course = self.order.unsorted, self.names is not None or self.settings.course is not None
        return drawn.course if has_course and isinstance(drawn, MixedOrder) else None

    def sources_of(self, step: Step) -> np.ndarray:
        return part_of(self.bounds, step.indices)

    @cached_property
    def _known_padding(self) -> PaddedFields | None:
        return self.reader.dataset.padding if has_known_rows(self.reader) else None

    def checksums_of(self, step: Step, batch: Batch) -> tuple[int, int | None]:
        return checksums_of(step, batch, self.bounds, self._known_padding)

    def passes_by(self, position: Position) -> dict[int, float]:
        assert isinstance(drawn := self.order.unsorted, MixedOrder)
        counts = drawn.quotas.counts_at(drawn.drawn_by(position.epoch, position.rows))
        return {drawn.tracks[number].place or 0: counts[number] / order.size for number, order in drawn.sources.items()}

    def drawn_by(self, position: Position) -> int:
        return self.order.drawn_by(position.epoch, position.rows)

    def steps_from(self, epoch: int, start: int) -> Iterator[Step]:
        """This rank's steps, or their microbatches, from `start` to the end of the epoch, without reading any."""
        order, settings = self.order, self.settings
        stop = order.stop_of(epoch, start)
        while stop is not None:
            steps: list[Step] = []
            shares, planned = [], 0
            while stop is not None and planned < _ROWS_PLANNED_AT_ONCE and len(steps) < _STEPS_PLANNED_AT_ONCE:
                for first, last in settings.slots(stop - start):
                    steps.append(Step(settings.seed, epoch, start, stop, first, last - first))
                    shares.append(Share(start, stop, first, last) if last > first else Share(start, stop, 0, 1))
                    planned += last - first
                start, stop = stop, order.stop_of(epoch, stop)
            steps[-1].is_last = stop is None
            for step, rows in zip(steps, order.select(epoch, shares)):
                if settings.skips.ranges and self._is_skipped(step):
                    continue
                if self._stand_ins is not None:
                    rows = self._stand_ins.put_into(rows, step.stop - step.start)
                step.rows = rows if step.count else rows[np.zeros(max(1, settings.filler_rows), np.int64)]
                yield step

    def _is_skipped(self, step: Step) -> bool:
        return self.settings.skips.has(self.numbering, step.epoch, self.numbering.step_in_epoch(step.epoch, step.start))

    def batches(self, position: Position) -> Batches:
        dataset, settings = self.reader.dataset, self.settings
        self._read_rows.begin_pass()
        steps = self.steps_from(position.epoch, position.rows)
        if settings.dealing:
            steps = bundled(steps)
        if not (dataset.is_fetched and settings.prefetch_factor):
            yield from self._read_steps(steps)
            return
        warn_if_machines_share_blocks(dataset, self.order, settings)
        with closing(FetchAhead(dataset, steps)) as fetching, closing(self._read_steps(fetching.steps())) as batches:
            for batch in batches:
                yield batch
                fetching.advance()

    @property
    def uses_processes(self) -> bool:
        wants_processes = self.spec.worker_init_fn is not None or self.spec.multiprocessing_context is not None
        return self.settings.num_workers > 0 and (wants_processes or not self.reader.thread_safe)

    def _read_steps(self, steps: Iterator[Step]) -> Batches:
        settings = self.settings
        if self.uses_processes:
            if self._workers is None or not self._workers.alive:
                self._workers = Workers(self._read, self.spec, settings)
            yield from self._workers.run(steps)
            return
        if self._is_untried and (first := next(steps, None)) is not None:
            watched, self._is_untried = self._read_rows.watched((first.microbatches or [first])[0]), False
            yield self._read(first) if settings.dealing else watched
        if self.reader.thread_safe and settings.prefetch_factor and (most := self.reader.dataset.most_threads):
            threads = settings.num_workers or min(usable_cores(), most)
            read = self._read_pinned if settings.pin_memory else self._read.many
            with closing(map_ahead(read, steps, threads, settings.prefetch_factor, **self._group_sizes())) as batches:
                yield from ((step, finish(batch)) for step, batch in batches)
        else:
            yield from map(self._read, steps)

    def _group_sizes(self) -> dict[str, int]:
        dataset = self.reader.dataset
        if dataset.rows_read_together is None:
            return {}
        steps = dataset.rows_read_together * self.settings.world_size // self.order.batch_size
        # The blocks of longer reads might not fit in the cache.
        return {"least_group": steps, "largest_group": steps} if dataset.is_fetched else {"least_group": steps}

    def probe(self) -> tuple[Step, Batch]:
        epochs = itertools.count(self.epochs.start.epoch + bool(self.epochs.start.rows))
        return self._read_rows(next(step for epoch in epochs for step in self.steps_from(epoch, 0)))

    def _read_pinned(self, steps: list[Step]) -> Iterator[tuple[Step, Batch]]:
        return ((step, pin(finish(batch))) for step, batch in self._read.many(steps))

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()
