"""The values in an MDS row: a length for each column whose size varies, then the columns in order."""

import json
import pickle
import struct
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from PIL import Image

from loaderspec._errors import DataError, NotTheRowsFaultError, listing
from loaderspec._formats.mds_index import Column
from loaderspec._formats.pictures import open_picture

Decode = Callable[[bytes], Any]

_NUMBERS = [
    f"{kind}{bits}" for kind in ("uint", "int", "float") for bits in (8, 16, 32, 64) if (kind, bits) != ("float", 8)
]
# A type is named by one byte: its bits, plus 1 if it is signed and 2 if it is a float.
_DTYPES = {8 * np.dtype(name).itemsize + "uif".index(name[0]): name for name in _NUMBERS}
IMAGE_ENCODINGS = ("pil", "jpeg", "png")


class RowLayout:
    def __init__(self, columns: Sequence[Column]) -> None:
        self.names, self._sizes = [column.name for column in columns], [column.size for column in columns]
        self._varying = self._sizes.count(None)
        self.header_bytes = 4 * self._varying

    def bounds(self, row: Any) -> dict[str, tuple[int, int]]:
        """Returns where each column's bytes start and stop."""
        lengths = iter(struct.unpack_from(f"<{self._varying}I", row))
        sizes = (next(lengths) if size is None else size for size in self._sizes)
        ends = list(accumulate(sizes, initial=self.header_bytes))
        if ends[-1] != len(row):
            raise DataError(f"its columns come to {ends[-1]} bytes, but it has {len(row)}")
        return dict(zip(self.names, pairwise(ends)))

    def rewritten(self, row: bytes, columns: Sequence[Column]) -> bytes:
        """Returns a row of this layout as it would be stored with only these of its columns, in their order."""
        bounds = self.bounds(row)
        values = [row[slice(*bounds[column.name])] for column in columns]
        lengths = [len(value) for value, column in zip(values, columns) if column.size is None]
        return b"".join([struct.pack(f"<{len(lengths)}I", *lengths), *values])


def _raw_picture(data: bytes) -> Image.Image:
    width, height, mode_size = struct.unpack_from("<3I", data)
    # Pillow would allocate a damaged size before finding it wrong.
    if width * height > 8 * len(data):
        raise DataError(f"a picture of {width} by {height} cannot be in {len(data)} bytes")
    return Image.frombytes(data[12 : 12 + mode_size].decode(), (width, height), data[12 + mode_size :])


def _items(decode: Decode, skipped: int, data: bytes) -> list[Any]:
    [count] = struct.unpack_from("<I", data, skipped)
    sizes = struct.unpack_from(f"<{count}I", data, skipped + 4)
    return [decode(data[start:stop]) for start, stop in pairwise(accumulate(sizes, initial=skipped + 4 + 4 * count))]


def _number(dtype: str, data: bytes) -> Any:
    return np.frombuffer(data, dtype)[0]


def array_of(encoding: str, data: Any) -> np.ndarray:
    """Returns a view of `data`. The dtype and the shape come before the values, unless the encoding names them."""
    _, dtype, dimensions = [*encoding.split(":"), "", ""][:3]
    data = memoryview(data)
    if not dtype:
        dtype, data = _DTYPES[data[0]], data[1:]
    if dimensions:
        return np.frombuffer(data, dtype).reshape([int(size) for size in dimensions.split(",")])
    axes, width = data[0] // 4, 2 ** (data[0] % 4)
    shape = np.frombuffer(data, f"<u{width}", axes, offset=1)
    return np.frombuffer(data[1 + axes * width :], dtype).reshape(shape)


def _own_array(encoding: str, data: bytes) -> np.ndarray:
    return array_of(encoding, data).copy()


def _decimal(data: bytes) -> Decimal:
    return Decimal(data.decode())


_PICTURES: dict[str, Decode] = {"pil": _raw_picture, "jpeg": open_picture, "png": open_picture}
_DECODERS: dict[str, Decode] = {
    **{"bytes": bytes, "str": bytes.decode, "json": json.loads, "pkl": pickle.loads},
    **{"int": partial(_number, "int64"), "str_int": int, "str_float": float, "str_decimal": _decimal},
    **{name: partial(_number, name) for name in _NUMBERS},
    **_PICTURES,
    **{f"list[{name}]": partial(_items, decode, 4) for name, decode in _PICTURES.items()},
    **dict.fromkeys(("jpeg_array", "jpegarray"), partial(_items, open_picture, 0)),
}


def decoder_of(column: Column, place: str, allow_pickle: bool) -> Decode:
    kind, _, rest = column.encoding.partition(":")
    if kind == "ndarray" and rest.partition(":")[0] in ("", *_NUMBERS):
        return partial(_own_array, column.encoding)
    if column.encoding == "pkl" and not allow_pickle:
        raise refusal_of_pickles(f"{place}: column {column.name!r}")
    if column.encoding not in _DECODERS:
        raise DataError(
            f"{place}: column {column.name!r} has the encoding {column.encoding!r}, which is not one of "
            f"{listing(['ndarray', *_DECODERS], 40)}. Leave it out of columns."
        )
    return _DECODERS[column.encoding]


def refusal_of_pickles(what: str) -> NotTheRowsFaultError:
    return NotTheRowsFaultError(
        f"{what} holds pickles, and loading one can run any code. Leave it out of columns; or, if you trust whoever "
        "wrote it, set allow_pickle=True."
    )
