"""Named arrays in one HDF5 file or many: `arrays`, for those formats alone and along the first axis."""

from collections.abc import Mapping, Sequence
from typing import Literal

from loaderspec import extend
from loaderspec.datasets._arrays import Arrays
from loaderspec.extend import DataloaderSpec, Paths

__all__ = ["spec"]


@extend.compared_on_resume(but=("keys", "window", "decode", "units"))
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
    names = [keys] if isinstance(keys, str) else list(keys)
    files = extend.ArrayFiles(path, names, decode=decode, units=units, order=order, window=window, only_hdf5=True)
    return Arrays(files, units).as_spec(shuffle=shuffle, drop_last=drop_last)
