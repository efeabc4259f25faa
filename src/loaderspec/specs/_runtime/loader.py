"""The Loader: a spec, a global batch size and a position."""

import sys
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from loaderspec._errors import DataError, check_count
from loaderspec.specs._batch.schema import Field, schema_of
from loaderspec.specs._contract.fingerprint import fingerprint_of
from loaderspec.specs._contract.reading import Step
from loaderspec.specs._contract.spec import DataloaderSpec
from loaderspec.specs._order.base import Mode, OrderRequest
from loaderspec.specs._runtime.device import prepare
from loaderspec.specs._runtime.indexed import IndexedSource, Position, Settings
from loaderspec.specs._runtime.passes import Pass, report_bad_rows
from loaderspec.specs._runtime.ranks import find_rank
from loaderspec.specs._runtime.sampler import LoaderSampler
from loaderspec.specs._runtime.skipping import Skips
from loaderspec.specs._runtime.state import read_state, write_state
from loaderspec.specs._runtime.stream import StreamSource


class Loader(DataLoader[Any]):
    """Yields one rank's slice of each global batch of `spec`.

    Args:
        spec: What to load.
        global_batch_size: Rows in a step, over all ranks.
        seed: Defaults to `spec.generator`'s, else the Trainer's, else 0.
        rank, world_size: Default to `torch.distributed`'s, else the launcher's variables, else 0 and 1.
        num_workers: Processes for a Python dataset. For a built-in one, threads (0 picks by the cores).
        prefetch_factor: Reads in hand per worker or thread. 0 reads a built-in dataset only when asked.
        device: Where batches are moved before `prefetch_fn` runs. None leaves them on the host.
        pin_memory: Pin batches when there is a GPU. Always on for a CUDA `device`.
        filler: Give a rank that has no rows in a step a real row in place of a zero-row batch. See `real_rows`.
        max_bad_rows: Unreadable rows to replace, with a warning, in an epoch. One more is an error.
        skip_steps: Steps to leave out, counted from 0 across epochs: numbers, or ranges such as "200-210".
    """

    def __init__(
        self,
        spec: DataloaderSpec,
        global_batch_size: int,
        *,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        num_workers: int = 0,
        prefetch_factor: int = 2,
        device: torch.device | str | int | None = None,
        pin_memory: bool = False,
        filler: bool = False,
        max_bad_rows: int = 0,
        skip_steps: Iterable[int | str | range] = (),
    ) -> None:
        _check_spec(spec)
        self.spec = spec
        self.global_batch_size = check_count("global_batch_size", global_batch_size)
        self.device = None if device is None else torch.device(device)
        self.filler = filler
        self.max_bad_rows = check_count("max_bad_rows", max_bad_rows, least=0)
        self._skips = Skips.of(skip_steps)
        # The seconds that the caller waited for the last batch.
        self._waited = 0.0
        if seed is None and spec.generator is not None:
            seed = spec.generator.initial_seed()
        self._seed = None if seed is None else check_count("seed", seed, least=-(2**63))
        self._seed_is_inherited = False
        self._given_rank = rank, world_size
        self._is_stream = isinstance(spec.dataset, IterableDataset)
        self._mode: Mode = "train"
        # Set by the Composer plugin while it positions this Loader.
        self._driver: Any = None
        # What has been handed out.
        self._position = Position(0, 0)
        # Where the next pass starts instead, and whether it stays in that epoch when no batch is left in it.
        self._pending: Position | None = None
        self._pending_is_exact = False
        self._step: Step | None = None
        self.bad_rows: dict[int, str] = {}
        self._forget_runtime()
        super().__init__(
            (),  # type: ignore[arg-type]
            drop_last=spec.drop_last,
            collate_fn=spec.collate_fn,
            worker_init_fn=spec.worker_init_fn,
            generator=spec.generator,
            pin_memory=pin_memory,
        )
        # Set past DataLoader, which would wrap some datasets and batch the sampler.
        self.__dict__.update(dataset=spec.dataset, batch_sampler=None)
        self.num_workers = check_count("num_workers", num_workers, least=0)
        self.prefetch_factor: int = check_count("prefetch_factor", prefetch_factor, least=0)
        _ = self._source

    def _forget_runtime(self) -> None:
        self._built: Any = None
        self._primed: Pass | None = None
        self._live: Any = lambda: None

    def __getstate__(self) -> dict[str, Any]:
        unsent = ("_built", "_primed", "_live", "_driver", "_adapter", "_step")
        return {name: value for name, value in self.__dict__.items() if name not in unsent}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _driver=None, _step=None)
        self._forget_runtime()

    @property
    def seed(self) -> int:
        return self._seed or 0

    @property
    def rank(self) -> int:
        return self._ranks()[0]

    @property
    def world_size(self) -> int:
        return self._ranks()[1]

    def _ranks(self) -> tuple[int, int]:
        # Looked up at each use: a Loader is often made before its process group.
        return find_rank(*self._given_rank) if self._driver is None else (self._driver.rank, self._driver.world_size)

    @property
    def batch_size(self) -> int:  # type: ignore[override]
        """The most rows that any rank takes in a step."""
        return -(-self.global_batch_size // self.world_size)

    @batch_size.setter
    def batch_size(self, _: int) -> None:
        """DataLoader's constructor assigns this; afterwards DataLoader itself refuses."""

    @property
    def sampler(self) -> LoaderSampler:  # type: ignore[override]
        # Made on demand: a stored one would form a cycle, and keep a dropped Loader's workers alive.
        return LoaderSampler(self)

    @sampler.setter
    def sampler(self, _: object) -> None:
        """As for `batch_size`."""

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or else of the next."""
        if self._running():
            return self._position.epoch
        start = self._next_start()
        return start.epoch + (start.done and not self._pending_is_exact)

    @property
    def real_rows(self) -> int:
        """The real rows in the batch last handed out: 0 when it is filler."""
        return 0 if self._step is None else self._step.count

    @property
    def global_rows(self) -> int:
        """The rows of all ranks in the step last handed out."""
        return 0 if self._step is None else self._step.stop - self._step.start

    @property
    def _source(self) -> Any:
        driven = self._driver is not None
        on_cuda = self.device is not None and self.device.type == "cuda"
        settings = Settings(
            OrderRequest(self.seed, self.spec.shuffle, self.global_batch_size, self.spec.drop_last, self._mode),
            *self._ranks(),
            self.num_workers,
            self.prefetch_factor,
            # BatchNorm cannot train on one row.
            filler_rows=2 if driven else int(self.filler),
            replace_bad_rows=self.max_bad_rows > 0,
            pin_memory=(self.pin_memory or on_cuda) and torch.cuda.is_available(),
            skips=self._skips,
            ranks_are_live=driven or self._ranks() == find_rank(None, None),
        )
        if self._built is None or self._built.settings != settings:
            self._built = (StreamSource if self._is_stream else IndexedSource)(self.spec, settings)
            self._primed = None
        return self._built

    def __len__(self) -> int:
        return self._source.steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._driver is None and sys._getframe(1).f_globals.get("__name__") == "composer.trainer.trainer":
            raise DataError(
                "Composer's own Trainer would replay this Loader on resume and miscount uneven batches. Pass "
                "to_dataspec(loader) with callbacks=[SpecCallback()], or use loaderspec.Trainer."
            )
        return self._iterate()

    def _iterate(self) -> Iterator[Any]:
        current = self._prime()
        self._primed, self._pending, self._live = None, None, weakref.ref(current)
        if current.start.rows == 0 or current.start.epoch != self._position.epoch:
            self.bad_rows = {}
        self._position = current.start
        with closing(current):
            asked = time.perf_counter()
            while (item := current.take()) is not None:
                (step, batch), self._waited = item, time.perf_counter() - asked
                if step.bad_rows and step.count:
                    # The plugin applies the limit itself, on all ranks at once.
                    report_bad_rows(step, self.bad_rows, sys.maxsize if self._driver else self.max_bad_rows)
                self._step, self._position = step, Position(step.epoch, step.stop, step.stream_state, step.is_last)
                yield batch
                asked = time.perf_counter()
            if current.ended_by == "another pass":
                raise DataError("Another pass over this Loader has begun. Use a Loader for each concurrent pass.")
            if current.ended_by is None:
                self._position = self._position._replace(done=True)

    def _running(self) -> Pass | None:
        current = self._live()
        return current if current is not None and current.ended_by is None and not self._position.done else None

    def _next_start(self) -> Position:
        return self._pending or Position(self._position.epoch + self._position.done, 0)

    def _prime(self) -> Pass:
        """The next pass, which `peek` may already have begun."""
        source = self._source
        if (earlier := self._live()) is not None and earlier.ended_by is None:
            earlier.close("stop" if self._position.done else "another pass")
        if self._primed is None:
            self._primed = Pass(source, self._next_start(), not self._pending_is_exact, self.device)
        return self._primed

    def _go_to(self, position: Position, exact: bool) -> None:
        if self._primed is not None and (self._primed.start != position or position.rows):
            self._primed.close()
            self._primed = None
        self._pending, self._pending_is_exact = position, exact

    def seek(self, epoch: int, step: int = 0) -> None:
        """Start the next pass at `step` of `epoch`, reading nothing before it."""
        epoch, step = check_count("epoch", epoch, least=0), check_count("step", step, least=0)
        if not self._is_stream and step > len(self):
            raise DataError(f"Cannot seek to step {step}: an epoch has {len(self)} steps.")
        self._go_to(Position(epoch, self._source.start_of(epoch, step)), exact=True)

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at the start of `epoch`, unless `seek` or `load_state_dict` chose a place within it."""
        epoch = check_count("epoch", epoch, least=0)
        within = self._pending is not None and self._pending.epoch == epoch
        self._go_to(self._pending if self._pending and within else Position(epoch, 0), exact=True)

    @cached_property
    def _fingerprint(self) -> dict[str, Any]:
        return fingerprint_of(self.dataset)

    def state_dict(self) -> dict[str, Any]:
        """The seed, the position and the data's fingerprint: small, JSON-safe, and the same on every rank."""
        return write_state(self.seed, self._pending or self._position, self._source.name, self._fingerprint)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Take a saved seed, and start the next pass where that state was saved. Refuses other data if `strict`."""
        self._seed, position = read_state(state, self._source.name, self._fingerprint, strict)
        self._seed_is_inherited = False
        self._go_to(position, exact=False)

    def peek(self) -> Any:
        """The next batch, without using it up."""
        running = self._running()
        item = None if running is None else running.peek()
        if item is None and running is not None:
            self._position = self._position._replace(done=True)
        try:
            item = item or self._prime().peek()
        except BaseException:
            self._primed = None
            raise
        if item is None:
            raise DataError(f"There is no batch left in epoch {self.epoch} to peek at. Seek to an earlier step.")
        return item[1]

    def stop(self) -> None:
        """End the pass, free threads and workers, and go back to the start of the epoch."""
        epoch = self.epoch
        self._release()
        self._position, self._pending = Position(epoch, 0), None

    def _release(self) -> None:
        for current in (self._live(), self._primed):
            if current is not None:
                current.close()
        self._primed = None
        if self._built is not None:
            self._built.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def epochs(self, n: int) -> Iterable[Any]:
        """The batches of the next `n` passes."""
        return _Epochs(self, check_count("n", n, least=0))

    @property
    def input_schema(self) -> dict[str, Field]:
        """Each field's dtype and shape, by dotted name, before transforms and `prefetch_fn`."""
        if hasattr(self.dataset, "stored_schema"):
            return self.dataset.stored_schema()
        return schema_of(self._source.probe()[1], getattr(self.dataset, "pad_values", ()))

    @property
    def output_schema(self) -> dict[str, Field]:
        """Each field's dtype and shape, by dotted name, as handed out."""
        step, batch = self._source.probe()
        batch = prepare(step, batch, self.device, self.spec.prefetch_fn)
        if hasattr(self.dataset, "batch_schema") and self._source.reader.batched and self.spec.prefetch_fn is None:
            return self.dataset.batch_schema(batch)
        return schema_of(batch, getattr(self.dataset, "pad_values", ()))


class _Epochs:
    def __init__(self, loader: Loader, count: int) -> None:
        self._loader, self._count = loader, count

    def __len__(self) -> int:
        return self._count * len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for _ in range(self._count):
            yield from self._loader


def _check_spec(spec: DataloaderSpec) -> None:
    if not isinstance(spec, DataloaderSpec):
        raise TypeError(
            f"Expected a DataloaderSpec, not {type(spec).__name__}. Wrap a dataset as "
            "DataloaderSpec(dataset, drop_last=..., shuffle=...)."
        )
    indexable = hasattr(spec.dataset, "__len__") and hasattr(spec.dataset, "__getitem__")
    if not indexable and not isinstance(spec.dataset, IterableDataset):
        raise TypeError(
            f"A spec's dataset needs __len__ and __getitem__, which {type(spec.dataset).__name__} lacks. "
            "For an iterable, use loaderspec.datasets.stream.spec."
        )
