"""Reading ahead on threads, for datasets whose reads release the GIL."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import TypeVar

from loaderspec.specs._runtime.ranks import ranks_on_this_machine

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

# Handing over a result costs tens of microseconds, so quick reads travel in groups that take about this long.
_GROUP_SECONDS = 0.006
_LARGEST_GROUP = 64


def usable_cores() -> int:
    """This rank's share of the machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // ranks_on_this_machine())


def map_ahead(
    function: Callable[[list[_Task]], Iterator[_Result]],
    tasks: Iterator[_Task],
    threads: int,
    depth: int,
    least_group: int = 1,
    largest_group: int = _LARGEST_GROUP,
) -> Generator[_Result, None, None]:
    """The results of `function` on groups of `tasks`, `depth` groups ahead per thread. An error arrives in its turn.

    Groups grow from one task to `least_group`, and on from there while they are quick.
    """
    group_size = 1

    def run(group: list[_Task]) -> tuple[list[_Result], Exception | None]:
        nonlocal group_size
        began, results = time.perf_counter(), []
        try:
            for result in function(group):
                results.append(result)
        except Exception as error:
            return results, error
        each = (time.perf_counter() - began) / len(group)
        wanted = max(least_group, int(_GROUP_SECONDS / max(each, 1e-9)))
        group_size = max(1, min(_LARGEST_GROUP, largest_group, 4 * len(group), wanted))
        return results, None

    pool = ThreadPoolExecutor(threads, thread_name_prefix="loaderspec")
    ahead: deque[Future[tuple[list[_Result], Exception | None]]] = deque()
    try:
        while True:
            while len(ahead) <= threads * depth and (group := list(islice(tasks, group_size))):
                ahead.append(pool.submit(run, group))
            if not ahead:
                return
            results, error = ahead.popleft().result()
            results.reverse()
            while results:
                yield results.pop()
            if error is not None:
                raise error
    finally:
        for future in ahead:
            future.cancel()
        # The garbage collector may close this generator from one of the pool's own threads, which cannot join itself.
        pool.shutdown(wait=not threading.current_thread().name.startswith("loaderspec"))


class _Background:
    """Threads that last only while there is work, so that an idle Loader holds none."""

    def __init__(self) -> None:
        self.lock, self.threads = threading.Lock(), set[threading.Thread]()
        self.tasks: deque[Callable[[], object]] = deque()

    def work(self) -> None:
        while True:
            with self.lock:
                if not self.tasks:
                    self.threads.discard(threading.current_thread())
                    return
                task = self.tasks.popleft()
            with suppress(Exception):
                task()


_background = _Background()
os.register_at_fork(after_in_child=_background.__init__)  # type: ignore[misc]


def run_in_background(task: Callable[[], object]) -> None:
    """For work that is only a head start: its result and its errors are dropped, and it may never run."""
    with _background.lock:
        _background.tasks.append(task)
        if len(_background.threads) < min(8, usable_cores()):
            thread = threading.Thread(target=_background.work, name="loaderspec-background")
            _background.threads.add(thread)
            thread.start()


def end_background_work() -> None:
    with _background.lock:
        _background.tasks.clear()
        running = list(_background.threads)
    for thread in running:
        thread.join()
