"""Named arrays in Zarr, NetCDF-4, HDF5 or NumPy's files."""

from collections.abc import Mapping, Sequence
from typing import Literal

from loaderspec import extend
from loaderspec.datasets._arrays import Arrays, Patches
from loaderspec.extend import DataError, DataloaderSpec, Paths

__all__ = ["spec"]


@extend.compared_on_resume(but=("keys", "window", "decode", "units"))
def spec(
    path: Paths,
    *,
    keys: str | Sequence[str] | None = None,
    axis: int | str | None = 0,
    decode: bool = True,
    units: Mapping[str, str | None] | None = None,
    patch: Sequence[int] | Mapping[str | int, int] | None = None,
    augment: bool = True,
    order: Literal["full", "blocks"] | None = None,
    window: int | None = None,
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Batches that map each of `keys` to its rows, with the values that xarray gives.

    Args:
        path: A Zarr store, a file of NetCDF-4, HDF5, `.npy` or `.npz`, or a folder, glob or list of them. They are
            joined along `axis`, part-2 before part-10.
        keys: The arrays to read. Defaults to all that have that axis. A bare array's key is its file's name.
        axis: The axis, or the name of the dimension, along which the rows lie. With None, each file is one row.
        decode, units: As in `hdf5.spec`: each file's scale, offset and fill values are applied, and times get one unit.
        patch: The size of a patch to cut from each row: along its last axes, or by their names or numbers. Every key
            gets the same patch, and only its chunks are read.
        augment: Whether the patch is drawn at random, or else is the middle one, as it is in evaluation.
        order: "blocks" shuffles `window` blocks of whole chunks together. That is the default for over 256 MiB whose
            chunks hold several rows.
    """
    if patch is not None and (isinstance(patch, (int, str)) or not patch):
        raise DataError(f"patch is {patch!r}. Give a size for each axis to cut, such as [64, 64].")
    names = [keys] if isinstance(keys, str) else keys
    files = extend.ArrayFiles(
        path, names, axis, decode=decode, units=units, order=order, window=window, reads_boxes=patch is not None
    )
    dataset = Arrays(files, units) if patch is None else Patches(files, units, patch, is_random=augment)
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last)
