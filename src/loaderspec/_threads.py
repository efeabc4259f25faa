"""Mapping a function over items on threads, with the results in the items' order."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def ordered_map(
    function: Callable[[_Item], _Result],
    items: Iterable[_Item],
    *,
    threads: int,
    ahead: int,
    set_up: Callable[[], object] | None = None,
    waits: bool = True,
) -> Generator[_Result, None, None]:
    """Like `map`, but calls `function` on threads. An error is raised only after the results that come before it.

    Args:
        items: They are iterated on the caller's thread.
        ahead: How many items are taken beyond the one whose result the caller has.
        set_up: Each thread calls it once, before its first item.
        waits: Whether closing the generator waits for the calls under way. Those that have not begun are dropped.
    """
    pool = ThreadPoolExecutor(threads, "loaderspec" if waits else "fetching", set_up)
    try:
        for future in taken_ahead((pool.submit(function, item) for item in items), ahead):
            yield future.result()
    finally:
        close_pool(pool, waits)


def in_parallel(
    function: Callable[[_Item], _Result], items: Iterable[_Item], at_once: int = 32
) -> Generator[_Result, None, None]:
    """Like `map`, with `at_once` calls under way. It never waits for a result that is no longer wanted."""
    rest = iter(items)
    first = list(islice(rest, 2))
    if len(first) < 2 or at_once < 2:
        yield from map(function, chain(first, rest))
    else:
        yield from ordered_map(function, chain(first, rest), threads=at_once, ahead=at_once, waits=False)


def taken_ahead(items: Iterable[_Item], count: int) -> Iterator[_Item]:
    """Yields each item once `count` more have been taken. If taking one fails, the earlier ones still come first."""
    held: deque[_Item] = deque()
    try:
        for item in items:
            held.append(item)
            if len(held) > count:
                yield held.popleft()
    except Exception:
        yield from held
        raise
    while held:
        yield held.popleft()


def close_pool(pool: ThreadPoolExecutor, waits: bool = True) -> None:
    """Drops a pool's waiting tasks and ends its threads."""
    # The garbage collector may close a pool from one of our own threads, which would then wait for itself.
    is_our_thread = threading.current_thread().name.startswith("loaderspec")
    pool.shutdown(wait=waits and not is_our_thread, cancel_futures=True)
