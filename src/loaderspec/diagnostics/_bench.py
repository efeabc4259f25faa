"""Measuring how fast a Loader gives rows when no model runs."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from loaderspec.specs import Loader
from loaderspec.specs._runtime import cursor_of, usable_cores
from loaderspec.specs._steering import AT_THE_START

# More workers are recommended only when they are this much faster: they cost memory, and cores that training needs.
_WORTHWHILE = 1.1


class Timing(NamedTuple):
    num_workers: int
    prefetch_factor: int
    first_batch_seconds: float
    rows_per_second: float


def timings(loader: Loader, seconds: float) -> Iterator[Timing]:
    """Times the Loader's spec for `seconds` with each of several settings, from the cheapest to the dearest."""
    cores = usable_cores()
    counts = [0, 1] if cursor_of(loader).is_stream else sorted({0, 1, min(2, cores), max(1, cores // 2), cores})
    for workers, depth in [*((count, 2) for count in counts), (counts[-1], 8)]:
        options = {"num_workers": workers, "prefetch_factor": depth, "max_bad_rows": loader.max_bad_rows}
        with Loader(loader.spec, loader.global_batch_size, seed=loader.seed, **options) as timed:  # type: ignore[arg-type]
            cursor_of(timed).set_clock(AT_THE_START)
            began, batches = time.perf_counter(), iter(timed.epochs(1 << 62))
            next(batches)
            first, rows = time.perf_counter(), 0
            while rows == 0 or time.perf_counter() - first < seconds:
                next(batches)
                rows += timed.real_rows
            yield Timing(workers, depth, first - began, rows / (time.perf_counter() - first))


def recommended(measured: list[Timing]) -> Timing:
    """Returns the cheapest setting that is nearly as fast as the fastest."""
    best = max(timing.rows_per_second for timing in measured)
    return next(timing for timing in measured if timing.rows_per_second * _WORTHWHILE >= best)
