"""Finding the files and stores of arrays that a path names, and opening the arrays of each."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import h5py
import numpy as np

from loaderspec._errors import DataError, MissingFileError, listing, suggest
from loaderspec._formats.array_rows import find_array_files
from loaderspec._formats.arrays import StoredArray
from loaderspec._formats.blocks import Ordering
from loaderspec._formats.hdf5 import HDF5_SUFFIXES, Hdf5Reader, bring_to_hand, open_hdf5
from loaderspec._formats.npy import npz_members, open_member, open_npy
from loaderspec._formats.zarr_arrays import ZarrArray, is_zarr, open_zarr, zarr_members
from loaderspec._storage import File, Folder, Paths, entries_of, for_each_file, matches_of, natural, refuse_mixed_splits

HDF5_KINDS = HDF5_SUFFIXES, (".nc", ".nc4")
_NO_VARIABLE = "This is a netCDF dimension but not a netCDF variable"


class Container(NamedTuple):
    """The arrays that have the same rows: those of a file or a store, or one bare array for each key.

    Attributes:
        coordinates: For each named dimension that has coordinates, the first two.
    """

    place: File | Folder
    arrays: dict[str, StoredArray]
    coordinates: Mapping[str, tuple[float, ...]] = {}
    is_bare: bool = False


class Found(NamedTuple):
    """What a path holds. `as_text` are the files sorted as text, if that is another order."""

    containers: list[Container]
    files: list[File]
    as_text: list[File] | None = None


def open_containers(path: Paths, keys: Sequence[str] | None, ordering: Ordering, only_hdf5: bool) -> Found:
    """Opens the arrays with these keys, or all that are not scalars."""
    if not only_hdf5 and (stores := _zarr_stores(path)):
        opened = [open_zarr(store) for store in stores]
        if all(hasattr(each, "shape") for each in opened):
            return Found(_bare(dict(zip(stores, map(ZarrArray, stores, opened))), keys), [])
        return Found([_of_zarr(store, each, keys, len(stores) > 1) for store, each in zip(stores, opened)], [])
    files, as_text = find_array_files(path, *HDF5_KINDS, *([] if only_hdf5 else [(".npy",), (".npz",)]))
    bring_to_hand(files, ordering)
    if not only_hdf5 and all(file.suffix == ".npy" for file in files):
        return Found(_bare(dict(zip(files, for_each_file(open_npy, files))), keys), files)
    reader = Hdf5Reader()
    containers = [
        _of_npz(file, keys) if file.suffix == ".npz" else _of_hdf5(file, keys, reader, len(files) > 1 and not only_hdf5)
        for file in files
    ]
    return Found(containers, files, as_text)


def _zarr_stores(path: Paths) -> list[Folder]:
    stores = []
    for entry in entries_of(path):
        if File(entry).suffix in (*HDF5_KINDS[0], *HDF5_KINDS[1], ".npy", ".npz"):
            return []
        # Asked first, since looking into a remote store would list all its chunks.
        if is_zarr(folder := Folder(entry).absolute()):
            stores.append(folder)
            continue
        folders = [match for match in matches_of(entry) if isinstance(match, Folder)]
        found = [each for top in folders for each in ([top] if is_zarr(top) else sorted(top.folders(), key=natural))]
        found = list(filter(is_zarr, found))
        refuse_mixed_splits(entry, [store.name for store in found], "Name the stores of one split, or list them")
        if not found and stores:
            raise DataError(f"{entry} is no Zarr store, as {stores[0]} is. Read them as a concat of two specs.")
        stores += found
    if len(set(stores)) < len(stores):
        raise DataError(f"{listing(stores)} name a store twice, which would count its rows twice. Name each once.")
    return stores


def _bare(arrays: Mapping[Any, StoredArray | None], keys: Sequence[str] | None) -> list[Container]:
    """Names arrays for their files. Those whose names differ only in a closing number are parts of one."""
    by_key: dict[str, list[tuple[File | Folder, StoredArray]]] = {}
    for place, array in arrays.items():
        if array is None:
            raise DataError(f"{place} holds a scalar, which has no rows. Leave it out.")
        stem = re.sub(r"\.(npy|zarr)$", "", place.name, flags=re.IGNORECASE)
        key = re.sub(r"([-_. ]*\d+|-of)+$", "", stem) if len(arrays) > 1 else stem
        by_key.setdefault(key or "data", []).append((place, array))
    if keys is not None and len(keys) == 1 and keys[0] not in by_key and _are_alike(list(arrays.values())):
        by_key = {keys[0]: [part for parts in by_key.values() for part in parts]}
    chosen = _chosen(next(iter(arrays)).parent, keys, by_key)
    if len({len(by_key[key]) for key in chosen}) > 1:
        counts = {key: len(by_key[key]) for key in chosen}
        raise DataError(f"The files' names give these keys, with unequal numbers of files: {counts}. Choose with keys.")
    return [
        Container(parts[0][0], {key: array for key, (_, array) in zip(chosen, parts)}, is_bare=True)
        for parts in zip(*(by_key[key] for key in chosen))
    ]


def _are_alike(arrays: Sequence[Any]) -> bool:
    return len({(len(array.shape), array.dtype) for array in arrays}) == 1


def _chosen(place: object, keys: Sequence[str] | None, names: Any) -> list[str]:
    for key in (key for key in keys or () if key not in names):
        hint = suggest(key, names)
        raise DataError(
            f"{place} has no array {key!r}. Its keys are: {listing(names)}. {hint * hint.startswith('Did')}"
        )
    if not (chosen := list(names if keys is None else keys)):
        raise MissingFileError(f"{place} holds no arrays. Check the path.")
    return chosen


def _with_rows(place: object, keys: Sequence[str] | None, opened: Mapping[str, StoredArray | None]) -> dict[str, Any]:
    for key in (key for key in keys or () if opened[key] is None):
        raise DataError(f"{place}: {key!r} is a scalar, so it has no rows. Leave it out of the keys.")
    return {key: array for key, array in opened.items() if array is not None}


def _of_npz(file: File, keys: Sequence[str] | None) -> Container:
    members = npz_members(file)
    opened = {key: open_member(file, members[key]) for key in _chosen(file, keys, members)}
    return Container(file, _with_rows(file, keys, opened))


def _of_zarr(store: Folder, group: Any, keys: Sequence[str] | None, is_one_of_several: bool) -> Container:
    if hasattr(group, "shape"):
        raise DataError(f"{store} is a bare array, and other stores are groups. Read them as a concat of two specs.")
    members = {key: group.get(key) for key in keys or ()}
    if keys is None or not all(hasattr(member, "shape") for member in members.values()):
        members = zarr_members(group)
    opened = {
        key: ZarrArray(store, members[key]) if members[key].shape else None for key in _chosen(store, keys, members)
    }
    arrays = _with_rows(store, keys, opened)
    return Container(store, arrays, _first_coordinates(arrays, group.get) if is_one_of_several else {})


def _of_hdf5(file: File, keys: Sequence[str] | None, reader: Hdf5Reader, is_one_of_several: bool) -> Container:
    with open_hdf5(file) as opened:
        names: list[str] = []
        if keys is None:
            opened.visititems(lambda name, item: names.append(name) if _is_variable(item) else None)
        arrays = {key: reader.array(opened, file, key) for key in _chosen(file, None, names if keys is None else keys)}
        for key, array in arrays.items():
            array.dimensions = _dimensions_of(opened[key])
        return Container(file, arrays, _first_coordinates(arrays, opened.get) if is_one_of_several else {})


def _is_variable(item: Any) -> bool:
    return isinstance(item, h5py.Dataset) and bool(item.shape) and _NO_VARIABLE not in str(item.attrs.get("NAME"))


def _dimensions_of(dataset: h5py.Dataset) -> tuple[str, ...] | None:
    """Returns the names that NetCDF, or HDF5's own labels, give the axes."""
    with suppress(OSError, RuntimeError, KeyError, AttributeError):
        if dataset.is_scale and dataset.ndim == 1:
            return (dataset.name.rpartition("/")[2],)
        names = tuple(axis[0].name.rpartition("/")[2] if len(axis) else axis.label for axis in dataset.dims)
        return names if all(names) else None
    return None


def _first_coordinates(arrays: Mapping[str, StoredArray], find: Callable[[str], Any]) -> dict[str, tuple[float, ...]]:
    found = {name: find(name) for array in arrays.values() for name in array.dimensions or ()}
    lines = {name: item for name, item in found.items() if getattr(item, "ndim", 0) == 1}
    starts = {name: np.asarray(item[:2]) for name, item in lines.items() if item.shape[0] > 1}
    return {name: tuple(start.tolist()) for name, start in starts.items() if start.dtype.kind in "iuf"}
