"""Keeping ranks in step around work that only some of them do, so that a failure on one stops them all."""

import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from composer.utils import dist
from torch.distributed.distributed_c10d import _get_default_store

from loaderspec._errors import DataError

_BEAT_SECONDS, _QUIET_SECONDS = 1.0, 5.0
_meetings = itertools.count()


@contextmanager
def together() -> Iterator[None]:
    """No rank leaves the block before all have finished it, and an error on one is raised on all."""
    try:
        yield
    except Exception as error:
        dist.all_gather_object(error if isinstance(error, DataError) else DataError(f"{type(error).__name__}: {error}"))
        raise
    for theirs in dist.all_gather_object(None):
        if theirs is not None:
            raise theirs


def on_first_rank(work: Callable[[], Any]) -> Any:
    """Runs `work` on rank 0 alone. All ranks return its result, or raise its error."""
    with together():
        result = work() if dist.get_global_rank() == 0 else None
    return dist.all_gather_object(result)[0]


@contextmanager
def patiently_together(work: str) -> Iterator[None]:
    """Like `together`, but waits for as long as the slow rank lives. Messages name the `work`, as "upload x"."""
    if dist.get_world_size() == 1:
        yield
        return
    meeting = _Meeting(work)
    with together():
        try:
            with meeting.showing_life():
                yield
        except Exception:
            meeting.wait()
            raise
        meeting.wait()


class _Meeting:
    """A barrier without a time limit. Collectives have one, so it uses the store at which the ranks first met."""

    def __init__(self, work: str) -> None:
        self._work = work
        self._store: Any = torch.distributed.PrefixStore(f"loaderspec/{next(_meetings)}", _get_default_store())

    @contextmanager
    def showing_life(self) -> Iterator[None]:
        ended = threading.Event()

        def beat() -> None:
            with suppress(RuntimeError):
                while not ended.wait(_BEAT_SECONDS):
                    self._store.add(f"beats of {dist.get_global_rank()}", 1)

        threading.Thread(target=beat, name="loaderspec-beat", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def wait(self) -> None:
        """Waits until all ranks have arrived. It watches the first late one, and exits if that shows no life."""
        store, began, has_said = self._store, time.monotonic(), dist.get_local_rank() > 0
        store.add(f"arrival of {dist.get_global_rank()}", 1)
        store.add("arrivals", 1)
        late, last_sign, seen_at = 0, (0, -1), began
        while store.add("arrivals", 0) < dist.get_world_size():
            now = time.monotonic()
            time.sleep(min(_BEAT_SECONDS / 4, 0.001 + (now - began) / 10))
            if now - began < _BEAT_SECONDS:
                continue
            while late < dist.get_world_size() - 1 and store.add(f"arrival of {late}", 0):
                late += 1
            if (sign := (late, store.add(f"beats of {late}", 0))) != last_sign:
                last_sign, seen_at = sign, now
            elif now - seen_at > (patience := max(_QUIET_SECONDS, store.timeout.total_seconds())):
                raise SystemExit(f"Error: rank {late} was to {self._work}, but has shown no life for {patience:g} s.")
            if not has_said and now - began > _QUIET_SECONDS:
                has_said = True
                print(f"Waiting for rank {late} to {self._work}.", file=sys.stderr, flush=True)
