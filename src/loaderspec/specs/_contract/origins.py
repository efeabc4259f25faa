"""Following a dataset's rows down through its wrappers, to the datasets that store them."""

from collections.abc import Iterator, Sized
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from loaderspec.specs._contract.dataset import BuiltIn, Dataset
from loaderspec.specs._contract.fingerprint import as_saved, fingerprint_of, without_options
from loaderspec.specs._contract.own_dataset import OwnDataset
from loaderspec.specs._contract.stream import Stream
from loaderspec.specs._contract.view import View
from loaderspec.specs._order import group_by, part_of

_DEEPEST_SEARCH = 200


@dataclass
class Origin:
    """The `indices` (None for all) of a dataset that wraps no other, and the `wrappers` above it, outermost first."""

    dataset: Any
    indices: np.ndarray | None
    wrappers: tuple[Any, ...]

    def rows(self) -> np.ndarray:
        """Returns the distinct rows, in ascending order."""
        rows = np.arange(len(self.dataset)) if self.indices is None else self.indices
        return rows if (rows[1:] > rows[:-1]).all() else np.unique(rows)

    @cached_property
    def facts(self) -> dict[str, Any]:
        return without_options(as_saved(fingerprint_of(self.dataset)))

    @property
    def parts(self) -> list[View]:
        """The wrappers that are parts of a `split`."""
        return [wrapper for wrapper in self.wrappers if isinstance(wrapper, View) and wrapper.is_split]


def origins_of(dataset: Any, indices: np.ndarray | None = None, wrappers: tuple[Any, ...] = ()) -> Iterator[Origin]:
    """Yields the datasets that store these rows of a dataset, or by default all of its rows."""
    is_own_source = isinstance(dataset, Dataset) and dataset.remake is not None
    if is_own_source or len(wrappers) > _DEEPEST_SEARCH or not (beneath := list(_beneath(dataset, indices))):
        yield Origin(dataset, indices, wrappers)
        return
    for source, rows in beneath:
        yield from origins_of(source, rows, (*wrappers, dataset))


def _beneath(dataset: Any, indices: np.ndarray | None) -> Iterator[tuple[Any, np.ndarray | None]]:
    """Yields each dataset that this one wraps, with the rows of it that `indices` stand for."""
    if isinstance(dataset, View):
        rows = dataset.rows_beneath(indices)
        yield from _by_part([source.dataset for source in dataset.sources], dataset.bounds, rows)
    elif isinstance(dataset, OwnDataset):
        yield dataset.dataset, indices
    elif isinstance(dataset, Subset):
        chosen = np.asarray(dataset.indices, np.int64) % max(1, len(dataset.dataset))  # type: ignore[arg-type]
        yield dataset.dataset, chosen if indices is None else chosen[indices]
    elif isinstance(dataset, ConcatDataset):
        yield from _by_part(dataset.datasets, np.array([0, *dataset.cumulative_sizes]), indices)
    elif isinstance(dataset, Stream):
        yield from ((source, None) for source in getattr(dataset, "datasets", [dataset.source]))
    elif indices is None and not isinstance(dataset, BuiltIn):
        yield from ((inner, None) for inner in getattr(dataset, "__dict__", {}).values() if _is_wrapped(inner, dataset))


def _by_part(parts: list[Any], bounds: np.ndarray, rows: np.ndarray | None) -> Iterator[tuple[Any, np.ndarray | None]]:
    if rows is None or len(parts) == 1:
        return ((part, rows) for part in parts)
    return ((parts[number], rows[slots] - bounds[number]) for number, slots in group_by(part_of(bounds, rows)))


def _is_wrapped(inner: Any, wrapper: Any) -> bool:
    """A user's dataset that holds another of its own length, or a stream that holds one, is taken to give its rows."""
    if not isinstance(inner, (Dataset, Subset, ConcatDataset)):
        return False
    return not isinstance(wrapper, Sized) or len(wrapper) == len(inner)


def datasets_within(dataset: Any) -> list[Any]:
    """Returns a dataset and all that it wraps, each once and the outermost first."""
    found, seen = [dataset], {id(dataset)}
    for each in found:
        # A view would list its rows as well, which may be very many.
        parts = [(source.dataset, None) for source in each.sources] if isinstance(each, View) else _beneath(each, None)
        new = {id(part): part for part, _ in parts if id(part) not in seen}
        found += new.values()
        seen |= new.keys()
    return found
