"""Reading any indexed dataset as a built-in one: a user's own, or torch's `Subset` and `ConcatDataset` of ours."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from loaderspec._errors import DataError, warn
from loaderspec.specs._batch import ARRAYS, Batch
from loaderspec.specs._contract.collating import Collator
from loaderspec.specs._contract.dataset import Collate, Dataset
from loaderspec.specs._contract.fingerprint import fingerprint_of
from loaderspec.specs._contract.own_arrays import OwnArrays, layout_of
from loaderspec.specs._contract.own_dataset import OwnDataset
from loaderspec.specs._contract.reading import Reader
from loaderspec.specs._contract.traits import FIELD_READERS, Traits, plan_of
from loaderspec.specs._contract.view import Selection
from loaderspec.specs._order import Plan, Rows, concatenated


def reader_of(dataset: Any, collate_fn: Collate | None = None) -> Reader:
    """Returns a reader of any indexed dataset. One that is not a `Dataset` is first wrapped in an adapter."""
    if isinstance(dataset, Dataset):
        return Reader(dataset, collate_fn)
    if type(dataset) in (Subset, ConcatDataset) and _holds_built_in(dataset):
        return Reader(_TorchWrapper(dataset, collate_fn), collate_fn)
    return Reader((OwnDataset if layout_of(dataset) is None else OwnArrays)(dataset), collate_fn)


def _wrapped(dataset: Subset[Any] | ConcatDataset[Any]) -> list[Any]:
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    # `dataset + other`, done in a loop, nests as deep as there are parts.
    return [leaf for part in dataset.datasets for leaf in (_wrapped(part) if type(part) is ConcatDataset else [part])]


def _holds_built_in(dataset: Any) -> bool:
    if type(dataset) in (Subset, ConcatDataset):
        return any(map(_holds_built_in, _wrapped(dataset)))
    return isinstance(dataset, Dataset)


class _TorchWrapper(Selection):
    """Stands for torch's `Subset` or `ConcatDataset`, with every trait of its sources."""

    def __init__(self, wrapper: Subset[Any] | ConcatDataset[Any], collate_fn: Collate | None) -> None:
        self.wrapper = wrapper
        sources = [reader_of(dataset, collate_fn) for dataset in _wrapped(wrapper)]
        super().__init__(sources, _indices_of(wrapper) if isinstance(wrapper, Subset) else None)
        whole = self.plan_of_sources()
        self._is_plainly_shuffled = not (whole.draws or whole.bucket or whole.max_tokens or whole.blocks)

    @property
    def traits(self) -> Traits:
        # What another collate_fn makes of the samples may lack the fields that the source's counters look for.
        has_other_collate = any(item.dataset.reads_batches and not item.keeps_collate for item in self.sources)
        unknown: dict[str, Any] = dict.fromkeys(FIELD_READERS if has_other_collate else ())
        return replace(super().traits, **unknown)

    def _source_rows(self, indices: Any) -> Any:
        """A Subset's indices are looked up at each read, because programs change them between epochs."""
        if not isinstance(self.wrapper, Subset):
            return indices
        chosen = self.wrapper.indices
        found = chosen[indices] if isinstance(chosen, ARRAYS) else [chosen[at] for at in np.ravel(indices).tolist()]
        return np.asarray(found, np.int64).reshape(np.shape(indices)) % self.bounds[-1]

    def read_runs(self, starts: np.ndarray, length: int) -> None:
        """Gives nothing, since a Subset's rows may be in any order."""

    def plan_of_sources(self) -> Plan:
        try:
            return super().plan_of_sources()
        except DataError as error:
            plans = [replace(plan_of(source.dataset), bucket=False, max_tokens=None) for source in self.sources]
            warn(f"torch's ConcatDataset is not batched by length. {error}")
            return concatenated(plans)

    def plan(self) -> Plan:
        whole = self.plan_of_sources()
        if self.kept is None:
            return whole
        plan = whole.taking(self.kept)
        if plan.blocks is None and whole.blocks and whole.blocks.number > whole.blocks.window:
            warn("A Subset whose indices are out of order reads blocks again and again. Sort them, or use split.spec.")
        # An epoch of a subset is as long as it is.
        return replace(plan, epoch_rows=None)

    def has_other_rows(self) -> bool:
        if self._is_plainly_shuffled or not isinstance(self.wrapper, Subset):
            return False
        return not np.array_equal(_indices_of(self.wrapper), np.asarray(self.kept))

    def read(self, rows: Rows) -> Batch:
        try:
            return super().read(rows)
        except DataError:
            if len(self.sources) == 1:
                raise
            # Batches of different dtypes are not joined, but torch's collate widens their samples.
            return Collator(self.collate_fn, self.padding)(list(self.samples(rows)), len(rows))

    def fingerprint(self) -> dict[str, Any]:
        return fingerprint_of(self.wrapper)


def _indices_of(subset: Subset[Any]) -> np.ndarray:
    indices, size = np.asarray(subset.indices), len(subset.dataset)  # type: ignore[arg-type]
    if len(indices) and (indices.dtype.kind not in "iu" or indices.min() < -size or indices.max() >= size):
        raise DataError(f"A Subset's indices must be whole numbers below {size}, its dataset's length. Check them.")
    return indices.astype(np.int64) % max(1, size)
