"""Progress as a bar on a terminal, and as a line now and then in a log."""

import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from loaderspec._secrets import shown

SECONDS_BETWEEN_LINES = 30
# Each line of `saying_if_slow`, with the thread that printed it.
_said: dict[str, threading.Thread] = {}

# A thread that was drawing a bar at the fork would leave the child's lock held.
os.register_at_fork(after_in_child=lambda: tqdm.set_lock(threading.RLock()))


def is_watched(stream: Any) -> bool:
    """Whether a stream can redraw a line, as a terminal or a notebook can and a log cannot."""
    return "ipykernel" in sys.modules or bool(getattr(stream, "isatty", bool)())


class _Lines:
    """A file for tqdm that prints each update as a line of its own."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        """Does nothing: `write` has already flushed each line."""


def progress_bar(
    what: str,
    items: Iterable[Any] | None = None,
    *,
    total: int | None = None,
    initial: int = 0,
    unit: str = "B",
    delay: float = 1,
) -> "tqdm[Any]":
    """Returns a bar labelled `what`, which shows only after `delay` seconds."""
    options: dict[str, Any] = {"total": total, "unit": unit, "unit_scale": unit == "B", "delay": delay}
    if not is_watched(sys.stderr):
        options |= {"file": _Lines(), "ncols": 0, "position": 0, "mininterval": SECONDS_BETWEEN_LINES, "miniters": 1}
    return tqdm(items, shown(what), initial=initial, **options)


@contextmanager
def saying_if_slow(line: str) -> Iterator[None]:
    """Prints `line` if the block takes long, once in a process."""

    def say() -> None:
        if _said.setdefault(line, timer) is timer:
            print(shown(line), file=sys.stderr, flush=True)

    timer = threading.Timer(SECONDS_BETWEEN_LINES, say)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
