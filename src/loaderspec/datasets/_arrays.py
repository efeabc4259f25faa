"""The dataset of `arrays` and `hdf5`: whole rows, or a patch of each."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from loaderspec import extend
from loaderspec.extend import DataError

Patch = Sequence[int] | Mapping[str | int, int]


class Arrays(extend.Dataset):
    """Gives a dict by key. `units` are those that the user asked for."""

    def __init__(self, files: extend.ArrayFiles, units: Mapping[str, str | None] | None) -> None:
        self.arrays, self.stored_in, self._given_units = files, files.stored_in, dict(units or {})
        self.options = {"order": files.order}

    def __len__(self) -> int:
        return len(self.arrays)

    def read(self, rows: extend.Rows) -> dict[str, Any]:
        return {key: _to_field(self.arrays.take(key, rows.indices)) for key in self.arrays.keys}

    @property
    def traits(self) -> extend.Traits:
        units = self._given_units or self.arrays.units
        return extend.Traits(
            plan=self.arrays.plan,
            values_of=lambda name: self.arrays.regions() if name == extend.REGION else self.arrays.whole(name),
            time=self.arrays.time,
            learned={"units": units} if units else {},
            meanings=lambda: {f"units of {key!r}": unit for key, unit in self.arrays.units.items()},
        )

    def source_records(self) -> np.ndarray | None:
        return self.arrays.records()

    def file_bounds(self) -> np.ndarray:
        return self.arrays.bounds[:-1]

    def fingerprint(self) -> dict[str, Any]:
        return self.arrays.fingerprint()


class Patches(Arrays):
    """Gives the same patch of every key's row: one that the row's key draws, or else the middle one."""

    def __init__(
        self, files: extend.ArrayFiles, units: Mapping[str, str | None] | None, patch: Patch, is_random: bool
    ) -> None:
        super().__init__(files, units)
        self.is_augmented = is_random
        given = list(patch.values() if isinstance(patch, Mapping) else patch)
        self._size = np.array([extend.check_count("Each size of patch", size) for size in given], np.int64)
        # For each key, which of a row's axes each of the patch's axes is.
        self._axes = {key: _axes_of(files, key, patch) for key in files.keys}
        # For each file, how many places a patch can start at along each of its axes.
        self._room = np.stack([self._extent(at, patch) for at in range(len(given))], axis=1) - self._size + 1
        self._shapes = {key: self._shape_of(key) for key in files.keys}

    def _extent(self, at: int, patch: Patch) -> np.ndarray:
        """Returns each file's size along one of the patch's axes."""
        name = list(patch)[at] if isinstance(patch, Mapping) else at - len(patch)
        found = {key: self.arrays.row_shapes(key)[:, axes[at]] for key, axes in self._axes.items() if at in axes}
        if not found:
            raise DataError(f"patch names the axis {name!r}, which no array's rows have. Check it, and the keys.")
        extents = np.stack(list(found.values()))
        for file in np.flatnonzero((extents != extents[0]).any(axis=0) | (extents[0] < self._size[at])).tolist():
            sizes = dict(zip(found, extents[:, file].tolist()))
            raise DataError(
                f"{self.locate(int(self.arrays.bounds[file]))}: along axis {name!r} the arrays have the sizes {sizes}, "
                f"but a patch needs one size of at least {self._size[at]}. Give a smaller patch; or to cut other axes, "
                "a mapping from their names or numbers to sizes."
            )
        return extents[0]

    def _shape_of(self, key: str) -> tuple[int, ...]:
        shapes = self.arrays.row_shapes(key)
        for at, axis in self._axes[key].items():
            shapes[:, axis] = self._size[at]
        if len(distinct := np.unique(shapes, axis=0) if shapes.size else shapes[:1]) > 1:
            raise DataError(
                f"The files' patches of {key!r} would have the shapes {distinct.tolist()}. Cut every axis that differs."
            )
        return tuple(distinct[0].tolist())

    def read(self, rows: extend.Rows) -> dict[str, Any]:
        room = self._room[self.arrays.bounds.searchsorted(rows.indices, "right") - 1]
        starts = (room - 1) // 2
        if self.is_augmented:
            starts = (extend.uniform(rows.keys[:, None], np.arange(len(self._size))) * room).astype(np.int64)
        batch = {}
        for key, shape in self._shapes.items():
            corners = np.zeros((len(rows), len(shape)), np.int64)
            corners[:, list(self._axes[key].values())] = starts[:, list(self._axes[key])]
            batch[key] = _to_field(self.arrays.boxes(key, rows.indices, corners, shape))
        return batch


def _axes_of(files: extend.ArrayFiles, key: str, patch: Patch) -> dict[int, int]:
    count, names = files.row_shapes(key).shape[1], files.dimensions(key) or ()
    if not isinstance(patch, Mapping):
        return {at: count - len(patch) + at for at in range(len(patch))} if count >= len(patch) else {}
    axes = {}
    for at, axis in enumerate(patch):
        if axis in names:
            axes[at] = names.index(str(axis))
        elif isinstance(axis, int) and -count <= axis < count:
            axes[at] = axis % count
    return axes


def _to_field(values: np.ndarray) -> Any:
    if values.dtype.names:
        return {name: _to_field(values[name].copy()) for name in values.dtype.names}
    if values.dtype.kind == "O" and not isinstance(values.flat[0], (str, bytes)):
        # Sequences of varying length stay in an array, whose first axis is plainly the rows. A chunk keeps its own.
        return copy.deepcopy(values)
    if values.dtype.kind in "OSTUV":
        return values.tolist()
    # torch has neither times nor extended floats.
    values = values.view(np.int64) if values.dtype.kind in "mM" else values
    return values if values.dtype.char in "gG" else torch.from_numpy(values)
