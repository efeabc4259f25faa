"""Named arrays in files of any format, joined along one axis and decoded as xarray does."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from loaderspec._errors import DataError, listing, refuse_idle_options, suggest
from loaderspec._formats.array_rows import ArrayRows
from loaderspec._formats.arrays import JoinedArray, StoredArray
from loaderspec._formats.blocks import Ordering
from loaderspec._formats.containers import Container, open_containers
from loaderspec._formats.conventions import decoded, units_of
from loaderspec._formats.grids import Grid, GridRows
from loaderspec._formats.zarr_arrays import ZarrArray
from loaderspec._storage import Memo, Paths, fingerprint_files
from loaderspec.specs._batch import empty
from loaderspec.specs._contract import digest
from loaderspec.specs._order import Plan, group_by, part_of

Axis = int | str | None
_ARRAYS_PROBED = 16


class ArrayFiles:
    """The rows of arrays in Zarr, NetCDF-4, HDF5, `.npy` or `.npz`. The arguments are those of `arrays.spec`.

    Args:
        reads_boxes: Whether `boxes` will be used in place of `take`. Files may then differ in the size of their rows.
        only_hdf5: Whether to pass over files of the other formats.

    Attributes:
        keys: The arrays' names.
        bounds: File i has rows `bounds[i]` to `bounds[i + 1]`.
        units: By key, the units that its values come in.
        stored_in: What a dataset of these rows sets as its own `stored_in`, to have them fetched ahead and located.
    """

    stored_in: ArrayRows | GridRows

    def __init__(
        self,
        path: Paths,
        keys: Sequence[str] | None = None,
        axis: Axis = 0,
        *,
        decode: bool = True,
        units: Mapping[str, str | None] | None = None,
        order: Literal["full", "blocks"] | None = None,
        window: int | None = None,
        reads_boxes: bool = False,
        only_hdf5: bool = False,
    ) -> None:
        if keys is not None and not keys:
            raise DataError("keys is empty. Name the arrays to read.")
        refuse_idle_options("with decode=False", units=units and not decode)
        ordering = Ordering(order, window)
        containers, files, as_text = open_containers(
            path, keys, ordering if order else ordering._replace(order="full"), only_hdf5
        )
        dimension = axis if isinstance(axis, str) else _dimension_at(containers[0], axis, are_chosen=keys is not None)
        by_name = dimension if isinstance(axis, str) or keys is None else None
        axes = [_row_axes(each, axis if by_name is None else by_name, keys is not None) for each in containers]
        _check_alike(containers, axes, dimension, checks_names=not only_hdf5)
        self.keys = list(axes[0])
        self._others = partial(ArrayFiles, path, axis=dimension or axis, order=order, only_hdf5=only_hdf5)
        # It would take whatever name it was asked for by.
        self._is_one_bare_array = containers[0].is_bare and len(containers) == len(files or containers)
        stored = {key: [each.arrays[key] for each in containers] for key in self.keys}
        self._zarrs = [part for parts in stored.values() for part in parts if isinstance(part, ZarrArray)]
        self._are_bools = {key for key in self.keys if decode and not only_hdf5 and _is_bool(stored[key][0])}
        is_plain = not reads_boxes and all(_lies_by_rows(each, own) for each, own in zip(containers, axes))
        held = Memo(0)
        grids = {key: [Grid(part, own[key], held) for part, own in zip(parts, axes)] for key, parts in stored.items()}
        self._decode(stored if is_plain else grids, units or {}, decode)
        joined = (
            {}
            if reads_boxes
            else {key: JoinedArray(parts, repr(key), widens=True) for key, parts in self.parts.items()}
        )
        if is_plain:
            self.stored_in = ArrayRows(files, joined, ordering.decided(), files_as_text=as_text)
        else:
            places = [each.place for each in containers]
            self.stored_in = GridRows(grids, places, files, held, ordering, reads_boxes)
        self.bounds = np.cumsum([0, *(part.rows for part in self.parts[self.keys[0]])])
        self.grids, self._dimension = grids, dimension
        self._regions = [_region_of(each, dimension) for each in containers]

    def _decode(
        self, stored: Mapping[str, Sequence[StoredArray]], units: Mapping[str, str | None], decodes: bool
    ) -> None:
        self.parts: dict[str, Sequence[StoredArray]] = {}
        self.units: dict[str, str] = {}
        # What decoding does to each array whose values it changes.
        self._decoding: dict[str, list[str]] = {}
        for key, parts in stored.items():
            self.parts[key], unit, steps = decoded(parts, key, units) if decodes else (parts, None, [])
            if unit:
                self.units[key] = unit
            if steps:
                self._decoding[key] = [f"units: {unit}" if step == "units" else step for step in steps]
        self._dtypes = {
            key: max(parts, key=lambda part: part.dtype.itemsize).dtype for key, parts in self.parts.items()
        }

    def __len__(self) -> int:
        return int(self.bounds[-1])

    @property
    def order(self) -> str | None:
        return self.stored_in.ordering.order

    def time(self) -> str | None:
        """Returns the name of the rows' coordinate, if that is a time."""
        if self._dimension is None or (arrays := self._with(self._dimension)) is None:
            return None
        part = arrays.grids[self._dimension][0]
        return self._dimension if part.dtype.kind == "M" or " since " in (units_of(part) or "") else None

    def regions(self) -> np.ndarray | None:
        """Returns a number for each row that stands for its file's coordinates, or None if all have the same."""
        names, numbers = np.unique(self._regions, return_inverse=True)
        return np.repeat(numbers, np.diff(self.bounds)) if len(names) > 1 else None

    def dimensions(self, key: str) -> tuple[str, ...] | None:
        """Returns the names of a row's axes, if the files have any."""
        return (names := self.grids[key][0].dimensions) and names[1:]

    def row_shapes(self, key: str) -> np.ndarray:
        """Returns the shape of a row in each file, one below the other."""
        shapes = [part.shape[1:] for part in self.parts[key]]
        if len(set(map(len, shapes))) > 1:
            raise DataError(f"Files disagree on the number of axes of {key!r}: {listing(set(shapes))}. Leave one out.")
        return np.array(shapes, np.int64).reshape(len(shapes), -1)

    def take(self, key: str, rows: np.ndarray) -> np.ndarray:
        """Returns these rows of one array, as a new array."""
        if isinstance(self.stored_in, ArrayRows):
            values = self.stored_in.take(key, rows)
        else:
            values = self._by_file(key, rows, lambda part, slots, own: part.take(own))
        return values.astype(bool) if key in self._are_bools else values

    def boxes(self, key: str, rows: np.ndarray, corners: np.ndarray, size: Sequence[int]) -> np.ndarray:
        """Returns a box of this `size` from each row. `corners` has, for each, where it starts along every axis."""
        values = self._by_file(key, rows, lambda part, slots, own: part.boxes(own, corners[slots], size))
        return values.astype(bool) if key in self._are_bools else values

    def _by_file(self, key: str, rows: np.ndarray, read: Any) -> np.ndarray:
        groups, dtype = group_by(part_of(self.bounds, rows)), self._dtypes[key]
        pieces = [read(self.parts[key][part], slots, rows[slots] - self.bounds[part]) for part, slots in groups]
        if len(pieces) == 1:
            return pieces[0].astype(dtype, copy=False)
        out = empty((len(rows), *pieces[0].shape[1:]), dtype)
        for (_, slots), piece in zip(groups, pieces):
            out[slots] = piece
        return out

    def whole(self, key: str) -> np.ndarray | None:
        """Returns all the rows of an array, even of one that is not among the keys, or None if there is no such."""
        if (arrays := self._with(key)) is None:
            return None
        return np.concatenate([part.span(0, part.rows) for part in arrays.parts[key] if part.rows])

    def _with(self, key: str) -> "ArrayFiles | None":
        if key in self.keys:
            return self
        if self._is_one_bare_array:
            return None
        try:
            others = self._others([key])
        except DataError:
            return None
        return others if np.array_equal(others.bounds, self.bounds) else None

    def plan(self) -> Plan:
        """Returns the plan of a dataset of these rows, for its traits."""
        return (
            self.stored_in.plan([range(len(self))]) if isinstance(self.stored_in, ArrayRows) else self.stored_in.plan()
        )

    def records(self) -> np.ndarray | None:
        """Returns the `source_records` of such a dataset."""
        return self.stored_in.records() if isinstance(self.stored_in, ArrayRows) else None

    def fingerprint(self) -> dict[str, Any]:
        if isinstance(self.stored_in, ArrayRows):
            content = self.stored_in.fingerprint()
        elif self._zarrs:
            content = digest([array.sample() for array in self._zarrs[:: max(1, len(self._zarrs) // _ARRAYS_PROBED)]])
        else:
            content = fingerprint_files(self.stored_in.files, is_spread=self.stored_in.ordering.is_by_blocks)
        facts = {"keys": sorted(self.keys), "content": content}
        return {**facts, "decoded": self._decoding} if self._decoding else facts


def _region_of(container: Container, dimension: str | None) -> str:
    """Names where a file's rows lie. It has five digits, since coordinates may be stored in either precision."""
    others = sorted(item for item in container.coordinates.items() if item[0] != dimension)
    return str([(name, f"{first:.5g}", f"{second:.5g}") for name, (first, second) in others])


def _is_bool(array: StoredArray) -> bool:
    """Whether xarray has stored truth values as bytes."""
    return array.dtype == np.int8 and array.attributes.get("dtype") in ("bool", b"bool")


def _lies_by_rows(container: Container, axes: Mapping[str, int | None]) -> bool:
    """Whether each row is stored in one piece, in the file that it is said to come from."""
    arrays = (container.arrays[key] for key in axes)
    return container.place.name[-4:].lower() != ".npz" and all(
        axis == 0 and array.takes_rows for axis, array in zip(axes.values(), arrays)
    )


def _dimension_at(container: Container, axis: int | None, are_chosen: bool) -> str | None:
    """Returns the name of that axis in the arrays that have the most axes, if they have names and agree."""
    named = [array.dimensions for array in container.arrays.values() if array.dimensions]
    most = max(map(len, named), default=0)
    if axis is None or len(named) < len(container.arrays) or not -most <= axis < most:
        return None
    names = sorted({dimensions[axis] for dimensions in named if len(dimensions) == most})
    if len(names) > 1 and not are_chosen:
        raise DataError(
            f"{container.place}: axis {axis} may be any of {listing(names)}. Give axis as one of those names."
        )
    return names[0] if len(names) == 1 else None


def _row_axes(container: Container, axis: Axis, are_chosen: bool) -> dict[str, int | None]:
    """Returns each array's axis of rows. Unless they `are_chosen`, those that lack a named dimension are left out."""
    place, arrays = container.place, container.arrays
    axes: dict[str, int | None] = {}
    for key, array in arrays.items():
        names, count = array.dimensions or (), len(array.shape)
        if axis is None:
            axes[key] = None
        elif isinstance(axis, str) and axis in names:
            axes[key] = names.index(axis)
        elif not isinstance(axis, str) and -count <= axis < count:
            axes[key] = axis % count
        elif are_chosen or not isinstance(axis, str):
            has = f"the dimensions {listing(names)}" if names else f"{count} axes without names"
            raise DataError(f"{place}: {key!r} has {has}, and so no axis {axis!r}. Give another axis, or other keys.")
    if not axes:
        known = sorted({name for array in arrays.values() for name in array.dimensions or ()})
        raise DataError(f"{place} has no dimension {axis!r}. {suggest(axis, known) if known else 'Give a number.'}")
    lengths = {key: 1 if at is None else arrays[key].shape[at] for key, at in axes.items()}
    if len(set(lengths.values())) > 1:
        raise DataError(f"{place}: the arrays differ in their rows: {lengths}. Name ones of equal length.")
    return axes


def _check_alike(
    containers: Sequence[Container], axes: Sequence[Mapping[str, Any]], dimension: str | None, checks_names: bool
) -> None:
    """Refuses files that have other arrays, or in which the same cell of a row is another place."""
    first = containers[0]
    for other, own in zip(containers[1:], axes[1:]):
        if own.keys() != axes[0].keys():
            lacking = listing(own.keys() ^ axes[0].keys())
            raise DataError(f"Only one of {first.place} and {other.place} has {lacking}. Name in keys what all have.")
        for key in own if checks_names else ():
            ours, theirs = (
                [name for name in each.arrays[key].dimensions or () if name != dimension] for each in (first, other)
            )
            both = {name: (first.coordinates.get(name), other.coordinates.get(name)) for name in ours}
            turned = [name for name, (a, b) in both.items() if a and b and (a[0] < a[1]) != (b[0] < b[1])]
            if turned or (ours != theirs and sorted(ours) == sorted(theirs)):
                cause = f"{turned[0]} runs the other way" if turned else f"its dimensions are {ours} and {theirs}"
                raise DataError(f"{first.place} and {other.place} disagree on {key!r}: {cause}. Write both alike.")
