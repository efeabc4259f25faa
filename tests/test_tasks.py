"""Tasks in real processes, which fail and are killed."""

import multiprocessing
import os
import signal
import time

import psutil
import pytest

from loaderspec import DataError
from loaderspec._tasks import Workers, run_tasks


def run(work, count, **workers):
    return dict(run_tasks("Testing", work, dict.fromkeys(range(count), 1), range(count), Workers(**workers)))


def test_a_killed_worker_loses_only_its_task(tmp_path):
    def work(number, progress):
        with (tmp_path / "begun").open("a") as log:
            log.write(f"{number} ")
        if number == 1 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        # Task 0 is under way until the other has been taken up again.
        while number == 0 and (tmp_path / "begun").read_text().split().count("1") < 2:
            time.sleep(0.01)
        return number * number

    assert run(work, 4, processes=2) == {0: 0, 1: 1, 2: 4, 3: 9}
    assert sorted((tmp_path / "begun").read_text().split()) == ["0", "1", "1", "2", "3"]


def test_a_task_that_kills_every_worker_is_named():
    with pytest.raises(DataError, match="Every worker that took task 2 was killed"):
        run(lambda number, _: number == 2 and os.kill(os.getpid(), signal.SIGKILL), 4, processes=2)


def test_the_first_error_by_number_is_raised_and_later_tasks_are_not_waited_for():
    def work(number, progress):
        time.sleep([0.3, 0, 300][number])
        raise DataError(f"fault {number}")

    with pytest.raises(DataError, match="fault 0"):
        run(work, 3, processes=3)


def test_workers_end_with_a_parent_that_is_killed():
    parent = multiprocessing.get_context("fork").Process(target=lambda: run(lambda *_: time.sleep(300), 2, processes=2))
    parent.start()
    while len(workers := psutil.Process(parent.pid).children()) < 2:
        time.sleep(0.01)
    parent.kill()

    def lives(worker):
        try:
            return worker.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    while any(map(lives, workers)):
        time.sleep(0.01)
    parent.join()
    assert parent.exitcode == -signal.SIGKILL


def test_a_cluster_that_is_not_there_is_named(monkeypatch):
    monkeypatch.setattr("loaderspec._tasks._SECONDS_TO_CONNECT", 0.2)
    with pytest.raises(DataError, match="No Dask scheduler answers at tcp://127.0.0.1:1 "):
        run(lambda *_: None, 2, cluster="tcp://127.0.0.1:1")
