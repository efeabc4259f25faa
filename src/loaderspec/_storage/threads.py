"""Waiting for many requests at once."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

from loaderspec._storage.file import File

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_parallel(
    function: Callable[[_Item], _Result], items: Iterable[_Item], at_once: int = 32
) -> Generator[_Result, None, None]:
    """Like `map`, with `at_once` calls under way."""
    waiting = iter(items)
    first = list(islice(waiting, at_once))
    if len(first) < 2:
        yield from map(function, chain(first, waiting))
        return
    pool = ThreadPoolExecutor(at_once, thread_name_prefix="fetching")
    try:
        running: deque[Future[_Result]] = deque(pool.submit(function, item) for item in first)
        while running:
            result = running.popleft().result()
            running.extend(pool.submit(function, item) for item in islice(waiting, 1))
            yield result
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def for_each_file(function: Callable[[File], _Result], files: Sequence[File]) -> Iterator[_Result]:
    """Like `map`, but without waiting for one request after another."""
    return map(function, files) if all(file.is_at_hand for file in files) else in_parallel(function, files, 16)
