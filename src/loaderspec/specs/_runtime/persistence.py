"""Whether worker processes can usefully be kept from one pass to the next."""

from typing import Any

from torch.utils.data import ConcatDataset, Subset

from loaderspec._errors import DataError, refuse_idle_options
from loaderspec.specs._contract import OwnDataset, View
from loaderspec.specs._runtime.indexed import IndexedSource
from loaderspec.specs._runtime.source import Source


def check_workers_can_persist(source: Source) -> None:
    refuse_idle_options("with num_workers=0", persistent_workers=not source.settings.num_workers)
    refuse_idle_options(
        "for a stream, whose worker ends with each pass", persistent_workers=not isinstance(source, IndexedSource)
    )
    refuse_idle_options(
        "for a dataset that is read without worker processes",
        persistent_workers=isinstance(source, IndexedSource) and not source.uses_processes,
    )
    if (told := _with_set_epoch(source.spec.dataset)) is not None:
        raise DataError(
            f"{type(told).__name__} has a set_epoch, but persistent workers would keep serving their copies of its "
            "first epoch. Leave persistent_workers out."
        )


def _with_set_epoch(dataset: Any) -> Any:
    """Returns the dataset, or one within it, that has a `set_epoch`, or None if there is none."""
    if hasattr(type(dataset), "set_epoch"):
        return dataset
    parts: list[Any]
    if isinstance(dataset, View):
        parts = [source.dataset for source in dataset.sources]
    elif isinstance(dataset, ConcatDataset):
        parts = dataset.datasets
    else:
        parts = [dataset.dataset] if isinstance(dataset, (OwnDataset, Subset)) else []
    return next((found for found in map(_with_set_epoch, parts) if found is not None), None)
