"""Named arrays in one HDF5 file or many."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from loaderspec._errors import DataError
from loaderspec._formats import HDF5_SUFFIXES, Hdf5Reader, hdf5_blocks
from loaderspec._storage import Paths, find_files, fingerprint_files
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import BatchDataset, Traits, compared_on_resume
from loaderspec.specs._order import Plan, Rows

__all__ = ["spec"]


@compared_on_resume(but=("keys",))
def spec(path: Paths, *, keys: str | Sequence[str], shuffle: bool = True, drop_last: bool = True) -> DataloaderSpec:
    """Batches that map each of `keys` to its rows, with the values and dtype that h5py gives.

    Args:
        path: A file, folder, glob or list of them. Files are joined along the first axis.
        keys: Arrays with equal first axes. Strings come as lists of bytes, and compound types as a dict by field.
    """
    return _Hdf5(path, [keys] if isinstance(keys, str) else list(keys)).as_spec(shuffle=shuffle, drop_last=drop_last)


class _Hdf5(BatchDataset):
    def __init__(self, path: Paths, keys: list[str]) -> None:
        if not keys:
            raise DataError("keys is empty. Name the arrays to read.")
        self.files = find_files(path, HDF5_SUFFIXES)
        self.arrays = Hdf5Reader().open(self.files, keys)
        self._first = self.arrays[keys[0]]

    def __len__(self) -> int:
        return len(self._first)

    def read(self, rows: Rows) -> dict[str, Any]:
        indices = rows.indices
        return {key: _to_field(array.take(indices)) for key, array in self.arrays.items()}

    @property
    def traits(self) -> Traits:
        return Traits(plan=self._plan, values_of=self._values_of)

    def _plan(self) -> Plan:
        return Plan(len(self), blocks=hdf5_blocks(list(self.arrays.values()), [range(len(self))]))

    def _values_of(self, name: str) -> np.ndarray | None:
        return self.arrays[name].span(0, len(self)) if name in self.arrays else None

    def fingerprint(self) -> dict[str, Any]:
        return {"keys": sorted(self.arrays), "content": fingerprint_files(self.files)}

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
