"""The Loader: a spec, a global batch size and a position."""

import copy
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader, IterableDataset

from loaderspec._errors import DataError, check_count, refuse_idle_options
from loaderspec.specs._batch import Batch, Field, schema_of, unmarked_unless_misread
from loaderspec.specs._contract import BuiltIn, DataloaderSpec, datasets_within
from loaderspec.specs._runtime.cursor import Cursor
from loaderspec.specs._runtime.device import Preparer
from loaderspec.specs._runtime.excluding import Exclusions
from loaderspec.specs._runtime.indexed import IndexedSource
from loaderspec.specs._runtime.other_trainers import (
    LIGHTNING,
    LoaderSampler,
    Lookahead,
    check_can_be_run_by,
    refuse_lightning,
)
from loaderspec.specs._runtime.source import Skips, Source


def cursor_of(loader: "Loader") -> Cursor:
    return loader._cursor


def attachments_of(loader: "Loader") -> dict[type, Any]:
    """Returns what trainers keep with a Loader, by class. A copy of the Loader has none of it."""
    return loader._attachments


def _caller() -> str:
    """Returns the name of the module that called the function that calls this."""
    return sys._getframe(2).f_globals.get("__name__", "")


def _on_cursor(name: str) -> Any:
    return property(
        lambda loader: getattr(loader._cursor, name), lambda loader, value: setattr(loader._cursor, name, value)
    )


