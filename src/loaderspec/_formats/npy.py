"""NumPy's `.npy` files and `.npz` archives, as arrays that are mapped where they lie."""

import io
import struct
import zipfile
import zlib

import numpy as np

from loaderspec._errors import DataError
from loaderspec._formats.arrays import MappedArray, StoredArray
from loaderspec._storage import File, FileInputs, Folder, cached

_HEADER_BYTES = 64 << 10
# A zip member's own header, which ends with the lengths of two texts that come before its data.
_MEMBER_HEADER = struct.Struct("<26xHH")


class _Transposed(StoredArray):
    """An array in Fortran's order, which is stored with its axes reversed."""

    def __init__(self, stored: MappedArray) -> None:
        super().__init__(stored.file, stored.shape[::-1], stored.stored_dtype)
        self._stored = stored

    def whole(self) -> np.ndarray:
        return self._stored.whole().T


def open_npy(file: File, start: int = 0, name: object = None) -> StoredArray | None:
    """Opens the array that begins at byte `start`, or returns None for a scalar. Errors call it `name`."""
    head = io.BytesIO(file.fetched(start, min(file.size, start + _HEADER_BYTES)).tobytes())
    try:
        is_first_version = np.lib.format.read_magic(head) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(head)
    except (ValueError, EOFError) as error:
        raise DataError(f"{name or file} is truncated or is not a .npy array ({error}). Save it again.") from error
    if dtype.hasobject:
        raise DataError(
            f"{name or file} holds pickled objects, which are never loaded. Save arrays of numbers or text."
        )
    if not shape:
        return None
    array = MappedArray(file, shape[::-1] if is_fortran else shape, dtype, start + head.tell())
    if file.size < array.end:
        raise file.truncated(file.size, array.end)
    return _Transposed(array) if is_fortran else array


def npz_members(file: File) -> dict[str, zipfile.ZipInfo]:
    try:
        with file.open() as stream, zipfile.ZipFile(stream) as archive:
            return {each.filename[:-4]: each for each in archive.infolist() if each.filename.endswith(".npy")}
    except zipfile.BadZipFile as error:
        raise DataError(f"{file} is truncated or is not a .npz archive ({error}). Save it again.") from error


def open_member(file: File, member: zipfile.ZipInfo) -> StoredArray | None:
    """Opens an array of a `.npz`. A compressed one is first unpacked into the cache."""
    name = f"{member.filename} in {file}"
    if member.compress_type == zipfile.ZIP_STORED:
        header = file.fetched(member.header_offset, member.header_offset + _MEMBER_HEADER.size)
        return open_npy(file, member.header_offset + len(header) + sum(_MEMBER_HEADER.unpack(header.tobytes())), name)

    def unpack(folder: Folder) -> None:
        try:
            with (
                file.open() as stream,
                zipfile.ZipFile(stream).open(member) as packed,
                folder.file("a.npy").create() as out,
            ):
                out.writelines(iter(lambda: packed.read(1 << 20), b""))
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise DataError(f"{name} is damaged ({error}). Save it again.") from error

    unpacked = cached("unpacked", [FileInputs([file], by_version=True), member.filename], unpack, is_shared=False)
    return open_npy(unpacked.file("a.npy").pinned(), name=name)
