"""What a suite declares, and how one of its functions is measured in a process of its own.

A suite is a module with `prepare(folder)`, and functions marked `@contender` or `@table`. It imports packages only
inside functions, because each contender runs in its own environment.
"""

import importlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

SECONDS = 2.5
# By the name of the module that declares them.
CONTENDERS, TABLES = defaultdict(list), defaultdict(list)


def contender(work, name, environment=None, settings=({},)):
    """Marks a function that returns a function, which yields the rows of each batch of one pass."""

    def mark(function):
        CONTENDERS[function.__module__].append((function, work, name, environment, settings))
        return function

    return mark


def table(title, environment=None, settings=({},), is_repeated=False):
    """Marks a function that returns one row of a table, as a dict, for each of `settings`; or all rows, as a list.

    If it is repeated, a number that varies is shown `with_spread`. Times must be, or show their own spread.
    """

    def mark(function):
        TABLES[function.__module__].append((function, title, environment, settings, is_repeated))
        return function

    return mark


def with_spread(values, form="g"):
    """The median, with the lowest and the highest in brackets."""
    low, middle, high = (format(pick(values), form) for pick in (min, statistics.median_low, max))
    return middle if low == high else f"{middle} ({low}–{high})"


def ratio_in_turns(first, second):
    return with_spread([a / b for a, b in zip(first, second)], ".2f")


def use_empty_cache(folder):
    """Gives loaderspec a new cache in `folder`, so that it finds nothing that an earlier round prepared."""
    os.environ["LOADERSPEC_CACHE"] = tempfile.mkdtemp(dir=folder)


def workers(*counts):
    return [{"workers": count} for count in counts]


def torch_loader(dataset, batch_size, workers, **options):
    from torch.utils.data import DataLoader

    options = {"shuffle": True, "drop_last": True, **options}
    return DataLoader(dataset, batch_size, num_workers=workers, persistent_workers=workers > 0, **options)


def passes(batches, rows):
    return lambda: (rows(batch) if callable(rows) else rows for batch in batches)


def rows_per_second(one_pass):
    def run():
        rows, began = 0, time.perf_counter()
        while True:
            for count in one_pass():
                rows += count
                if (elapsed := time.perf_counter() - began) > SECONDS:
                    return rows / elapsed

    # The first run starts workers and warms caches.
    run()
    return run()


def memory(field="RssAnon"):
    """In MiB. RssAnon is private memory now; VmHWM is the peak of all resident memory."""
    [line] = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field)]
    return int(line.split()[1]) / 1024


def reset_peak():
    """Forgets the peak of resident memory so far, and returns the MiB that are resident now."""
    Path("/proc/self/clear_refs").write_text("5")
    return memory("VmHWM")


if __name__ == "__main__":
    suite, name, folder, setting = sys.argv[1:]
    result = getattr(importlib.import_module(suite), name)(Path(folder), **json.loads(setting))
    print("\nRESULT", json.dumps(rows_per_second(result) if callable(result) else result), flush=True)
    # Some peers leave a thread that would block the exit.
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(0)
