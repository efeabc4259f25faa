"""Named arrays in one HDF5 file or many."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
import torch

from loaderspec._errors import DataError
from loaderspec._formats import HDF5_SUFFIXES, ArrayRows, Hdf5Reader, Ordering, bring_to_hand
from loaderspec._storage import Paths, find_files
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import BatchDataset, Fetch, Traits, compared_on_resume
from loaderspec.specs._order import Plan, Rows

__all__ = ["spec"]


@compared_on_resume(but=("keys", "window"))
def spec(
    path: Paths,
    *,
    keys: str | Sequence[str],
    order: Literal["full", "blocks"] | None = None,
    window: int | None = None,
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Batches that map each of `keys` to its rows, with the values and dtype that h5py gives.

    Args:
        path: A file, folder, glob or list of them. Files are joined along the first axis.
        keys: Arrays with equal first axes. Strings come as lists of bytes, and compound types as a dict by field.
        order: "blocks" shuffles `window` blocks together, so that each machine reads only its share.
    """
    dataset = _Hdf5(path, [keys] if isinstance(keys, str) else list(keys), Ordering(order, window).decided())
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last)


class _Hdf5(BatchDataset):
    def __init__(self, path: Paths, keys: list[str], ordering: Ordering) -> None:
        if not keys:
            raise DataError("keys is empty. Name the arrays to read.")
        files = find_files(path, HDF5_SUFFIXES)
        bring_to_hand(files, ordering)
        self.arrays = Hdf5Reader().open(files, keys)
        self.rows, self._first = ArrayRows(files, self.arrays, ordering), self.arrays[keys[0]]
        self.options = {"order": ordering.order}

    def __len__(self) -> int:
        return len(self._first)

    def read(self, rows: Rows) -> dict[str, Any]:
        indices = rows.indices
        return {key: _to_field(self.rows.take(key, indices)) for key in self.arrays}

    @property
    def is_fetched(self) -> bool:
        return self.rows.is_fetched

    def fetches(self, indices: np.ndarray) -> Iterable[Fetch]:
        return self.rows.fetches(indices)

    @property
    def traits(self) -> Traits:
        return Traits(plan=self._plan, values_of=self._values_of)

    def _plan(self) -> Plan:
        return Plan(len(self), blocks=self.rows.blocks([range(len(self))]))

    def _values_of(self, name: str) -> np.ndarray | None:
        return self.arrays[name].span(0, len(self)).copy() if name in self.arrays else None

    def fingerprint(self) -> dict[str, Any]:
        return {"keys": sorted(self.arrays), "content": self.rows.fingerprint()}

    def locate(self, index: int) -> str:
        return self._first.locate(index)


def _to_field(values: np.ndarray) -> Any:
    if values.dtype.names:
        return {name: _to_field(values[name].copy()) for name in values.dtype.names}
    if values.dtype.kind == "O" and not isinstance(values.flat[0], (str, bytes)):
        # Sequences of varying length stay in an array, whose first axis is plainly the rows.
        return values
    if values.dtype.kind in "OSUV":
        return values.tolist()
    # torch has no extended floats.
    return values if values.dtype.char in "gG" else torch.from_numpy(values)
