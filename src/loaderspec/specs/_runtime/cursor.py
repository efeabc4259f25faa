"""A Loader's place in its data, and every way to move it."""

import sys
import time
import weakref
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from loaderspec._errors import DataError, warn
from loaderspec.specs._batch import Batch
from loaderspec.specs._contract import DataloaderSpec, Fingerprint, OwnData, Reader, Step, fingerprint_of
from loaderspec.specs._runtime.indexed import IndexedSource
from loaderspec.specs._runtime.microbatches import Dealing
from loaderspec.specs._runtime.migration import earlier_plan_of, with_files_as_saved
from loaderspec.specs._runtime.passes import Pass, report_bad_rows
from loaderspec.specs._runtime.ranks import find_rank
from loaderspec.specs._runtime.source import Position, Settings, Skips, Source
from loaderspec.specs._runtime.state import check_state, saved_position, write_state
from loaderspec.specs._runtime.stream import StreamSource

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
    num_workers: int = 0
    prefetch_factor: int = 2
    persistent_workers: bool = False
    pin_memory: bool | None = None
    # Whether an epoch has each row once, whatever the weights, as evaluation needs.
    each_once: bool = False

    def __post_init__(self) -> None:
        self._inherited_seed = 0
        self._own_data = OwnData(self.spec.dataset)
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
        settings, source = self._settings(), self._source
        if source is not None and source.spec is self.spec and self._running() is None and source.is_outgrown:
            self.__dict__.pop("_fingerprint", None)
            self._own_data = OwnData(self.spec.dataset)
            source = None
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

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        return fingerprint_of(self.spec.dataset)

    @property
    def position(self) -> Position:
        """The position that a saved state holds: the one sought, or else that after the last batch handed out."""
        return self._sought or self._position

    def state_dict(self, position: Position | None = None) -> dict[str, Any]:
        return write_state(position or self.position, self.source, self._fingerprint, self._own_data)

    # Moving it.

    def load_state_dict(self, state: Mapping[str, Any], strict: bool) -> None:
        position, before = saved_position(state), self._earlier_plan
        if (as_saved := with_files_as_saved(self.spec, state["fingerprint"])) is not self.spec:
            self.spec = as_saved
            self.__dict__.pop("_fingerprint", None)
        try:
            self._earlier_plan = None
            self._earlier_plan = earlier_plan_of(state, self.source)
            position = check_state(state, position, self.source, self._fingerprint, self._own_data, strict)
        except DataError:
            self._earlier_plan = before
            raise
        self.given_seed = state["seed"]
        self._own_data.keep_to(state.get("own_data", {}))
        self.go_to(position, stay_in_epoch=False)

    def seek(self, epoch: int, step: int) -> None:
        steps = self.source.steps
        if not self.is_stream and steps is not None and step > steps:
            raise DataError(f"Cannot seek to step {step}: an epoch has {steps} steps.")
        self.go_to(Position(epoch, self.source.start_of(epoch, step), done=step == steps))

    def set_epoch(self, epoch: int) -> None:
        self.go_to(self.next_start if self.next_start.epoch == epoch else Position(epoch, 0))

    def resume_at(self, epoch: int, step: int) -> None:
        """Goes where a trainer's clock says. A known position in that epoch wins: the batch size may have changed."""
        known = self.position
        if step and known.epoch == epoch and known.rows:
            self.go_to(known)
        else:
            self.seek(epoch, step if self.is_stream else min(step, self.source.steps or 0))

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
        self._primed, self._sought, self._live = None, None, weakref.ref(current)
        if current.start.rows == 0 or current.start.epoch != self._position.epoch:
            self.bad_rows = {}
        self._count_looks(current.start)
        self._position = self._after_a_break = current.start
        handed = 0
        with closing(current):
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
            if current.ended_by == "another pass":
                raise DataError("Another pass over this Loader has begun. Use a Loader for each concurrent pass.")
            if current.ended_by is None:
                self._position = self._position._replace(done=True)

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
        if self._primed is None:
            self._primed = Pass(source, self.next_start, not self._stays_in_epoch, self.target_device)
        return self._primed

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
        self._position = self._after_a_break = Position(epoch, 0)
        self._sought = None
