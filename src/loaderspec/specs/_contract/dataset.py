"""The base of every dataset that is read a batch at a time, ours or anyone's."""

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch

from loaderspec._errors import DataError
from loaderspec.specs._batch import (
    Batch,
    Documents,
    PadCollate,
    PaddedFields,
    Sample,
    document_of,
    documents_of,
    row_of,
    slice_rows,
    split_batch,
)
from loaderspec.specs._contract.borrowing import borrowed_generators
from loaderspec.specs._contract.spec import DataloaderSpec
from loaderspec.specs._contract.traits import Traits
from loaderspec.specs._order import Rows, draw

Collate = Callable[[list[Sample]], Batch]

_LEARNED_SHOWN = ("src_vocab", "tgt_vocab", "label_names", "categories", "statistics")


class Deferred(partial[Batch]):
    """The last, quick step in making a batch, left to the thread that uses it so that the result is in its cache."""


class Fetch(NamedTuple):
    """Bytes that a read would wait for.

    Attributes:
        room: How many such bytes may wait to be read.
        bring: Brings them to this machine, given a list with their `key`. It fetches all in the list side by side.
    """

    key: Hashable
    size: int
    room: int
    bring: Callable[[list[Any]], object]


class BlockSource(Protocol):
    """Rows in files, which may have to be fetched or unpacked before they are read."""

    is_fetched: bool
    files: Sequence[Any]

    def fetches(self, rows: np.ndarray) -> Iterable[Fetch]: ...

    def locate(self, row: int) -> str: ...


class Lesson(NamedTuple):
    """The rows that a split has had a dataset learn its vocabularies and statistics from.

    Attributes:
        teacher: The dataset as its spec first made it, which can learn again from other rows.
        is_chosen: The user has named these rows, so they may include held-out ones.
    """

    teacher: "Dataset"
    indices: np.ndarray
    is_chosen: bool


def finish(batch: Batch | Deferred) -> Batch:
    return batch() if isinstance(batch, Deferred) else batch


class BuiltIn:
    """What a `Dataset` and a `Stream` share: they declare their traits, and what to compare on resume."""

    # The options that shape its rows, which `compared_on_resume` fills in.
    options: Mapping[str, Any] = {}

    @property
    def traits(self) -> Traits:
        """All that it declares beyond its rows. Every operation passes these on."""
        return Traits()

    def fingerprint(self) -> dict[str, Any]:
        """Small, JSON-safe facts that change with the data but not with its path. The keys are a stored format."""
        return {}

    def __repr__(self) -> str:
        facts = [f"{len(self):,} rows" if isinstance(self, Dataset) else "a stream"]
        if isinstance(self, Dataset) and len(self) and (place := self.locate(0)):
            facts.append(f"the first at {place:.200}")
        facts += [f"{name}={value!r:.60}" for name, value in self.options.items() if value]
        return f"<{type(self).__name__.lstrip('_')}: {'; '.join(facts)}>"

    # Hidden from the type checker, which would otherwise accept any attribute.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Gives `decode`, `learned` and each thing that was learned as attributes."""
            if name in ("decode", "learned") and (found := getattr(self.traits, name)) is not None:
                return found
            if name in _LEARNED_SHOWN and name in (learned := self.traits.learned):
                return learned[name]
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


