"""A Loader's place in its data, and every way to move it."""

import sys
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from loaderspec._errors import DataError, warn
from loaderspec.specs._batch import Batch
from loaderspec.specs._contract import DataloaderSpec, Reader, Step
from loaderspec.specs._order import Course, Mark
from loaderspec.specs._runtime.excluding import Exclusions
from loaderspec.specs._runtime.indexed import IndexedSource
from loaderspec.specs._runtime.microbatches import Dealing
from loaderspec.specs._runtime.migration import earlier_plan_of, with_files_as_saved
from loaderspec.specs._runtime.passes import Pass, report_bad_rows
from loaderspec.specs._runtime.ranks import find_rank
from loaderspec.specs._runtime.resuming import GoingOn, Resume
from loaderspec.specs._runtime.source import Position, Settings, Skips, Source
from loaderspec.specs._runtime.state import Identity, saved_position, write_state
from loaderspec.specs._runtime.stream import StreamSource
from loaderspec.specs._steering import Clock, is_timed, unknown_time

_MOST_LOOKS = 10


class Driver(NamedTuple):
    """The rank and the device that a trainer gives a cursor while it positions that cursor itself."""

    rank: int
    world_size: int
    device: torch.device
    # If set, ranks take whole microbatches.
    dealing: Dealing | None = None
    # Called when the trainer is about to iterate, after all its callbacks have begun the epoch.
    before_pass: Callable[[], None] | None = None
    # Whether each step gets its `checksums`.
    has_checksums: bool = False


