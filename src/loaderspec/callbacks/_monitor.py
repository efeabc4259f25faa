"""A callback that reports how well the data keeps up."""

import time
from collections import deque

import numpy as np
from composer.core import Callback, State
from composer.loggers import Logger

from loaderspec._errors import DataError, check_count, warn
from loaderspec.specs import Loader
from loaderspec.specs._runtime import cursor_of


class DataMonitor(Callback):
    """Logs, at each step and over the last `window` steps, the wait for data, the rates and the share of padding.

    Args:
        window: The number of steps that shares and rates are averaged over.
        starved_share: Warn, once, when more than this share of a whole window went on waiting.
    """

    def __init__(self, window: int = 20, starved_share: float = 0.25) -> None:
        self._steps: deque[tuple[float, ...]] = deque(maxlen=check_count("window", window))
        self._starved_share, self._has_warned = starved_share, False

    def fit_start(self, state: State, logger: Logger) -> None:
        if not isinstance(state.dataloader, Loader):
            raise DataError("DataMonitor watches a loaderspec Loader, and this Trainer has none. Leave it out.")
        self._steps.clear()
        self._is_first, self._traits = True, cursor_of(state.dataloader).source.traits

    def before_dataloader(self, state: State, logger: Logger) -> None:
        self._began = time.perf_counter()

    def after_dataloader(self, state: State, logger: Logger) -> None:
        loader = state.dataloader
        self._padding = self._traits.count_padding(state.batch) if loader.real_rows else (0, 0)

    def batch_end(self, state: State, logger: Logger) -> None:
        cursor, now, before = cursor_of(state.dataloader), state.timestamp, state.previous_timestamp
        counts = int(now.sample - before.sample), int(now.token - before.token)
        self._steps.append((time.perf_counter() - self._began, cursor.waited, *counts, *self._padding))
        seconds, waited, rows, tokens, padding, cells = np.sum(self._steps, axis=0).tolist()
        metrics = {"wait_seconds": cursor.waited, "wait_share": waited / seconds, "rows_per_second": rows / seconds}
        metrics |= {"tokens_per_second": tokens / seconds} if tokens else {}
        metrics |= {"padding_share": padding / cells} if cells else {}
        logger.log_metrics({f"data/{name}": value for name, value in metrics.items()})
        if self._is_first:
            # The first step waits for workers to start, which says nothing of the rest.
            self._is_first = False
            self._steps.clear()
        elif len(self._steps) == self._steps.maxlen and waited > self._starved_share * seconds and not self._has_warned:
            self._has_warned = True
            on_threads = cursor.reader is not None and cursor.reader.thread_safe
            remedy = (
                "Give it more cores or faster storage"
                if on_threads
                else f"Raise num_workers (now {cursor.num_workers})"
            )
            warn(
                f"The trainer is starved: it spent {waited / seconds:.0%} of the last {len(self._steps)} steps waiting "
                f"for data. {remedy}; `loaderspec bench` compares num_workers and prefetch_factor settings."
            )
