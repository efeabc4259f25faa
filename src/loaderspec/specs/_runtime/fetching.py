"""Fetching blocks before they are read, by looking along the order of the steps to come."""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np

from loaderspec._errors import warn
from loaderspec.specs._batch import even_bounds
from loaderspec.specs._contract import Dataset, Fetch, Step
from loaderspec.specs._order import Order, Share
from loaderspec.specs._runtime.ranks import ranks_on_this_machine
from loaderspec.specs._runtime.source import Settings

_AT_ONCE = 32
# A group costs hardly more to wait for than one fetch, but is only as quick as its slowest.
_LARGEST_GROUP, _GROUP_BYTES = 16, 16 << 20
_CLOSING_SECONDS = 2
# A pass looks this many times as far ahead as it has come, so that a first batch waits for its own blocks alone.
_GROWTH = 4
_MOST_STEPS_AT_ONCE, _MOST_STEPS_AHEAD, _MOST_ROWS_AHEAD = 64, 8192, 1 << 20
_KEYS_REMEMBERED = 4096
_STEPS_JUDGED, _DOUBTFUL_FACTOR, _TRIFLING_BYTES = 32, 2, 256 << 20


class FetchQueue:
    """Runs a limited number of fetches at a time, in order and in groups. Their errors are left for the reads."""

    def __init__(self) -> None:
        self._threads = threads = set[threading.Thread]()
        self._pool = ThreadPoolExecutor(_AT_ONCE, "loaderspec-fetch", lambda: threads.add(threading.current_thread()))
        self._lock, self._waiting, self._under_way = threading.Lock(), deque[Fetch](), 0

    def add(self, fetches: Iterable[Fetch]) -> None:
        with self._lock:
            self._waiting.extend(fetches)
            while group := self._next_group():
                # The queue has been closed, or the program is ending.
                with suppress(RuntimeError):
                    self._pool.submit(self._work, group)

    def _next_group(self) -> list[Fetch]:
        if not self._waiting or self._under_way >= _AT_ONCE:
            return []
        group = [self._waiting.popleft()]
        size = group[0].size
        while self._waiting and len(group) < _LARGEST_GROUP and self._waiting[0].bring == group[0].bring:
            if (size := size + self._waiting[0].size) > _GROUP_BYTES:
                break
            group.append(self._waiting.popleft())
        self._under_way += len(group)
        return group

    def _work(self, group: list[Fetch]) -> None:
        try:
            group[0].bring([fetch.key for fetch in group])
        finally:
            with self._lock:
                self._under_way -= len(group)
            self.add(())

    def close(self) -> None:
        """Drops the waiting fetches, and waits briefly for the others. A long download is left to finish by itself."""
        self._pool.shutdown(wait=False, cancel_futures=True)
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in self._threads - {threading.current_thread()}:
            thread.join(max(0, deadline - time.monotonic()))


class _Run(NamedTuple):
    """Steps whose blocks have been asked for, with their rows and the bytes that they added."""

    steps: list[Step]
    rows: int
    size: int


class FetchAhead:
    """Queues the fetches of a pass's coming steps, as far ahead as the dataset has room for."""

    def __init__(self, dataset: Dataset, steps: Iterator[Step]) -> None:
        self._dataset, self._steps, self._queue = dataset, steps, FetchQueue()
        self._asked: OrderedDict[Hashable, None] = OrderedDict()
        self._ahead: deque[_Run] = deque()
        self._steps_ahead = self._rows_ahead = self._bytes_ahead = 0
        self._handed_out = self._room = 0
        self._run_length = 1

    def steps(self) -> Iterator[Step]:
        """Yields the pass's steps, each only after its blocks have been asked for."""
        while self._ahead or self._look_further():
            self._count(run := self._ahead.popleft(), sign=-1)
            yield from run.steps

    def advance(self) -> None:
        """Notes that a batch has been handed out, and looks further ahead if there is room."""
        self._handed_out += 1
        reach = min(_GROWTH * (self._handed_out - 1), _MOST_STEPS_AHEAD)
        for _ in range(_GROWTH):
            is_full = self._bytes_ahead > self._room or self._rows_ahead >= _MOST_ROWS_AHEAD
            if is_full or self._steps_ahead + self._run_length > reach or not self._look_further():
                return

    def _count(self, run: _Run, sign: int) -> None:
        self._steps_ahead += sign * len(run.steps)
        self._rows_ahead += sign * run.rows
        self._bytes_ahead += sign * run.size

    def _look_further(self) -> bool:
        """Asks for the blocks of the next run of steps. Returns False if no step is left."""
        if not (steps := list(islice(self._steps, self._run_length))):
            return False
        parts = (part for step in steps for part in step.microbatches or [step])
        indices = [part.rows.indices for part in parts if part.rows is not None]
        size = self._ask_for(np.concatenate(indices)) if indices else 0
        self._ahead.append(run := _Run(steps, sum(map(len, indices)), size))
        self._count(run, sign=1)
        # Long runs spread the cost of looking, but one must not overfill the room.
        is_large = size * _GROWTH > self._room
        wanted = self._run_length // 2 if is_large else self._run_length + 1
        self._run_length = max(1, min(wanted, self._handed_out, _MOST_STEPS_AT_ONCE))
        return True

    def _ask_for(self, indices: np.ndarray) -> int:
        """Queues these rows' fetches that have not been queued lately, and returns their size in bytes."""
        new = []
        for fetch in self._dataset.fetches(indices):
            if (name := (fetch.bring, fetch.key)) not in self._asked:
                new.append(fetch)
                self._room = max(self._room, fetch.room)
            self._asked[name] = None
            self._asked.move_to_end(name)
        while len(self._asked) > _KEYS_REMEMBERED:
            self._asked.popitem(last=False)
        self._queue.add(new)
        return sum(fetch.size for fetch in new)

    def close(self) -> None:
        self._queue.close()


def warn_if_machines_share_blocks(dataset: Dataset, order: Order, settings: Settings) -> None:
    """Warns if machines would fetch much of the data several times. It judges by the middle one's first steps."""
    machines = settings.world_size // ranks_on_this_machine()
    if machines < 2 or settings.rank or not order.request.shuffle or not order.steps:
        return
    epoch = order.unsorted.epochs.start.epoch + bool(order.unsorted.epochs.start.rows)
    starts = [order.start_of(epoch, step) for step in range(min(order.steps, _STEPS_JUDGED))]
    batches = [(start, order.stop_of(epoch, start) or start) for start in starts]

    def bytes_for(parts: int) -> int:
        shares = [Share(start, stop, *even_bounds(stop - start, parts)[parts // 2 :][:2]) for start, stop in batches]
        indices = [
            rows.indices for rows in order.select(epoch, [share for share in shares if share.last > share.first])
        ]
        return sum(fetch.size for fetch in dataset.fetches(np.concatenate(indices)))

    if batches[0][1] < machines or (needed := bytes_for(1)) * order.steps < _TRIFLING_BYTES * len(batches):
        return
    if (factor := machines * bytes_for(machines) / max(1, needed)) > _DOUBTFUL_FACTOR:
        warn(
            f"These {machines} machines need many of the same blocks, so together they fetch about {factor:.1f} times "
            'the data. Set order="blocks" with a window of at least 16 lanes a machine, and do not bucket.'
        )