class Dataset(BuiltIn, torch.utils.data.Dataset[Sample]):
    """Rows that are read a batch at a time, on several threads. A subclass defines `__len__` and `read`.

    `read` gives the same row for the same number and key, whatever else is in the batch and whatever was read before.
    All other members are optional.
    """

    # Where its `stored_rows` lie, if that is in files which may need fetching.
    stored_in: BlockSource | None = None
    # Whether it is read by `read`. If not, its `samples` are collated.
    reads_batches = True
    # Whether samples that are tuples make a batch that is a tuple. torch's collation makes a list.
    keeps_tuples = True
    # Whether `read` may run on other threads than the main one.
    allows_threads = True
    # The prefetch threads that are worth starting, if there are cores for them.
    most_threads = 8
    # The rows to give `read_many`, if its speed is no guide to that: it may be waiting for a disk or a store.
    rows_read_together: int | None = None
    # Whether it crops or flips at random by itself. Evaluation then reads what its spec makes with augment=False.
    is_augmented = False
    # Whether it is a folder of pictures, which train=False reads whole if no held-out folder lies within.
    is_folder_of_classes = False
    # Calls its `spec` function again, with some options changed. It is set where evaluation or a split may need that.
    remake: "partial[DataloaderSpec] | None" = None
    lesson: Lesson | None = None

    def __len__(self) -> int:
        raise NotImplementedError

    def read(self, rows: Rows) -> Batch:
        """Reads some rows.

        Args:
            rows: Their `indices`, in any order and maybe repeated, and a key for each one's random draws.

        Returns:
            Tensors, or dicts and tuples of them, with one entry along the first axis for each of `rows`, in that order.
        """
        raise NotImplementedError

    @cached_property
    def padding(self) -> PaddedFields:
        """The padded fields of its batches."""
        return self.traits.padding

    @cached_property
    def collate_fn(self) -> Collate | None:
        """Makes of its samples what `read` returns. None stands for torch's default."""
        return PadCollate(self.padding) if self.padding.groups else None

    def read_many(self, batches: Sequence[Rows]) -> Sequence[Batch | Deferred]:
        """Reads several batches. Override it where one long read costs less than several short ones."""
        return [self.read(rows) for rows in batches]

    def read_runs(self, starts: np.ndarray, length: int) -> Batch | None:
        """The `length` rows from each of `starts`, along a second axis. None unless that is quicker than `read`."""
        return None

    @property
    def runs_user_code(self) -> bool:
        """Whether a read calls code that may use the global generators. It then never runs on a prefetch thread."""
        return False

    @property
    def is_random(self) -> bool:
        """Whether a read uses the rows' keys. An extension is taken to, unless it says otherwise."""
        return self.runs_user_code or self.is_augmented or self.is_extension

    @property
    def is_extension(self) -> bool:
        """Whether its class was written outside this package."""
        return not type(self).__module__.startswith("loaderspec.")

    def samples(self, rows: Rows) -> Iterable[Sample]:
        """The rows one by one and without padding, for another `collate_fn`."""
        batch, count, padding = self.read(rows), len(rows), self.padding
        if not padding.groups:
            return (row_of(batch, at) for at in range(count))
        return (row_of(padding.trim_padding(slice_rows(batch, at, at + 1, count)), 0) for at in range(count))

    def documents(self, rows: Rows) -> Documents:
        """A copy of the rows' tokens and labels, for packing."""
        if self.reads_batches and "attention_mask" in self.padding.pad_values:
            return documents_of(self.read(rows))
        return Documents.of(map(document_of, self.samples(rows)))

    def to_collate(self, rows: Rows, collate_fn: Collate | None) -> list[Sample]:
        """What `collate_fn` is given for these rows."""
        return list(self.samples(rows))

    @property
    def is_fetched(self) -> bool:
        """Whether it has any `fetches`."""
        return self.stored_in is not None and self.stored_in.is_fetched

    def fetches(self, indices: np.ndarray) -> Iterable[Fetch]:
        """What reading these rows needs from a store, or needs unpacked."""
        return () if self.stored_in is None else self.stored_in.fetches(self.stored_rows(indices))

    def begin_pass(self) -> None:
        """Is called before each pass, to refuse data that has changed since the dataset was made."""

    def has_other_rows(self) -> bool:
        """Whether rows that its plan was made for have been exchanged for others, although it is as long as before."""
        return False

    def learn(self, indices: np.ndarray) -> dict[str, Any]:
        """The vocabularies, categories and statistics of these rows alone, which are given in ascending order.

        They are named for the spec's options that take them. The result is empty if the spec was given them all.
        """
        return {}

    def learned_by_itself(self) -> list[str]:
        """The names of what it has learned from all of its own rows, since its spec was not given them."""
        given = {} if self.remake is None else self.remake.keywords
        return [name for name, value in self.traits.learned.items() if value and name in given and not given[name]]

    def stored_rows(self, indices: np.ndarray) -> np.ndarray:
        """The numbers that these rows have among all that the files hold, before an option left some out."""
        return indices

    def source_records(self) -> np.ndarray | None:
        """For each row, the number of the record that a `split` deals it with. None if that is the row's own number.

        A conversation that gives several rows is one record.
        """
        return None

    def file_bounds(self) -> np.ndarray | None:
        """Each file's first row, among the `stored_rows`, if a file may be a recording by itself."""
        return None

    def spans(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Where each row starts and stops along a line, if rows may overlap there. A `split` keeps those together."""
        return None

    def stored_files(self) -> Sequence[Any]:
        """The files that its rows come from, if it reads each of them whole."""
        return () if self.stored_in is None else self.stored_in.files

    def locate(self, index: int) -> str | None:
        """Says where a row is stored, for errors and for `inspect`."""
        return None if self.stored_in is None else self.stored_in.locate(int(self.stored_rows(np.array([index]))[0]))

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Sample]:
        size = len(self)
        chosen = np.array([operator.index(index) for index in indices], dtype=np.int64)
        if ((chosen < -size) | (chosen >= size)).any():
            raise IndexError(f"Rows {indices} are not all within this dataset of {size} rows.")
        # Outside a Loader there is no position to key by, so augmentation follows torch's generator.
        key = draw_item_key() if self.is_random else 0
        with borrowed_generators() if self.runs_user_code else nullcontext():
            return list(self.samples(Rows(chosen % size, draw(key, np.arange(len(chosen))))))

    def as_spec(self, *, shuffle: bool, drop_last: bool, **fields: Any) -> DataloaderSpec:
        """Makes this dataset's spec.

        Args:
            shuffle: Visit the rows in a new seeded order each epoch.
            drop_last: Leave out an epoch's last batch when it is short.
            fields: Any other fields of the `DataloaderSpec`, such as `prefetch_fn`.
        """
        for name in (name for name in vars(self) if isinstance(getattr(Dataset, name, None), FunctionType)):
            raise DataError(f"{type(self).__name__}'s attribute {name!r} hides the method of that name. Rename it.")
        if not isinstance(getattr(self.traits, "padding", None), PaddedFields):
            raise DataError("traits must be a property that returns Traits, and their padding what padded() returns.")
        split_fn = self.padding if self.padding.groups else split_batch
        fields = {"collate_fn": self.collate_fn, "split_fn": split_fn, **fields}
        return DataloaderSpec(dataset=self, drop_last=drop_last, shuffle=shuffle, **fields)


def draw_item_key() -> int:
    """Draws a key from torch's global generator."""
    return int(torch.randint(2**62, ()))
