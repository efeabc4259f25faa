"""A pass's threads: those that read batches ahead, and those on which a dataset prepares for later reads."""

import os
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from contextvars import ContextVar
from functools import partial
from itertools import islice
from typing import TypeVar

from loaderspec._threads import close_pool, ordered_map
from loaderspec.specs._runtime.ranks import ranks_on_this_machine

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

# Handing over a result costs tens of microseconds, so quick reads travel in groups that take about this long.
_GROUP_SECONDS = 0.006
_LARGEST_GROUP = 64

# The background threads of the pass that this thread is reading for.
_pool_of_pass: ContextVar[ThreadPoolExecutor | None] = ContextVar("pool_of_pass", default=None)


def usable_cores() -> int:
    """Returns this rank's share of the machine's cores."""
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
    """Yields what `function` yields for groups of `tasks`, in order, with `depth` groups ahead for each thread.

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

    groups = iter(lambda: list(islice(tasks, group_size)), [])
    join_pass = partial(_pool_of_pass.set, _pool_of_pass.get())
    with closing(ordered_map(run, groups, threads=threads, ahead=threads * depth, set_up=join_pass)) as outcomes:
        for results, error in outcomes:
            # Popped, so that each is freed as soon as the caller has done with it.
            results.reverse()
            while results:
                yield results.pop()
            if error is not None:
                raise error


# A forked child has none of its parent's threads.
os.register_at_fork(after_in_child=partial(_pool_of_pass.set, None))


def run_in_background(task: Callable[[], object]) -> None:
    """Starts work that a later read would otherwise do itself. Its result and errors are dropped; it may never run."""
    if (pool := _pool_of_pass.get()) is not None:
        # The pool has been closed, or the program is ending.
        with suppress(RuntimeError):
            pool.submit(task)


def with_own_background(batches: Generator[_Result, None, None]) -> Generator[_Result, None, None]:
    """Yields a pass's batches. The background work that reading them starts is the pass's own, and ends with it."""
    pool = ThreadPoolExecutor(min(8, usable_cores()), "loaderspec-background")
    try:
        while True:
            outer = _pool_of_pass.set(pool)
            try:
                batch = next(batches)
            except StopIteration:
                return
            finally:
                _pool_of_pass.reset(outer)
            yield batch
    finally:
        batches.close()
        close_pool(pool)
