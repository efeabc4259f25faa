"""A user's dataset, in the form that built-in ones have."""

from typing import Any

from torch.utils.data import ConcatDataset, Subset

from loaderspec._errors import DataError
from loaderspec.specs._batch import Sample
from loaderspec.specs._contract.dataset import BatchDataset
from loaderspec.specs._contract.seeding import seed_host
from loaderspec.specs._contract.traits import Traits, traits_of
from loaderspec.specs._order import Rows

ADVICE = "Repair the data, or set max_bad_rows to replace such rows in training."


class UnreadableRowError(DataError):
    """A row could not be read."""


def describe_fault(dataset: BatchDataset, index: int, error: BaseException) -> str:
    while isinstance(error, UnreadableRowError) and error.__cause__ is not None:
        error = error.__cause__
    place = dataset.locate(index)
    cause = str(error) if isinstance(error, DataError) else f"{type(error).__name__}: {error}"
    return f"Row {index}{f' ({place})' if place else ''} could not be read: {cause.rstrip('.')}."


class OwnDataset(BatchDataset):
    """Reads `dataset[index]`, with the global generators seeded by the row's key."""

    reads_batches = False

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def runs_user_code(self) -> bool:
        return True

    @property
    def traits(self) -> Traits:
        return traits_of(self.dataset)

    def samples(self, rows: Rows) -> list[Sample]:
        samples = []
        for index, key in zip(rows.indices.tolist(), rows.keys.tolist()):
            seed_host(key)
            try:
                samples.append(self.dataset[index])
            except Exception as error:
                raise UnreadableRowError(f"{describe_fault(self, index, error)} {ADVICE}") from error
        return samples

    def locate(self, index: int) -> str | None:
        return _locate(self.dataset, index)


def _locate(dataset: Any, index: int) -> str | None:
    if callable(getattr(dataset, "locate", None)):
        return dataset.locate(index)
    if isinstance(dataset, Subset):
        return _locate(dataset.dataset, dataset.indices[index])
    if isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            if index < len(part):  # type: ignore[arg-type]
                return _locate(part, index)
            index -= len(part)  # type: ignore[arg-type]
    # torchvision's folder datasets list (path, label) pairs.
    if hasattr(dataset, "root") and isinstance(getattr(dataset, "samples", None), list):
        return str(dataset.samples[index][0])
    return None
