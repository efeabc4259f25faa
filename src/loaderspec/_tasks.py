"""Runs numbered tasks in this machine's processes, on a Dask cluster, or as one element of a job array.

A task is repeatable, and its output is whole or absent. So whoever calls this module passes only the tasks that lack
their output, and a task whose worker is killed is simply run again.
"""

import gc
import multiprocessing
import os
import pickle
import signal
import threading
import uuid
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import metadata
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from loaderspec._errors import DataError, NotTheRowsFaultError, import_extra
from loaderspec._progress import progress_bar, saying_if_slow

_Result = TypeVar("_Result")
# Does the task with this number. It may tell the function beside it, if there is one, how many more bytes it has read.
Work = Callable[[int, Callable[[int], object] | None], _Result]
# Starts the task with this number, on a worker that has no other.
_Start = Callable[[int], Future[Any]]

_ATTEMPTS = 3
# Enough to keep any cluster busy, and few enough for its scheduler.
_ON_A_CLUSTER_AT_ONCE = 20_000
_SECONDS_TO_CONNECT = 15
# What a worker keeps between tasks: `work`, and `cores`, its share of the machine.
_worker = threading.local()


class Workers(NamedTuple):
    """Who runs the tasks.

    Attributes:
        processes: How many to use on this machine, or None for one on each core.
        cluster: The address of a Dask scheduler, whose workers are used instead.
        share: This element's number in a job array, and how many elements there are.
    """

    processes: int | None = None
    cluster: str | None = None
    share: tuple[int, int] = (0, 1)

    @property
    def is_one_machine(self) -> bool:
        return self.cluster is None and self.share[1] == 1

    @property
    def cores(self) -> int:
        return self.processes or cores_of_this_task()

    def own(self, count: int) -> range:
        """Returns the numbers of the tasks, out of `count`, that fall to this element."""
        return range(self.share[0], count, self.share[1])


def cores_of_this_task() -> int:
    """Returns how many threads a task may keep busy: a worker's share of the machine, or else all of it."""
    everything = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return getattr(_worker, "cores", everything)


