"""Merlin's loader interface, as a thin layer on our Loader."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from loaderspec._errors import DataError, check_count, refuse_idle_options, warn
from loaderspec._formats import Ordering
from loaderspec.datasets._tables import MemoryTable, Schema, Table, open_table
from loaderspec.specs import DataloaderSpec, Loader
from loaderspec.specs._batch import ragged_pairs
from loaderspec.specs._runtime import cursor_of

# The attributes that can be set between passes, and those that the table has been built from.
_SETTINGS = ("dataset", "batch_size", "shuffle", "seed_fn", "drop_last", "global_size", "global_rank", "device")
_FIXED = ("transforms", "parts_per_chunk", "labels")


class MerlinLoader(IterableDataset[Any]):
    """Batches of `(features, labels)` with Merlin's arguments. It is its own iterator.

    Between passes, `batch_size`, `shuffle`, `seed_fn`, `drop_last`, the ranks and `device` can be set as attributes.

    Args:
        dataset: Whatever `tabular.spec` takes as its path, or such a spec.
        batch_size: Rows for each rank.
        seed_fn: Called for the seed at the start of each shuffled pass. Without it the seed is 0.
        parts_per_chunk: Multiplies the window of row groups that are shuffled together.
        global_size, global_rank: 1 and 0 unless given.
        device: A GPU's index, or a device. Without a GPU, batches stay on the CPU.
        labels: The columns of labels, as in `tabular.spec`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        shuffle: bool = False,
        seed_fn: Callable[[], int] | None = None,
        parts_per_chunk: int = 1,
        global_size: int | None = None,
        global_rank: int | None = None,
        drop_last: bool = False,
        transforms: Sequence[Any] | None = None,
        device: Any = None,
        *,
        labels: str | Sequence[str] | None = None,
    ) -> None:
        self.batch_size, self.shuffle, self.seed_fn = check_count("batch_size", batch_size), shuffle, seed_fn
        self.global_size, self.global_rank, self.drop_last = global_size or 1, global_rank or 0, drop_last
        self.parts_per_chunk, self.transforms = check_count("parts_per_chunk", parts_per_chunk), transforms
        refuse_idle_options("without shuffle=True", seed_fn=seed_fn and not shuffle)
        self.device = _device_for(device)
        if isinstance(dataset, DataloaderSpec):
            base = dataset.dataset
            if not isinstance(base, Table) or labels is not None:
                raise DataError("Pass a tabular spec, with its labels given to it.")
            self.dataset = base.like(transforms=[*base.transforms, *(transforms or ())])
        else:
            self.dataset = open_table(dataset, None, labels, transforms)
        if parts_per_chunk > 1 and self.dataset.given_ordering.order != "full":
            window = self.dataset.reader.blocks.window * parts_per_chunk
            self.dataset = self.dataset.like(ordering=Ordering("blocks", window))
        self._maps: list[Callable[[Any, Any], Any]] = []
        self._rebuild()

    def __setattr__(self, name: str, value: Any) -> None:
        if "_loader" not in vars(self) or name not in (*_SETTINGS, *_FIXED):
            return super().__setattr__(name, value)
        if name in _FIXED or (name == "dataset" and not isinstance(value, Table)):
            raise AttributeError(f"{name} cannot change once the Loader is made. Make another Loader.")
        if self._batches is not None:
            raise RuntimeError(f"{name} cannot change once reading has started. Call stop() first.")
        refuse_idle_options("without shuffle=True", seed_fn=name == "seed_fn" and value and not self.shuffle)
        # The change is tried on a copy, so that a value that is refused changes nothing.
        other = copy.copy(self)
        vars(other)[name] = _device_for(value) if name == "device" else value
        other._rebuild()
        other._loader.seek(self._loader.epoch)
        vars(self).update(vars(other))

    def _rebuild(self) -> None:
        self._loader = self._loader_of(self.dataset, self.shuffle, self.global_rank, self.global_size)
        self._batches: Iterator[Any] | None = None
        self._peeked: list[Any] = []

    def _loader_of(self, dataset: Table, shuffle: bool, rank: int, size: int) -> Loader:
        spec = dataset.as_spec(shuffle=shuffle, drop_last=self.drop_last)
        return Loader(
            spec, check_count("batch_size", self.batch_size) * size, rank=rank, world_size=size, device=self.device
        )

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> "MerlinLoader":
        self._batches, self._peeked = None, []
        self._start()
        return self

    def _start(self) -> Iterator[Any]:
        if self.shuffle and self.seed_fn is not None:
            cursor_of(self._loader).given_seed = int(self.seed_fn())
        self._batches = iter(self._loader)
        return self._batches

    def __next__(self) -> Any:
        if self._peeked:
            return self._peeked.pop()
        try:
            batch = next(self._batches or self._start())
        except StopIteration:
            self._batches = None
            raise
        for function in self._maps:
            batch = function(*batch)
        return batch

    def __getitem__(self, index: int) -> Any:
        return next(self)

    def peek(self) -> Any:
        """The next batch, without using it up."""
        self._peeked = [next(self)]
        return self._peeked[0]

    def stop(self) -> None:
        """End the pass. The next read starts over."""
        self._loader.stop()
        self._batches, self._peeked = None, []

    def __enter__(self) -> "MerlinLoader":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def epochs(self, epochs: int = 1) -> "MerlinLoader":
        """A loader that makes this many passes as one stream, so a batch may straddle two."""
        if check_count("epochs", epochs) == self.dataset.passes:
            return self
        other = copy.copy(self)
        vars(other).update(dataset=self.dataset.like(passes=epochs), _maps=list(self._maps))
        other._rebuild()
        return other

    def map(self, fn: Callable[[Any, Any], Any]) -> "MerlinLoader":
        """Replace each batch by `fn(features, labels)`."""
        self._maps.append(fn)
        self._peeked = [fn(*batch) for batch in self._peeked]
        return self

    def make_tensors(self, df: Any, use_row_lengths: bool = False) -> Iterator[Any]:
        """The batches of one DataFrame, which is left as it is. With `use_row_lengths`, a list column has
        `name__lengths` in place of `name__offsets`."""
        dataset = self.dataset.like(MemoryTable(df))
        for batch in self._loader_of(dataset, False, 0, 1):
            for part in batch if use_row_lengths else ():
                for key in ragged_pairs(part) if isinstance(part, dict) else ():
                    part[key.removesuffix("offsets") + "lengths"] = part.pop(key).diff()
            yield batch

    def array_lib(self) -> Any:
        return np

    @property
    def input_schema(self) -> Schema:
        return self.dataset.stored_schema()

    @input_schema.setter
    def input_schema(self, schema: Any) -> None:
        if self._batches is not None:
            raise RuntimeError("The schema cannot change once reading has started. Call stop() first.")
        if not isinstance(schema, Mapping) and not hasattr(schema, "column_names"):
            raise DataError(
                f"Expected a schema, such as input_schema.select_by_name([...]), not {type(schema).__name__}."
            )
        names = list(getattr(schema, "column_names", schema))
        self.dataset = self.dataset.like(columns=names)

    @property
    def output_schema(self) -> Mapping[str, Any]:
        return self._loader.output_schema

    # Merlin's earlier name.
    schema = input_schema

    def _tagged(self, tag: str) -> list[str]:
        described = self.dataset.source.described
        return [name for name in self.dataset.names if name in described and tag in described[name].tags]

    cat_names = property(lambda self: self._tagged("categorical"))
    cont_names = property(lambda self: self._tagged("continuous"))
    label_names = property(lambda self: self.dataset.label_columns)


def _device_for(device: Any) -> Any:
    if torch.cuda.is_available():
        return 0 if device is None else device
    if device not in (None, "cpu", torch.device("cpu")):
        warn(f"device={device!r} asks for a GPU and there is none, so batches stay on the CPU.")
    return "cpu"
