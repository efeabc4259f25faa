"""Megatron's token files: a bare `.bin`, and an `.idx` that says what it holds."""

import struct

import numpy as np

from loaderspec._errors import DataError
from loaderspec._formats.arrays import MappedArray
from loaderspec._storage import File

# A mark, the version, the tokens' type, and the numbers of sequences and of documents' bounds.
_HEADER = struct.Struct("<9sQBQQ")
_MARK = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def megatron_index_of(file: File) -> File | None:
    """Returns the `.idx` beside a file if it begins as Megatron's do. Other tools write files of that name too."""
    index = file.sibling(f"{file.name[:-4]}.idx")
    return index if index.exists() and index.read(_HEADER.size).startswith(_MARK[:7]) else None


def open_megatron(file: File, index: File) -> MappedArray:
    """Returns all of a file's sequences end to end. It reads only the index's header and its last entry."""
    if len(header := index.read(_HEADER.size)) < _HEADER.size:
        raise index.truncated(len(header), _HEADER.size)
    mark, version, code, sequences, bounds = _HEADER.unpack(header)
    if (mark, version) != (_MARK, 1) or code not in _DTYPES:
        raise DataError(f"{index} has version {version} and type {code}, not version 1 and integers. Write it again.")
    if index.size < (needed := _HEADER.size + 12 * sequences + 8 * bounds):
        raise index.truncated(index.size, needed)
    dtype, size = np.dtype(_DTYPES[code]), 0
    if sequences:
        lengths_end, offsets_end = (_HEADER.size + width * sequences for width in (4, 12))
        length = index.fetched(lengths_end - 4, lengths_end).view("<i4")[0]
        size = int(index.fetched(offsets_end - 8, offsets_end).view("<i8")[0]) + int(length) * dtype.itemsize
    if file.size != size:
        raise DataError(
            f"{file} has {file.size} bytes, but {index} lists {size}. One is truncated or of other data. "
            "Copy both again."
        )
    return MappedArray(file, (size // dtype.itemsize,), dtype, 0)
