"""The tuple that every dataset module returns."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from loaderspec._errors import DataError
from loaderspec.specs._batch import split_batch


class DataloaderSpec(NamedTuple):
    """A dataset and how to batch it. `drop_last` comes before `shuffle`, so pass both by keyword.

    Attributes:
        dataset: Anything with `__len__` and `__getitem__`, or an `IterableDataset`.
        drop_last: Leave out an epoch's last batch when it is short. Evaluation ignores this.
        shuffle: Visit the rows in a new seeded order each epoch.
        collate_fn: Turns a list of samples into a batch. Defaults to torch's.
        worker_init_fn: Called with the worker's id in each worker process, once that is seeded.
        multiprocessing_context: How workers start: "fork", "spawn", "forkserver" or a context.
        generator: Its `initial_seed()` is the seed when the Loader is given none. It is never drawn from.
        prefetch_fn: Runs once on a rank's whole batch, on the device, before algorithms and splitting.
        split_fn: `(batch, n_microbatches) -> list`. It must keep every row and leave its input unchanged.
    """

    dataset: Any
    drop_last: bool
    shuffle: bool
    collate_fn: Callable[[list[Any]], Any] | None = None
    worker_init_fn: Callable[[int], None] | None = None
    multiprocessing_context: Any = None
    generator: torch.Generator | None = None
    prefetch_fn: Callable[[Any], Any] | None = None
    split_fn: Callable[[Any, int], Sequence[Any]] = split_batch

    def __getitems__(self, indices: Any) -> NoReturn:
        """Refuses to be a DataLoader's dataset, which would take the nine fields for rows."""
        raise DataError(
            "A spec cannot stand in for a dataset. Give it to a loaderspec.Loader, or in place of Hugging Face's own "
            "Trainer to loaderspec.integrations.transformers.Trainer."
        )

    def __repr__(self) -> str:
        dataset = reprlib.repr(self.dataset) if isinstance(self.dataset, (list, tuple)) else repr(self.dataset)
        given = [(name, value) for name, value in self._asdict().items() if value is not self._field_defaults.get(name)]
        return f"DataloaderSpec({dataset}, {', '.join(f'{name}={value!r}' for name, value in given[1:])})"
