"""Named arrays in one HDF5 file or many."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

from loaderspec._errors import DataError, refuse_idle_options
from loaderspec._formats import (
    HDF5_SUFFIXES,
    ArrayRows,
    Hdf5Reader,
    JoinedArray,
    Ordering,
    bring_to_hand,
    decoded,
    find_array_files,
)
from loaderspec._storage import Paths
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import Dataset, Traits, compared_on_resume
from loaderspec.specs._order import Rows

__all__ = ["spec"]

_NETCDF_SUFFIXES = (".nc", ".nc4")


@compared_on_resume(but=("keys", "window", "decode", "units"))
def spec(
    path: Paths,
    *,
    keys: str | Sequence[str],
    decode: bool = True,
    units: Mapping[str, str | None] | None = None,
    order: Literal["full", "blocks"] | None = None,
    window: int | None = None,
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Batches that map each of `keys` to its rows, in HDF5 or NetCDF-4.

    Args:
        path: A file, folder, glob or list of them. Files are joined along the first axis, part-2 before part-10.
        keys: Arrays with equal first axes. Strings come as lists of bytes, and compound types as a dict by field.
        decode: Apply each file's `scale_factor`, `add_offset`, `_Unsigned` and `units`, and give NaN for its
            `_FillValue` and `missing_value`. False gives the numbers as they are stored.
        units: By key, the units to give times in, such as "hours since 2000-01-01". By default the first file's. None
            for a key confirms that its files' units are the same, however they are spelled.
        order: "blocks" shuffles `window` blocks together, so that each machine reads only its share.
    """
    refuse_idle_options("with decode=False", units=units and not decode)
    names = [keys] if isinstance(keys, str) else list(keys)
    dataset = _Hdf5(path, names, Ordering(order, window).decided(), decode, units or {})
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last)


class _Hdf5(Dataset):
    def __init__(
        self, path: Paths, keys: list[str], ordering: Ordering, decodes: bool, units: Mapping[str, str | None]
    ) -> None:
        if not keys:
            raise DataError("keys is empty. Name the arrays to read.")
        files, as_text = find_array_files(path, HDF5_SUFFIXES, _NETCDF_SUFFIXES)
        bring_to_hand(files, ordering)
        self.arrays: dict[str, JoinedArray] = {}
        self.units: dict[str, str] = {}
        # What decoding does to each array whose values it changes.
        self.decoding: dict[str, list[str]] = {}
        for key, stored in Hdf5Reader().parts(files, keys).items():
            parts, unit, steps = decoded(stored, key, units) if decodes else (stored, None, [])
            self.arrays[key] = JoinedArray(parts, repr(key), widens=True)
            if unit:
                self.units[key] = unit
            if steps:
                self.decoding[key] = [f"units: {unit}" if step == "units" else step for step in steps]
        self.rows = self.stored_in = ArrayRows(files, self.arrays, ordering, files_as_text=as_text)
        self.options, self._given_units = {"order": ordering.order}, dict(units)

    def __len__(self) -> int:
        return len(self.rows.first)

    def read(self, rows: Rows) -> dict[str, Any]:
        return {key: _to_field(self.rows.take(key, rows.indices)) for key in self.arrays}

    @property
    def traits(self) -> Traits:
        units = self._given_units or self.units
        return Traits(
            plan=lambda: self.rows.plan([range(len(self))]),
            values_of=self._values_of,
            learned={"units": units} if units else {},
            meanings=lambda: {f"units of {key!r}": unit for key, unit in self.units.items()},
        )

    def _values_of(self, name: str) -> np.ndarray | None:
        return self.arrays[name].span(0, len(self)).copy() if name in self.arrays else None

    def source_records(self) -> np.ndarray | None:
        return self.rows.records()

    def fingerprint(self) -> dict[str, Any]:
        facts = {"keys": sorted(self.arrays), "content": self.rows.fingerprint()}
        return {**facts, "decoded": self.decoding} if self.decoding else facts


def _to_field(values: np.ndarray) -> Any:
    if values.dtype.names:
        return {name: _to_field(values[name].copy()) for name in values.dtype.names}
    if values.dtype.kind == "O" and not isinstance(values.flat[0], (str, bytes)):
        # Sequences of varying length stay in an array, whose first axis is plainly the rows. A chunk keeps its own.
        return copy.deepcopy(values)
    if values.dtype.kind in "OSUV":
        return values.tolist()
    # torch has no extended floats.
    return values if values.dtype.char in "gG" else torch.from_numpy(values)
