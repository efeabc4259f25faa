"""Work that runs ahead on threads: its order, its errors, and whose it is."""

import threading

import pytest
import torch

from loaderspec import Loader
from loaderspec._threads import in_parallel, ordered_map
from loaderspec.specs._contract import Dataset
from loaderspec.specs._runtime import run_in_background


@pytest.mark.parametrize("failing", ["function", "items"])
def test_an_error_comes_after_the_results_before_it(failing):
    def checked(number):
        return 1 // (number != 5) * number

    items = map(checked, range(9)) if failing == "items" else range(9)
    results = ordered_map(checked if failing == "function" else int, items, threads=3, ahead=3)
    assert [next(results) for _ in range(5)] == [0, 1, 2, 3, 4]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_calls_run_side_by_side_and_only_so_far_ahead():
    items, all_three = iter(range(100)), threading.Barrier(3, timeout=30)
    results = in_parallel(lambda number: number < 3 and all_three.wait(), items, 3)
    next(results)
    assert next(items) == 4


class WithHeadStarts(Dataset):
    """Its first read queues more background tasks than there are threads for."""

    def __init__(self, tasks):
        self.tasks, self.may_end, self.done = tasks, threading.Event(), threading.Semaphore(0)

    def __len__(self):
        return 64

    def read(self, rows):
        for _ in range(self.tasks if 0 in rows.indices else 0):
            run_in_background(lambda: (self.may_end.wait(0.2), self.done.release()))
        return torch.from_numpy(rows.indices)


@pytest.mark.parametrize("prefetch_factor", [0, 2])
def test_closing_a_loader_drops_its_own_background_work_and_no_others(prefetch_factor):
    closed, running = datasets = WithHeadStarts(40), WithHeadStarts(40)
    specs = [dataset.as_spec(shuffle=False, drop_last=True) for dataset in datasets]
    with Loader(specs[1], 4, prefetch_factor=prefetch_factor) as loader:
        next(batches := iter(loader))
        with Loader(specs[0], 4, prefetch_factor=prefetch_factor) as other:
            next(iter(other))
        running.may_end.set()
        assert all(running.done.acquire(timeout=5) for _ in range(40))
        assert next(batches).tolist() == [4, 5, 6, 7]
    assert not all(closed.done.acquire(blocking=False) for _ in range(40))