@dataclass(eq=False, kw_only=True)
class Cursor:
    """The working part of a Loader, whose arguments are its fields. The plugin and the diagnostics use it directly.

    It knows two places: the position of what it has handed out, and, after a seek or a loaded state, the one where
    the next pass starts instead. A field may change between passes.
    """

    spec: DataloaderSpec
    global_batch_size: int
    given_seed: int | None
    given_rank: tuple[int | None, int | None]
    device: torch.device | None
    filler: bool
    max_bad_rows: int
    skips: Skips
    excluded: Exclusions
    # The number of steps that a trainer cuts each epoch to.
    cut: int | None = None
    # See `Settings`.
    replayed_ranks: int | None = None
    num_workers: int = 0
    prefetch_factor: int = 2
    persistent_workers: bool = False
    pin_memory: bool | None = None
    # Whether an epoch has each row once, whatever the weights, as evaluation needs.
    each_once: bool = False

    def __post_init__(self) -> None:
        self._inherited_seed = 0
        self._identity = Identity(self.spec.dataset)
        # What steps are counted from, and for a run that has been steered, how its sources go on.
        self._mark = Mark()
        self.course: Course | None = None
        self.clock = Clock()
        self._is_redirected = False
        self._position = Position(0, 0)
        self._sought: Position | None = None
        # Set by a loaded state whose run began in an order that new runs no longer get.
        self._earlier_plan: str | None = None
        # Where the next pass starts if the latest is left before its end.
        self._after_a_break = Position(0, 0)
        self._looks = 0
        # Whether the next pass stays in the sought epoch even if no batch is left in it.
        self._stays_in_epoch = False
        # Why each replaced row of this epoch could not be read, and the seconds that the last batch was waited for.
        self.bad_rows: dict[int, str] = {}
        self.waited = 0.0
        # The step last handed out.
        self.step: Step | None = None
        self.driver: Driver | None = None
        self._source: Source | None = None
        self._primed: Pass | None = None
        self._live: weakref.ref[Pass] | None = None

    def __getstate__(self) -> dict[str, Any]:
        running = ("step", "driver", "_source", "_primed", "_live")
        return {**self.__dict__, **dict.fromkeys(running)}

    # What it runs on.

    @property
    def seed(self) -> int:
        return self._inherited_seed if self.given_seed is None else self.given_seed

    def inherit_seed(self, seed: int) -> None:
        """Takes a trainer's seed, which counts only while none was given or loaded."""
        self._inherited_seed = seed

    @property
    def ranks(self) -> tuple[int, int]:
        """The rank and the world size, looked up at each use: a Loader is often made before its process group."""
        return find_rank(*self.given_rank) if self.driver is None else self.driver[:2]

    @property
    def target_device(self) -> torch.device | None:
        """Where batches go. A trainer moves them itself, unless a `prefetch_fn` needs them there first."""
        if self.device is None and self.driver is not None and self.spec.prefetch_fn is not None:
            return self.driver.device
        return self.device

    @property
    def is_stream(self) -> bool:
        return isinstance(self.spec.dataset, IterableDataset)

    @property
    def reader(self) -> Reader | None:
        """What reads the rows of an indexed dataset, or None for a stream."""
        return source.reader if isinstance(source := self.source, IndexedSource) else None

    @property
    def source(self) -> Source:
        """Where batches come from. It is made anew when the spec, the settings or the dataset's length change."""
        if self._identity.dataset is not self.spec.dataset:
            self._identity, self.course = Identity(self.spec.dataset), None
        settings, source = self._settings(), self._source
        if source is not None and source.spec is self.spec and self._running() is None and source.is_outgrown:
            self._identity, source = Identity(self.spec.dataset), None
        if source is None or source.settings != settings or source.spec is not self.spec:
            source = (StreamSource if self.is_stream else IndexedSource)(self.spec, settings)
            self._source, self._primed = source, None
        return source

    def _settings(self) -> Settings:
        is_driven, (rank, world_size) = self.driver is not None, self.ranks
        device = self.device if self.device is not None or self.driver is None else self.driver.device
        on_cuda = device is not None and device.type == "cuda"
        return Settings(
            seed=self.seed,
            batch_size=self.global_batch_size,
            each_once=self.each_once,
            rank=rank,
            world_size=world_size,
            dealing=None if self.driver is None else self.driver.dealing,
            num_workers=self.num_workers,
            prefetch_factor=self.prefetch_factor,
            persistent_workers=self.persistent_workers,
            # BatchNorm cannot train on one row.
            filler_rows=2 if is_driven else int(self.filler),
            replace_bad_rows=self.max_bad_rows > 0,
            pin_memory=(on_cuda if self.pin_memory is None else self.pin_memory) and torch.cuda.is_available(),
            skips=self.skips,
            excluded=self.excluded,
            mark=self._mark,
            cut=self.cut,
            course=self.course,
            clock=self.clock,
            replayed_ranks=self.replayed_ranks,
            has_checksums=self.driver is not None and self.driver.has_checksums,
            earlier_plan=self._earlier_plan,
            ranks_are_live=is_driven or (rank, world_size) == find_rank(None, None),
        )

    # Where it is.

    @property
    def next_start(self) -> Position:
        """Where the next pass starts. A pass that is left early uses up its epoch, unless it took only one batch."""
        return self._sought or (Position(self._position.epoch + 1, 0) if self._position.done else self._after_a_break)

    @property
    def epoch(self) -> int:
        if self._running():
            return self._position.epoch
        return self.next_start.epoch + (self.next_start.done and not self._stays_in_epoch)

    def beginning_of(self, epoch: int) -> Position:
        """Returns where an epoch begins, or else where the run was last steered within it."""
        start = None if self.course is None or self.is_stream or self.each_once else self.course.start
        return Position(epoch, start.rows if start is not None and start.epoch == epoch else 0)

    def whole_epoch(self) -> Position:
        """Returns the start of the first epoch that can be read from there: a steered one may need what is gone."""
        return Position(0 if self.course is None or not self.course.history else self.course.start.epoch + 1, 0)

    @property
    def position(self) -> Position:
        """The position that a saved state holds: the one sought, or else that after the last batch handed out."""
        return self._sought or self._position

    def state_dict(self, position: Position | None = None) -> dict[str, Any]:
        return write_state(position or self.position, self.source, self._identity)

    # Moving it.

    def load_state_dict(self, state: Mapping[str, Any], strict: bool, epoch: int = 0) -> None:
        """Goes where a state was saved, or to the start of `epoch` if a trainer has since moved on to that."""
        position = saved_position(state)
        position = Position(epoch, 0) if epoch > position.epoch else position
        self.spec = with_files_as_saved(self.spec, state["fingerprint"])
        with self._undone_on_error():
            self._earlier_plan, self.course, self._mark, self.given_seed = None, None, Mark(), state["seed"]
            self._earlier_plan = earlier_plan_of(state, self.source)
            going_on = Resume(state, position, self.source, self._identity).checked(strict)
            self._take(going_on)
        if going_on.course is None:
            self._identity.own_data.keep_to(state.get("own_data", {}))
        self.go_to(going_on.position, stay_in_epoch=False)

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        before = self._earlier_plan, self.course, self._mark, self.given_seed, self.global_batch_size, self.clock
        try:
            yield
        except DataError:
            self._earlier_plan, self.course, self._mark, self.given_seed, self.global_batch_size, self.clock = before
            raise

    def _take(self, going_on: GoingOn) -> None:
        """Takes a course, and a mark unless counting from the run's start gives the same numbers."""
        self.course, mark = going_on.course, going_on.mark or Mark()
        numbering = self.source.numbering
        is_plain = self.course is None or not self.course.history
        is_plain = is_plain and numbering.number(mark.epoch, mark.step_in_epoch) == mark.step
        self._mark = Mark() if is_plain and numbering.start_of(mark.epoch, mark.step_in_epoch) == mark.rows else mark

    def change(self, global_batch_size: int | None = None, clock: Clock | None = None) -> None:
        """Takes another batch size or clock from the next batch on, so that no row is lost or repeated."""
        # After a look at one batch, the next pass begins before the position.
        is_a_look = self._running() is None and self.next_start[:2] < self.position[:2]
        position = self.next_start if is_a_look else self.position
        state = self.state_dict(position) if position[:2] != (0, 0) else None
        with self._undone_on_error():
            self.global_batch_size, self.clock = global_batch_size or self.global_batch_size, clock or self.clock
            self.course, self._mark = None, Mark()
            if state is None:
                return
            self._take(going_on := Resume(state, position, self.source, self._identity).unchecked())
        if self._running():
            self._position, self._is_redirected = going_on.position, True
        elif is_a_look or going_on.position != position:
            self.go_to(going_on.position, self._stays_in_epoch)

    def set_clock(self, clock: Clock) -> None:
        """Tells it a trainer's time, which matters only if the stages of a mixture go by that."""
        planner = self.source.planner
        if clock != self.clock and planner is not None and is_timed(planner.schedule):
            self.change(clock=clock)

    def seek(self, epoch: int, step: int) -> None:
        numbering, mark = self.source.numbering, self._mark
        steps = numbering._replace(length=self.source.steps).steps_in(epoch)
        if not self.is_stream and steps is not None and step > steps:
            raise DataError(f"Cannot seek to step {step}: an epoch has {steps} steps.")
        if (epoch, step) < (mark.epoch, mark.step_in_epoch):
            self._check_not_steered_since(epoch)
        self.go_to(Position(epoch, numbering.start_of(epoch, step), done=step == steps))

    def _check_not_steered_since(self, epoch: int) -> None:
        """Refuses to go back into an epoch whose rows today's spec may no longer give."""
        course = self.course
        if course is None or not course.history:
            return
        if (epoch, 0) < course.start[:2] or (self.is_stream and epoch == course.start.epoch):
            step, change = course.history[-1]
            raise DataError(
                f"That is before step {step}, at which this run was steered: {change}. To go back there, load a state "
                "from before it into a Loader of the earlier spec."
            )

    def set_epoch(self, epoch: int) -> None:
        if self.next_start.epoch != epoch:
            self._check_not_steered_since(epoch)
        self.go_to(self.next_start if self.next_start.epoch == epoch else Position(epoch, 0))

    def resume_at(self, number: int, epoch: int, step: int) -> None:
        """Goes where a trainer's clock says: to a step of an epoch, whose `number` in the run it is."""
        known = self.position
        if not number:
            self.course, self._mark = None, Mark()
        if step and known.epoch == epoch and known.rows:
            # The batch size may have changed, and then the step no longer tells the position.
            self.go_to(known)
        else:
            self.seek(epoch, step if self.is_stream else min(step, self.source.steps or 0))
        self.count_from(number, step)

    def count_from(self, number: int, step: int) -> None:
        """Numbers the next step as a trainer does. Its clock may be ahead by steps that are yet to be left out."""
        (epoch, rows, _, done), skips = self.next_start, self.skips
        own = self.source.numbering.mark_at(epoch, rows, done)
        between = range(number if own is None else own.step, number)
        if own is None or own.step > number or not all(map(skips.has_number, between)):
            self._mark = Mark(number, epoch + 1) if done else Mark(number, epoch, step, rows)

    def end_epoch(self) -> None:
        """Hands out no more batches in the pass under way, or else in the next."""
        if (running := self._running()) is not None:
            running.close()
        else:
            self.go_to(self.next_start._replace(done=True))

    def go_to(self, position: Position, stay_in_epoch: bool = True) -> None:
        if self._primed is not None and (self._primed.start != position or position.rows):
            self._primed.close()
            self._primed = None
        self._sought, self._stays_in_epoch = position, stay_in_epoch

    def go_back_to(self, step: Step, is_latest: bool) -> None:
        """Makes a step of this pass the last that was handed out, for a caller that takes batches ahead of use."""
        done = is_latest and self._position.done
        self.step, self._position, self._sought = step, Position(step.epoch, step.stop, step.stream_state, done), None

    # Passes.

    def batches(self) -> Generator[Batch, None, None]:
        """Yields the batches of one pass, with the marks on their lists of one item a row."""
        current = self._prime()
        self._primed, self._sought, self._live, self._is_redirected = None, None, weakref.ref(current), False
        if current.start.rows == 0 or current.start.epoch != self._position.epoch:
            self.bad_rows = {}
        self._count_looks(current.start)
        self._position = self._after_a_break = current.start
        handed = 0
        try:
            asked = time.perf_counter()
            while (item := current.take()) is not None:
                (step, batch), self.waited = item, time.perf_counter() - asked
                if step.bad_rows and step.count:
                    # A trainer applies the limit itself, on all ranks at once.
                    report_bad_rows(step, self.bad_rows, sys.maxsize if self.driver else self.max_bad_rows)
                self.step, self._position = step, Position(step.epoch, step.stop, step.stream_state, step.is_last)
                if (handed := handed + 1) == 2:
                    self._after_a_break, self._looks = Position(step.epoch + 1, 0), 0
                yield batch
                asked = time.perf_counter()
                if self._is_redirected and current.ended_by is None:
                    current = self._redirected(current)
            if current.ended_by == "another pass":
                raise DataError("Another pass over this Loader has begun. Use a Loader for each concurrent pass.")
            if current.ended_by is None:
                self._position = self._position._replace(done=True)
        finally:
            current.close()

    def _redirected(self, current: Pass) -> Pass:
        """Returns a pass in place of one that has read ahead on a course that no longer holds."""
        current.close()
        current.source.close()
        other, self._is_redirected = Pass(self.source, self._position, False, self.target_device), False
        self._live = weakref.ref(other)
        return other

    def _count_looks(self, start: Position) -> None:
        """Warns a loop that trains on `next(iter(loader))`, where a DataLoader would give another batch each time."""
        self._looks = self._looks + 1 if start == self._after_a_break and self.spec.shuffle else 0
        if self._looks == _MOST_LOOKS and self.driver is None:
            warn(
                f"{_MOST_LOOKS} passes in a row have taken only the same first batch, since a look at one batch does "
                "not move a Loader on. Keep one iterator, such as iter(loader.epochs(n)), and call next on that."
            )

    def peek(self) -> Batch:
        running = self._running()
        item = None if running is None else running.peek()
        if item is None and running is not None:
            self._position = self._position._replace(done=True)
        if item is None:
            opened, self._primed = self._prime(), None
            item = opened.peek()
            # The next pass reads this batch again if it can, since the data may change before then.
            if self.source.is_used_up:
                self._primed = opened
            else:
                opened.close()
        if item is None:
            raise DataError(f"There is no batch left in epoch {self.epoch} to peek at. Seek to an earlier step.")
        return item[1]

    def _latest(self) -> Pass | None:
        """Returns the pass last begun, unless its iterator was dropped."""
        return None if self._live is None else self._live()

    def _running(self) -> Pass | None:
        latest = self._latest()
        return latest if latest is not None and latest.ended_by is None and not self._position.done else None

    def _prime(self) -> Pass:
        """Returns the next pass, which `peek` has already begun if the source cannot be read twice."""
        if (earlier := self._latest()) is not None and earlier.ended_by is None:
            earlier.close("stop" if self._position.done else "another pass")
        source = self.source
        if not self.each_once:
            self.check_can_train()
        if self._primed is None:
            self._primed = Pass(source, self.next_start, not self._stays_in_epoch, self.target_device)
        return self._primed

    def check_can_train(self) -> None:
        """Refuses what only a loaded state or a trainer could still have made right."""
        source = self.source
        dropped = [track.name for track in self.course.tracks] if self.course else []
        self.excluded.check_sources(source.names or [None], dropped)
        if source.planner is not None and (time := unknown_time(source.planner.schedule, self.clock)):
            raise DataError(
                f"A stage starts at {time}, which takes a Composer Trainer's clock and a max_duration in batches, "
                "epochs, rows or tokens. Give the spec to such a Trainer, or give the start in batches, epochs or rows."
            )

    def close_passes(self) -> None:
        """Ends the pass under way, and any that `peek` began. Persistent workers stay."""
        for current in (self._latest(), self._primed):
            if current is not None:
                current.close()
        self._primed = None

    def release(self) -> None:
        """Ends all passes, and frees threads and workers. The position stays."""
        self.close_passes()
        if self._source is not None:
            self._source.close()

    def stop(self) -> None:
        epoch = self.epoch
        self.release()
        self._position = self._after_a_break = self.beginning_of(epoch)
        self._sought = None
