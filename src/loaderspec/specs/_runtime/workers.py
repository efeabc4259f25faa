"""Worker processes for users' Python datasets, on torch's DataLoader machinery."""

import io
import multiprocessing
import os
import pickle
import signal
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from loaderspec._errors import DataError, shortage
from loaderspec.specs._batch import LARGEST_COPIED_BYTES, in_our_worker, reduce_if_on_slab, reduce_with_sizes
from loaderspec.specs._contract import DataloaderSpec, seed_host
from loaderspec.specs._order import make_key
from loaderspec.specs._runtime.source import Settings


class WorkerError(DataError, RuntimeError):
    """A worker process failed or died."""


class WorkerTraceback(Exception):
    """The traceback of an error raised in a worker."""


class _Pickler(ForkingPickler):
    """Sends large tensors in shared memory, and all else through the pipe."""

    def reducer_override(self, value: Any) -> Any:
        is_on_host = type(value) is torch.UntypedStorage and value.device.type == "cpu"
        if not is_on_host:
            return reduce_with_sizes(value)
        if value.nbytes() > LARGEST_COPIED_BYTES:
            return reduce_if_on_slab(value)
        return _storage_of, (torch.empty(0, dtype=torch.uint8, device="cpu").set_(value).numpy().tobytes(),)


def _storage_of(data: bytes) -> torch.UntypedStorage:
    tensor = torch.empty(len(data), dtype=torch.uint8, device="cpu")
    return (tensor.copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8)) if data else tensor).untyped_storage()


class _Packed:
    """A result that is pickled at once. A queue would do that on a thread, where a failure hangs the trainer."""

    def __init__(self, result: Any) -> None:
        buffer = io.BytesIO()
        _Pickler(buffer).dump(result)
        self.payload = buffer.getvalue()

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickled on arrival even if it is then dropped, which is what frees its shared memory.
        return pickle.loads, (self.payload,)


class _Failure(NamedTuple):
    message: str
    trace: str


def _failure(error: Exception) -> _Failure:
    message = str(error)
    if not isinstance(error, DataError):
        message = f"A worker raised {type(error).__name__}: {message}"
        message += f". {remedy}." if (remedy := shortage(error)) else ""
    return _Failure(message, "\n" + "".join(traceback.format_exception(error)))


class _Job:
    def __init__(self, work: Any, spec: DataloaderSpec, seed: int, rank: int) -> None:
        self.work, self.dataset, self.worker_init_fn = work, spec.dataset, spec.worker_init_fn
        self.seed, self.rank = seed, rank
        self.failure: _Failure | None = None

    def set_up(self, worker_id: int) -> None:
        # Schedulers signal every process of a job. Workers carry on, so that the trainer can finish its step and save.
        for number in signal.SIGTERM, signal.SIGUSR1:
            signal.signal(number, signal.SIG_IGN)
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        key = make_key("worker", self.seed, self.rank, worker_id)
        seed_host(key)
        in_our_worker.set()
        # Users' code must find its own dataset and seed in torch's worker info, which is frozen.
        for name, value in ("dataset", self.dataset), ("seed", key >> 1):
            object.__setattr__(get_worker_info(), name, value)
        try:
            if self.worker_init_fn is not None:
                self.worker_init_fn(worker_id)
        except Exception as error:
            self.failure = _failure(error)


class _MapJob(_Job):
    def __getitem__(self, task: Any) -> _Packed | _Failure:
        try:
            return self.failure or _Packed(self.work(task))
        except Exception as error:
            return _failure(error)


class _StreamJob(_Job, IterableDataset[Any]):
    def __iter__(self) -> Iterator[_Packed | _Failure]:
        try:
            yield from [self.failure] if self.failure else map(_Packed, self.work())
        except Exception as error:
            yield _failure(error)


def _set_up(worker_id: int) -> None:
    get_worker_info().dataset.set_up(worker_id)  # type: ignore[union-attr]


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _unchanged(result: Any) -> Any:
    return result


class _Tasks:
    """A sampler whose tasks change from pass to pass while the workers stay."""

    current: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        while (task := next(self.current, None)) is not None:
            yield task


def _shut_down(loader: Any) -> None:
    iterator, loader._iterator = loader._iterator, None
    if iterator is None:
        return
    iterator._shutdown_workers()
    for worker in iterator._workers:
        worker.kill()
        worker.join()


class Workers:
    """Processes that give `work(task)` for each task, in order. For a stream, one process iterates `work()`."""

    def __init__(self, work: Callable[..., Any], spec: DataloaderSpec, settings: Settings) -> None:
        is_stream = isinstance(spec.dataset, IterableDataset)
        self._tasks, self._persists = _Tasks(), settings.persistent_workers and not is_stream
        self._loader: DataLoader[Any] = DataLoader(
            (_StreamJob if is_stream else _MapJob)(work, spec, settings.seed, settings.rank),  # type: ignore[arg-type]
            batch_size=None,
            sampler=None if is_stream else self._tasks,
            collate_fn=_unchanged,
            num_workers=1 if is_stream else settings.num_workers,
            prefetch_factor=max(1, settings.prefetch_factor * (settings.num_workers if is_stream else 1)),
            persistent_workers=True,
            worker_init_fn=_set_up,
            multiprocessing_context=spec.multiprocessing_context,
            generator=torch.Generator(),
        )
        # Runs on garbage collection, and at exit before multiprocessing would wait for workers that ignore SIGTERM.
        self.close = Finalize(self, _shut_down, args=(self._loader,), exitpriority=20)

    def run(self, tasks: Iterable[Any] = ()) -> Generator[Any, None, None]:
        """Yields one pass's results. The processes hold a copy of the dataset, so they end unless asked to persist."""
        self._tasks.current = iter(tasks)
        try:
            for result in self._loader:
                if isinstance(result, _Failure):
                    raise WorkerError(result.message) from WorkerTraceback(result.trace)
                yield result
        except Exception as error:
            self.close()
            if isinstance(error, DataError):
                raise
            if remedy := shortage(error):
                raise WorkerError(
                    f"A batch could not be taken from a worker. {remedy}. Each large tensor from a worker holds a "
                    "file open until it is freed, so clone those that you keep."
                ) from error
            if isinstance(error, (pickle.PicklingError, AttributeError, TypeError)):
                raise WorkerError(
                    f"The spec could not be sent to a worker: {error}. Define the dataset and its functions at the "
                    "top level of a module, or set num_workers=0."
                ) from error
            raise WorkerError(
                f"A worker process died: {str(error.__cause__ or error).strip('. ') or type(error).__name__}. It may "
                "have run out of memory or crashed in native code; num_workers=0 shows where."
            ) from error
        finally:
            # The tasks refer to our owner, which could otherwise never be collected.
            self._tasks.current = iter(())
            if not self._persists:
                self.close()

    @property
    def alive(self) -> bool:
        return self.close.still_active()
