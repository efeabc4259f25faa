"""A bounded cache that threads share and that no other process inherits."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any


class Memo:
    """Keeps the most recently used values up to a total weight. Threads that want the same value compute it once."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()

    def clear(self) -> None:
        self._pid, self._lock, self._weight = os.getpid(), threading.Lock(), 0
        self._entries: OrderedDict[Hashable, tuple[Future[Any], int]] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, (self.capacity,)

    def get(self, key: Hashable, compute: Callable[[], Any], weight: int = 1) -> Any:
        if self._pid != os.getpid():
            self.clear()
        with self._lock:
            entry = self._entries.get(key)
            if entry is not None:
                self._entries.move_to_end(key)
            else:
                future: Future[Any] = Future()
                self._entries[key] = future, weight
                self._weight += weight
                while self._weight > self.capacity and len(self._entries) > 1:
                    self._weight -= self._entries.popitem(last=False)[1][1]
        if entry is not None:
            return entry[0].result()
        try:
            future.set_result(compute())
        except BaseException as error:
            future.set_exception(error)
            self.forget(key)
            raise
        return future.result()

    def forget(self, key: Hashable) -> None:
        with self._lock:
            if key in self._entries:
                self._weight -= self._entries.pop(key)[1]