class Loader(DataLoader[Any]):
    """Yields one rank's slice of each global batch of `spec`.

    Args:
        spec: What to load.
        global_batch_size: Rows in a step, over all ranks.
        seed: Defaults to `spec.generator`'s, else the Trainer's, else 0.
        rank, world_size: Default to `torch.distributed`'s, else the launcher's variables, else 0 and 1.
        num_workers: Processes that read a dataset of your own, or threads that read a built-in one (0 picks a number).
        prefetch_factor: Reads made ahead by each worker or thread. 0 reads a built-in dataset only when asked.
        persistent_workers: Keep worker processes from pass to pass, with the copy of the dataset that they first got.
            By default each pass starts new ones, which see whatever has changed.
        device: Where batches are moved before `prefetch_fn` runs. None leaves them on the host.
        pin_memory: Pin batches when there is a GPU. By default it is on for a CUDA `device`, or a Trainer on one.
        filler: Give a rank that has no rows in a step a real row in place of a zero-row batch. See `real_rows`.
        max_bad_rows: Unreadable rows to replace, with a warning, in an epoch. One more is an error.
        skip_steps: Steps to leave out, counted from 0 across epochs: numbers, or ranges such as "200-210".
        exclude_rows: Rows that each get a stand-in: their numbers, under a mixture by source, or a file of them.
    """

    spec: DataloaderSpec = _on_cursor("spec")
    seed: int = _on_cursor("seed")
    num_workers: int = _on_cursor("num_workers")
    prefetch_factor: int = _on_cursor("prefetch_factor")
    persistent_workers: bool = _on_cursor("persistent_workers")
    device: torch.device | None = _on_cursor("device")
    pin_memory: bool = _on_cursor("pin_memory")
    filler: bool = _on_cursor("filler")
    max_bad_rows: int = _on_cursor("max_bad_rows")
    bad_rows: dict[int, str] = _on_cursor("bad_rows")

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
        persistent_workers: bool = False,
        device: torch.device | str | int | None = None,
        pin_memory: bool | None = None,
        filler: bool = False,
        max_bad_rows: int = 0,
        skip_steps: Iterable[int | str | range] = (),
        exclude_rows: Iterable[Any] | Mapping[str, Iterable[int]] | str | os.PathLike[str] = (),
    ) -> None:
        _check_spec(spec)
        if seed is None and spec.generator is not None:
            seed = spec.generator.initial_seed()
        self._attachments: dict[type, Any] = {}
        self._cursor = Cursor(
            spec=spec,
            global_batch_size=check_count("global_batch_size", global_batch_size),
            given_seed=None if seed is None else check_count("seed", seed, least=-(2**63)),
            given_rank=(rank, world_size),
            device=None if device is None else torch.device(device),
            filler=filler,
            max_bad_rows=check_count("max_bad_rows", max_bad_rows, least=0),
            skips=Skips.of(skip_steps),
            excluded=Exclusions(exclude_rows),
        )
        super().__init__(
            (),  # type: ignore[arg-type]
            drop_last=spec.drop_last,
            collate_fn=spec.collate_fn,
            worker_init_fn=spec.worker_init_fn,
            generator=spec.generator,
            pin_memory=pin_memory,  # type: ignore[arg-type]
        )
        # These bypass DataLoader, which would wrap some datasets, batch the sampler and refuse some values.
        self.__dict__.update(dataset=spec.dataset, batch_sampler=None)
        self.num_workers = check_count("num_workers", num_workers, least=0)
        self.prefetch_factor = check_count("prefetch_factor", prefetch_factor, least=0)
        self._cursor.persistent_workers = persistent_workers
        # Data that makes no batch is refused now, not at the first step.
        source = self._cursor.source
        if persistent_workers:
            _check_workers_can_persist(source)

    def __getstate__(self) -> dict[str, Any]:
        # The cursor is copied, so that a shallow copy of the Loader has a position of its own.
        return {**self.__dict__, "_cursor": copy.copy(self._cursor), "_attachments": {}}

    def __repr__(self) -> str:
        steps, position = self._cursor.source.steps, self._cursor.position
        data = self.dataset if isinstance(self.dataset, BuiltIn) else type(self.dataset).__name__
        return (
            f"<Loader of {data}: {'' if steps is None else f'{steps:,} '}batches of {self.global_batch_size}, seed "
            f"{self.seed}, rank {self.rank} of {self.world_size}, {position.rows:,} rows into epoch {position.epoch}>"
        )

    @property
    def global_batch_size(self) -> int:
        return self._cursor.global_batch_size

    @global_batch_size.setter
    def global_batch_size(self, size: int) -> None:
        self._cursor.change(global_batch_size=check_count("global_batch_size", size))

    @property
    def rank(self) -> int:
        return self._cursor.ranks[0]

    @property
    def world_size(self) -> int:
        return self._cursor.ranks[1]

    @property
    def batch_size(self) -> int:  # type: ignore[override]
        """The most rows that any rank takes in a step."""
        return -(-self.global_batch_size // self.world_size)

    @batch_size.setter
    def batch_size(self, _: int) -> None:
        """Does nothing: DataLoader's constructor assigns this, and DataLoader itself refuses later changes."""

    @property
    def sampler(self) -> LoaderSampler:  # type: ignore[override]
        if _caller() == "accelerate.data_loader":
            raise DataError(
                "Accelerate would rebuild this Loader as a plain DataLoader, and lose its order and its position. Use "
                "loaderspec.integrations.accelerate.Loader, or for Hugging Face's Trainer "
                "loaderspec.integrations.transformers.Trainer."
            )
        return LoaderSampler(self._cursor)

    @sampler.setter
    def sampler(self, _: object) -> None:
        """Does nothing: DataLoader's constructor assigns this, and DataLoader itself refuses later changes."""

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or else of the next."""
        return self._cursor.epoch

    @property
    def real_rows(self) -> int:
        """The number of real rows in the batch last handed out, which is 0 if that batch is filler."""
        step = self._cursor.step
        return 0 if step is None else step.count

    @property
    def global_rows(self) -> int:
        """The number of rows that all ranks together have in the step last handed out."""
        step = self._cursor.step
        return 0 if step is None else step.stop - step.start

    def __len__(self) -> int:
        if (steps := self._cursor.source.steps) is None:
            raise TypeError("This stream has no length.")
        return steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        check_can_be_run_by(caller := _caller(), self._cursor)
        if (lookahead := self._attachments.get(Lookahead)) is not None:
            return lookahead.follow(self._batches())
        return refuse_lightning() if caller.startswith(LIGHTNING) else self._batches()

    def _batches(self) -> Iterator[Batch]:
        with closing(self._cursor.batches()) as batches:
            yield from map(unmarked_unless_misread, batches) if self._removes_marks else batches

    @property
    def _removes_marks(self) -> bool:
        """Whether batches may have marks on their lists of one item a row, and no trainer needs those to cut them."""
        reader = self._cursor.reader
        is_built_in = reader is not None and reader.thread_safe and self.spec.prefetch_fn is None
        return not is_built_in and self._cursor.driver is None

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(
            "A Loader gives batches, and cannot stand in for a dataset. Iterate over it, or give its spec to the "
            "trainer: for Hugging Face's, that is loaderspec.integrations.transformers.Trainer."
        )

    def seek(self, epoch: int, step: int = 0) -> None:
        """Starts the next pass at `step` of `epoch`, both counted from 0, and reads nothing before it."""
        self._cursor.seek(check_count("epoch", epoch, least=0), check_count("step", step, least=0))

    def set_epoch(self, epoch: int) -> None:
        """Starts the next pass at the start of `epoch`, unless `seek` or `load_state_dict` chose a place within it."""
        self._cursor.set_epoch(check_count("epoch", epoch, least=0))

    def state_dict(self) -> dict[str, Any]:
        """Returns the seed, the position and the data's fingerprint: small, JSON-safe, and alike on every rank.

        A resume goes on with the batch after the last that was handed out, also if the loop was left by a `break`.
        """
        return self._cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Takes the seed of a `state` from `state_dict`, and starts the next pass where it was saved.

        If the data has changed since, it raises `DataError`. With `strict=False` it goes on, each source of a mixture
        from its own place, and warns of what has changed.
        """
        self._cursor.load_state_dict(state, strict)

    def peek(self) -> Batch:
        """Returns the next batch, without using it up."""
        batch = self._cursor.peek()
        return unmarked_unless_misread(batch) if self._removes_marks else batch

    def stop(self) -> None:
        """Ends the pass, frees threads and workers, and goes to the start of `epoch`: that pass will run again."""
        self._cursor.stop()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        """Frees threads and workers. A pass that is under way ends as it would at a `break`."""
        self._cursor.release()

    def epochs(self, n: int) -> Iterable[Any]:
        """Returns an iterable over the batches of the next `n` passes."""
        return _Epochs(self, check_count("n", n, least=0))

    @property
    def input_schema(self) -> dict[str, Field]:
        """Each field's dtype and shape, by dotted name, before transforms and `prefetch_fn`."""
        source = self._cursor.source
        if (stored_schema := source.traits.stored_schema) is not None:
            return stored_schema()
        return schema_of(source.probe()[1], source.traits.padding)

    @property
    def output_schema(self) -> dict[str, Field]:
        """Each field's dtype and shape, by dotted name, as handed out."""
        cursor, prefetch_fn = self._cursor, self.spec.prefetch_fn
        batch, traits = Preparer(cursor.target_device, prefetch_fn)(*cursor.source.probe()), cursor.source.traits
        is_as_read = cursor.reader is not None and cursor.reader.keeps_collate and prefetch_fn is None
        if traits.batch_schema is not None and is_as_read:
            return traits.batch_schema(batch)
        return schema_of(batch, traits.padding)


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
    has_rows = hasattr(spec.dataset, "__getitem__") or hasattr(spec.dataset, "__getitems__")
    indexable = has_rows and hasattr(spec.dataset, "__len__")
    if not indexable and not isinstance(spec.dataset, IterableDataset):
        raise TypeError(
            f"A spec's dataset needs __len__ and __getitem__, which {type(spec.dataset).__name__} lacks. "
            "For an iterable, use loaderspec.datasets.stream.spec."
        )


def _check_workers_can_persist(source: Source) -> None:
    refuse_idle_options("with num_workers=0", persistent_workers=not source.settings.num_workers)
    if not isinstance(source, IndexedSource):
        refuse_idle_options("for a stream, whose worker ends with each pass", persistent_workers=True)
    elif not source.uses_processes:
        refuse_idle_options("for a dataset that is read without worker processes", persistent_workers=True)
    for told in (each for each in datasets_within(source.spec.dataset) if hasattr(type(each), "set_epoch")):
        raise DataError(
            f"{type(told).__name__} has a set_epoch, but persistent workers would keep serving their copies of its "
            "first epoch. Leave persistent_workers out."
        )