def run_tasks(
    what: str, work: Work[_Result], sizes: Mapping[int, int], missing: Iterable[int], workers: Workers
) -> Iterator[tuple[int, _Result]]:
    """Runs the `missing` tasks, and yields each one's number and result as it ends.

    If any fail, the error of the first by number is raised, so that it is the same however they were run.

    Args:
        what: The label of the progress bar.
        sizes: The bytes that each task reads. Those that are not missing show as done.
    """
    waiting = list(missing)
    done = sum(sizes.values()) - sum(sizes[number] for number in waiting)
    processes = min(workers.cores, len(waiting))
    with ExitStack() as stack:
        bar = stack.enter_context(progress_bar(what, total=sum(sizes.values()), initial=done))
        if workers.cluster is not None and waiting:
            idle = [stack.enter_context(_cluster(workers.cluster, work))] * _ON_A_CLUSTER_AT_ONCE
        # Python lets no daemon, such as a DataLoader's worker, start processes.
        elif processes > 1 and not multiprocessing.current_process().daemon:
            idle = stack.enter_context(_processes(processes, work, workers.cores // processes))
        else:
            yield from ((number, work(number, bar.update)) for number in waiting)
            return
        for number, result in _handed_out(waiting, idle):
            bar.update(sizes[number])
            yield number, result


def _handed_out(numbers: list[int], idle: list[_Start]) -> Iterator[tuple[int, Any]]:
    waiting, running, attempts = deque(numbers), dict[Future[Any], tuple[int, _Start]](), Counter[int]()
    ended, errors = SimpleQueue[Future[Any]](), dict[int, BaseException]()
    while any(number < min(errors) for number, _ in running.values()) if errors else waiting or running:
        while waiting and idle and not errors:
            number, start = waiting.popleft(), idle.pop()
            running[future := start(number)] = number, start
            future.add_done_callback(ended.put)
        number, start = running.pop(future := ended.get())
        idle.append(start)
        attempts[number] += 1
        if (error := future.exception()) is None:
            yield number, future.result()
        elif not isinstance(error, BrokenProcessPool):
            errors[number] = error
        elif attempts[number] < _ATTEMPTS:
            waiting.appendleft(number)
        else:
            errors[number] = _keeps_dying(f"task {number}")
    if errors:
        raise errors[min(errors)]


def _keeps_dying(task: str) -> DataError:
    return NotTheRowsFaultError(
        f"Every worker that took {task} was killed, perhaps for want of memory. Use fewer processes, and run again: "
        "the tasks that are done are kept."
    )


@contextmanager
def _processes(count: int, work: Work[Any], cores_each: int) -> Iterator[list[_Start]]:
    """Gives forked workers, which inherit `work`. Each has a pool to itself, since a death ends a whole pool."""
    pools: dict[int, ProcessPoolExecutor] = {}
    lifeline = os.pipe()

    def start(worker: int, number: int) -> Future[Any]:
        try:
            return pools[worker].submit(_do, number)
        except (KeyError, BrokenProcessPool):
            given = work, cores_each, lifeline
            pools[worker] = ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _begin_as_a_fork, given)
            return pools[worker].submit(_do, number)

    try:
        yield [partial(start, worker) for worker in range(count)]
    finally:
        for end in lifeline:
            os.close(end)
        for pool in pools.values():
            pool.shutdown()


def _begin_as_a_fork(work: Work[Any], cores: int, lifeline: tuple[int, int]) -> None:
    def end_with_the_parent() -> None:
        os.read(lifeline[0], 1)
        os._exit(0)

    os.close(lifeline[1])
    threading.Thread(target=end_with_the_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The collector would otherwise touch, and so copy, all that the parent has imported.
    gc.freeze()
    _begin(work, cores)


def _begin(work: Work[Any], cores: int) -> None:
    _worker.work, _worker.cores = work, cores
    os.environ["RAYON_NUM_THREADS"] = os.environ["FASTOKENS_BPE_THREADS"] = str(cores)
    # Unset, `tokenizers` uses its threads unless they were the parent's. Set to true, it would wait for those for ever.
    if cores == 1 or "TOKENIZERS_PARALLELISM" in os.environ:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _do(number: int) -> Any:
    return _worker.work(number, None)


@contextmanager
def _cluster(address: str, work: Work[Any]) -> Iterator[_Start]:
    dask, cloudpickle = import_extra("distributed", "cluster"), import_extra("cloudpickle", "cluster")
    try:
        client = dask.Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise DataError(f"No Dask scheduler answers at {address} ({error}). Give one as tcp://HOST:8786.") from None
    with client:
        with saying_if_slow(f"Waiting for a worker to join the cluster at {address}."):
            client.wait_for_workers(1)
        # As a task's result, the work travels once to each worker, and outlives any of them.
        with warnings.catch_warnings(action="ignore"):
            sent = client.submit(bytes, cloudpickle.dumps(work), pure=False)
        job = sent, uuid.uuid4().hex, metadata.version("loaderspec")
        try:
            yield partial(client.get_executor(pure=False).submit, _do_on_a_cluster, *job)
        except dask.KilledWorker:
            raise _keeps_dying("one task") from None
        except CancelledError:
            raise NotTheRowsFaultError(
                f"The cluster at {address} has gone. Start it, and run again: the tasks that are done are kept."
            ) from None


def _do_on_a_cluster(pickled: bytes, name: str, version: str, number: int) -> Any:
    if getattr(_worker, "name", None) != name:
        if (own := metadata.version("loaderspec")) != version:
            raise NotTheRowsFaultError(f"A worker has loaderspec {own}, and not {version}. Install the same on all.")
        _begin(pickle.loads(pickled), cores=1)
        _worker.name = name
    return _do(number)
