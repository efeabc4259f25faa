"""Batches of a stream, with all ranks ending together."""

import copy
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

from loaderspec._errors import DataError, warn
from loaderspec.specs._batch import Batch, Sample, count_rows, slice_rows
from loaderspec.specs._contract import (
    Collator,
    DataloaderSpec,
    OwnGenerators,
    Step,
    Stream,
    StreamMixture,
    Traits,
    borrowed_generators,
    seed_host,
)
from loaderspec.specs._order import Course, Order, OrderName, Quotas, count_steps, make_key
from loaderspec.specs._runtime.checksums import checksums_of, is_our_collate
from loaderspec.specs._runtime.microbatches import Microbatches
from loaderspec.specs._runtime.ranks import has_process_group, share_of
from loaderspec.specs._runtime.source import Batches, Position, Settings
from loaderspec.specs._runtime.stream_rows import StreamRows, draws_at
from loaderspec.specs._runtime.workers import Workers
from loaderspec.specs._steering import StreamPlanner, next_tokens, numbering_of

# More rows than any run reads.
_ENDLESS = 1 << 60


class _Take(NamedTuple):
    """What one rank took from its stream for one step."""

    rows: int = 0
    taken: int = 0
    bookmark: Any = None
    opening: tuple[str, ...] = ()
    is_last: bool = False
    is_reshaped: bool = False


