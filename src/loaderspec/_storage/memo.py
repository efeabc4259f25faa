"""A bounded cache in memory, which threads share and no other process inherits."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

_Key = TypeVar("_Key", bound=Hashable)


class _Awaited(Future[Any]):
    """Stands in for a value while a thread computes it."""


class Memo:
    """Keeps the most recently used values up to a total weight. Threads that want the same value compute it once."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()

    def clear(self) -> None:
        self._pid, self._lock, self._weight = os.getpid(), threading.Lock(), 0
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, (self.capacity,)

    def get(self, key: Hashable, compute: Callable[[], Any], weight: int = 1) -> Any:
        return self.get_all({key: weight}, lambda _: [compute()])[key]

    def get_all(self, weights: Mapping[_Key, int], compute: Callable[[list[_Key]], Iterable[Any]]) -> dict[_Key, Any]:
        """Returns the value of each key. Those that nobody has asked for before come from one call of `compute`."""
        if self._pid != os.getpid():
            self.clear()
        found, new = {}, {}
        with self._lock:
            for key, weight in weights.items():
                if key not in self._entries:
                    new[key] = _Awaited()
                    self._entries[key] = new[key], weight
                    self._weight += weight
                self._entries.move_to_end(key)
                found[key] = self._entries[key][0]
            while self._weight > self.capacity and len(self._entries) > 1:
                self._weight -= self._entries.popitem(last=False)[1][1]
        if new:
            self._compute(new, compute)
        try:
            for key, value in found.items():
                if isinstance(value, _Awaited):
                    found[key] = value.result()
        except CancelledError:
            return self.get_all(weights, compute)
        return found

    def _compute(self, new: dict[_Key, _Awaited], compute: Callable[[list[_Key]], Iterable[Any]]) -> None:
        try:
            values = dict(zip(new, compute(list(new)), strict=True))
        except BaseException as error:
            for key, awaited in new.items():
                self.forget(key)
                # Among several, the fault may be another key's. So whoever waits for this one tries it again.
                awaited.set_exception(error if len(new) == 1 else CancelledError())
            raise
        with self._lock:
            for key, value in values.items():
                new[key].set_result(value)
                # Unless it has been pushed out meanwhile.
                if key in self._entries and self._entries[key][0] is new[key]:
                    self._entries[key] = value, self._entries[key][1]

    def forget(self, key: Hashable) -> None:
        with self._lock:
            if key in self._entries:
                self._weight -= self._entries.pop(key)[1]

    def forget_all_if_idle(self, is_unwanted: Callable[[Any], bool]) -> None:
        """Forgets the unwanted keys unless the lock is held, since a finalizer may have interrupted its holder."""
        if self._lock.acquire(blocking=False):
            for key in list(filter(is_unwanted, self._entries)):
                self._weight -= self._entries.pop(key)[1]
            self._lock.release()
