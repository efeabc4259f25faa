"""Running fetches in their order, a limited number at a time."""

import threading
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from loaderspec.specs._contract import Fetch

_AT_ONCE = 32
# A group costs hardly more to wait for than one fetch, but is only as quick as its slowest.
_LARGEST_GROUP, _GROUP_BYTES = 16, 16 << 20
_CLOSING_SECONDS = 2


class FetchQueue:
    """Errors are dropped here: the read that needs the bytes meets them again, in its turn."""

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
        """A long download is left to finish by itself."""
        self._pool.shutdown(wait=False, cancel_futures=True)
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in self._threads - {threading.current_thread()}:
            thread.join(max(0, deadline - time.monotonic()))