class StreamSource:
    """The `Source` of a stream. Each rank reads it all and keeps a slice, unless the stream shards itself."""

    is_outgrown = False
    epochs = None

    def __init__(self, spec: DataloaderSpec, settings: Settings) -> None:
        self.spec, self.settings = spec, settings
        self.stream = Stream.of(spec.dataset)
        self.buffer = self.stream.shuffle_buffer if spec.shuffle else 1
        self._traits = self.stream.traits
        self.batch_size, self._collator = settings.batch_size, Collator(spec.collate_fn, self._traits.padding)
        # For `probe`: reading a stream that has a state would move it under a pass.
        self._first_batch: Batch | None = None
        batching = Order(_ENDLESS if self.size is None else self.size, settings.order_request(spec))
        self.numbering = numbering_of(batching, settings.mark, settings.cut, has_length=self.size is not None)
        self.planner, self.names = None, None
        if isinstance(self.stream, StreamMixture):
            self.planner = StreamPlanner(self.stream, self.buffer, settings.clock, settings.mark, self.numbering)
            self.names = self.stream.names
            self._check_stages_can_be_kept(self.stream)
        self._dealing: tuple[int, Course, Quotas] | None = None
        if len(settings.excluded) and not settings.each_once:
            raise DataError("exclude_rows goes by row numbers, which a stream has not. Skip them inside the stream.")
        if settings.replace_bad_rows:
            raise DataError("max_bad_rows cannot replace a stream's rows. Skip them inside the stream instead.")
        if self.stream.sharded and self.batch_size < settings.world_size:
            raise DataError(
                f"A global batch of {self.batch_size} leaves some of {settings.world_size} shards unread. "
                "Raise it to the world size or more."
            )
        if self.steps == 0:
            raise self._too_short(f"has {self.stream.size} rows")

    def _check_stages_can_be_kept(self, mixture: StreamMixture) -> None:
        if next_tokens(mixture.stages, self.settings.clock) is not None and not mixture.has_state:
            raise DataError(
                "A stage starts at a count of tokens, where the streams must go back to the row in hand, and one has "
                "no state. Give it state_dict() and load_state_dict(), or give the start in batches or rows."
            )

    def _too_short(self, finding: str) -> DataError:
        return DataError(
            f"The stream {finding}, which makes no global batch of {self.batch_size}. Lower the batch size or set "
            "drop_last=False. A generator runs only once: pass the function that makes it."
        )

    @property
    def name(self) -> OrderName:
        if self.stream.sharded:
            return OrderName(f"sharded stream with a buffer of {self.buffer}", f"{self.settings.world_size} ranks")
        return OrderName(f"stream with a buffer of {self.buffer}")

    @property
    def traits(self) -> Traits:
        return self.stream.traits

    @property
    def size(self) -> int | None:
        return self.stream.size

    @property
    def steps(self) -> int | None:
        return None if self.size is None else count_steps(self.size, self.batch_size, self.spec.drop_last)

    @property
    def is_used_up(self) -> bool:
        return isinstance(self.stream.source, Iterator)

    def drawn_by(self, position: Position) -> int:
        return position.rows + -position.rows % self.buffer

    def course_in(self, epoch: int) -> Course | None:
        return None if self.planner is None else self._dealt_in(epoch)[0]

    def _dealt_in(self, epoch: int) -> tuple[Course, Quotas]:
        assert self.planner is not None
        if self._dealing is None or self._dealing[0] != epoch:
            course = self.planner.course_in(epoch, self.settings.course)
            self._dealing = epoch, course, course.quotas()
        return self._dealing[1:]

    def sources_of(self, step: Step) -> np.ndarray:
        course, quotas = self._dealt_in(step.epoch)
        draws = draws_at(step.start + step.slots, self.settings.seed, step.epoch, self.buffer, course.cuts)
        return np.array([track.place or 0 for track in course.tracks])[quotas.deal(draws)[0]]

    def checksums_of(self, step: Step, batch: Batch) -> tuple[int, int | None]:
        is_known = is_our_collate(self.spec.collate_fn) and self._traits.count_rows is None
        return checksums_of(step, batch, None, self._traits.padding if is_known else None)

    def passes_by(self, position: Position) -> dict[int, float]:
        assert isinstance(self.stream, StreamMixture)
        course, quotas = self._dealt_in(position.epoch)
        return self.stream.passes(course, quotas.counts_at(position.rows), position.stream_state)

    def probe(self) -> tuple[Step, Batch]:
        if self.is_used_up:
            raise DataError("A schema would use up rows of this iterator. Pass the function that makes it.")
        step = Step(self.settings.seed, 0, 0, 0, 0, 0)
        if self._first_batch is not None:
            return step, copy.deepcopy(self._first_batch)
        # A steered epoch may begin with rows of a source that is gone.
        epoch = 0 if self.settings.course is None else self.settings.course.start.epoch + 1
        with closing(self._takes(epoch, 0, None)) as takes:
            return step, next(takes)[1]

    def _takes(self, epoch: int, start: int, bookmark: Any) -> Generator[tuple[_Take, Batch], None, None]:
        """Reads and collates this rank's batches, in this process or in a worker."""
        settings, sharded, size = self.settings, self.stream.sharded, self.stream.size
        rank, seed = settings.rank, settings.seed
        first, last = share_of(self.batch_size, rank, settings.world_size)
        if (course := self.course_in(epoch)) is not None and isinstance(self.stream, StreamMixture):
            self.stream.follow(course)
        cuts = () if course is None else course.cuts
        with closing(StreamRows(self.stream, seed, epoch, self.buffer, rank if sharded else 0, cuts)) as stream:
            with borrowed_generators(), stream.own_generators():
                stream.go_to(start, bookmark)
            collates = OwnGenerators()
            while True:
                with borrowed_generators():
                    with stream.own_generators():
                        rows = stream.take(last - first if sharded else self.batch_size)
                        take = _Take(len(rows), stream.taken, stream.bookmark(), tuple(stream.opening))
                        if size is not None:
                            take = take._replace(is_last=self._ends_at(stream, size, len(rows)))
                    if not rows:
                        return
                    with collates.lent():
                        batch, is_reshaped = self._collate(rows, epoch, take.taken)
                yield take._replace(is_reshaped=is_reshaped), batch
                if take.is_last:
                    return

    def _collate(self, rows: list[Sample], epoch: int, taken: int) -> tuple[Batch, bool]:
        """Returns this rank's batch of a step's `rows`, and whether its first axis no longer counts them."""
        settings, batches, is_reshaped = self.settings, Microbatches(), False
        for first, last in [(0, len(rows))] if self.stream.sharded else settings.slots(len(rows)):
            place = first if settings.dealing else settings.rank
            seed_host(make_key("collate", settings.seed, epoch, taken, place), self.spec.collate_fn)
            own = rows[first:last] or rows[:1] * max(1, settings.filler_rows)
            batches.append(self._collator(own, len(own)))
            is_reshaped |= self._collator.has_reshaped(own, batches[-1], len(own))
        return batches if settings.dealing else batches[0], is_reshaped

    def _ends_at(self, stream: StreamRows, size: int, got: int) -> bool:
        """Returns whether the step just taken was the last, and refuses a wrong `len`, at which trainers stop."""
        left = size - stream.taken
        if got == self.batch_size and left >= (self.batch_size if self.spec.drop_last else 1):
            return False
        stream.take(max(left, 0) + 1)
        if stream.taken != size:
            found = "more" if stream.taken > size else stream.taken
            raise DataError(
                f"The stream's __len__ is {size}, but it gave {found} rows. Correct or remove __len__; if the "
                "stream shards itself, use stream.spec(..., sharded=True)."
            )
        return True

    def batches(self, position: Position) -> Batches:
        settings, sharded = self.settings, self.stream.sharded
        start, bookmark = position.rows, position.stream_state
        if sharded:
            first, last = share_of(self.batch_size, settings.rank, settings.world_size)
            fallback = [start // self.batch_size * (last - first), None]
            start, bookmark = (bookmark or {}).get(str(settings.rank), fallback)
        if start and (bookmark is None or not self.stream.has_state):
            warn(
                f"Replaying {start} rows of the stream to reach its position. To resume at once, "
                f"{self.stream.way_to_a_state}."
            )
        self.stream.claim()
        work = partial(self._takes, position.epoch, start, bookmark)
        with closing(Workers(work, self.spec, settings).run() if settings.num_workers else work()) as takes:
            steps = self._join(position, takes, [start, bookmark]) if sharded else self._slice(position, takes)
            opening = next(steps, None)
            if opening is None and position.rows == 0:
                raise self._too_short(f"ran out in epoch {position.epoch}")
            if opening is not None and self._first_batch is None and self.stream.has_state:
                self._first_batch = copy.deepcopy(opening[1])
            for step, batch in chain([opening] if opening else [], steps):
                if not settings.skips.has(
                    self.numbering, step.epoch, self.numbering.step_in_epoch(step.epoch, step.start)
                ):
                    yield step, batch

    def _slice(self, position: Position, takes: Iterator[tuple[_Take, Batch]]) -> Batches:
        settings = self.settings
        for take, batch in takes:
            if take.taken == take.rows and len(set(self._gather(take.opening).values())) > 1:
                raise DataError(
                    "Ranks read different rows from this stream, so keeping a slice on each would lose rows. If it "
                    "shards itself, use stream.spec(..., sharded=True); otherwise make it give every rank the same."
                )
            if take.rows < self.batch_size and self.spec.drop_last:
                return
            slots = settings.slots(take.rows)
            count = sum(last - first for first, last in slots)
            step = Step(settings.seed, position.epoch, take.taken - take.rows, take.taken, slots[0][0], count)
            step.is_last, step.stream_state = take.is_last or take.rows < self.batch_size, take.bookmark
            step.is_reshaped = take.is_reshaped
            if settings.dealing:
                step.microbatches = [replace(step, first=first, count=last - first) for first, last in slots]
            yield step, batch

    def _join(self, position: Position, takes: Iterator[tuple[_Take, Batch]], own_place: list[Any]) -> Batches:
        """Yields a sharded stream's steps while any shard has rows. Ranks whose shards have run out get filler."""
        settings, start = self.settings, position.rows
        for take, batch in chain(takes, repeat((_Take(), None))):
            own_place = [take.taken, take.bookmark] if take.rows else own_place
            gathered = self._gather((take.rows, take.opening, own_place))
            counts = {rank: found[0] for rank, found in gathered.items()}
            openings = [found[1] for found in gathered.values() if found[1]]
            if start == 0 and len(set(openings)) < len(openings):
                raise DataError(
                    "sharded=True, but ranks read the same rows from this stream, which would repeat them. "
                    "Drop sharded=True, or make the stream take only its rank's part."
                )
            shares = {rank: share_of(self.batch_size, rank, settings.world_size) for rank in counts}
            any_full = any(counts[rank] == last - first for rank, (first, last) in shares.items())
            if not (any_full or (any(counts.values()) and not self.spec.drop_last)):
                return
            if not all(counts.values()):
                batch = self._lend_filler(batch, counts)
            first = sum(count for rank, count in counts.items() if rank < settings.rank)
            step = Step(settings.seed, position.epoch, start, start + sum(counts.values()), first, take.rows)
            step.stream_state = {str(rank): found[2] for rank, found in gathered.items()}
            start, step.is_reshaped = step.stop, take.is_reshaped
            yield step, batch

    def _lend_filler(self, batch: Batch, counts: dict[int, int]) -> Batch:
        lender = min(rank for rank, count in counts.items() if count)
        lent = self._gather(batch if self.settings.rank == lender else None)[lender]
        if batch is not None:
            return batch
        with suppress(DataError):
            lent = slice_rows(lent, 0, max(1, self.settings.filler_rows), count_rows(lent))
        return lent

    def _gather(self, value: Any) -> dict[int, Any]:
        if self.settings.world_size == 1 or not (self.settings.ranks_are_live and has_process_group()):
            return {self.settings.rank: value}
        gathered: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(gathered, (self.settings.rank, value))
        return dict(gathered)

    def close(self) -> None:
        """Does nothing: a stream's worker ends with its pass."""
