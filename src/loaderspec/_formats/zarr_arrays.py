"""Arrays of Zarr 2 and 3. The zarr library reads the metadata, and numcodecs decodes the chunks.

zarr takes a millisecond for any read, so it decodes a chunk only if that has a codec which is not known here.
"""

import base64
import math
import struct
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from loaderspec._errors import DataError, MissingFileError, NotTheRowsFaultError, import_extra
from loaderspec._formats.arrays import StoredArray
from loaderspec._formats.conventions import CF_ATTRIBUTES
from loaderspec._storage import File, Folder, Memo, checksum_of, in_parallel

_METADATA = ("zarr.json", ".zgroup", ".zarray")
_CODECS = ("zstd", "gzip", "blosc", "crc32c")
# In a shard's index, this is the offset of a chunk that was never written.
_ABSENT = 2**64 - 1
_OBJECTS_KEPT, _CHUNKS_PROBED = 4096, 8


def is_zarr(folder: Folder) -> bool:
    return any(folder.file(name).exists() for name in _METADATA)


def open_zarr(folder: Folder) -> Any:
    """Returns the library's group or array."""
    zarr = import_extra("zarr", "arrays")

    from loaderspec._formats.zarr_store import FolderStore

    try:
        with warnings.catch_warnings(action="ignore"):
            if folder.file(".zarray").exists():
                return zarr.open_array(FolderStore(folder), mode="r", zarr_format=2)
            # On a disk there is no need to trust a summary that may be out of date.
            is_group = folder.file(".zgroup").exists() or b'"group"' in folder.file("zarr.json").read()
            options = {"use_consolidated": None if folder.is_remote else False} if is_group else {}
            return (zarr.open_group if is_group else zarr.open_array)(FolderStore(folder), mode="r", **options)
    except DataError:
        raise
    except Exception as error:
        raise DataError(f"{folder} cannot be opened as Zarr ({error!r}). Check its metadata.") from error


def zarr_members(group: Any) -> dict[str, Any]:
    """Returns all the arrays beneath a group, by their paths."""
    with warnings.catch_warnings(action="ignore"):
        return {name: member for name, member in sorted(group.members(max_depth=None)) if hasattr(member, "shape")}


class ZarrArray(StoredArray):
    """One array of the store at `root`. `opened` is the library's."""

    chunks: tuple[int, ...]

    def __init__(self, root: Folder, opened: Any) -> None:
        self._root, self._path, self._metadata = root, opened.path, opened.metadata
        self._folder, is_first = Folder(f"{root}/{opened.path}"), opened.metadata.zarr_format == 2
        super().__init__(self._folder.file(".zarray" if is_first else "zarr.json"), opened.shape, opened.dtype)
        self.chunks, self._shards, self._fill = opened.chunks, opened.shards, opened.fill_value
        named = opened.attrs.get("_ARRAY_DIMENSIONS") if is_first else opened.metadata.dimension_names
        self.dimensions = tuple(named) if named and all(named) else None
        self.attributes = self._attributes(opened, is_first)
        self._order: Any = opened.order if is_first else "C"
        self._codecs = _codecs_of_version_2(opened, self.file) if is_first else _codecs_of_version_3(opened)
        if not is_first and self._codecs is not None:
            self.stored_dtype = _as_written_by(opened.serializer, self.dtype)
        self._objects = Memo(_OBJECTS_KEPT)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_opened"}

    def _attributes(self, opened: Any, is_first: bool) -> dict[str, Any]:
        """Returns the attributes as xarray understands them."""
        found = {name: opened.attrs[name] for name in CF_ATTRIBUTES if opened.attrs.get(name) is not None}
        # xarray keeps its mark for missing values there. To anyone else it is an ordinary number, and mostly 0.
        if is_first and self.dimensions and self._fill is not None:
            found["_FillValue"] = self._fill
        elif isinstance(fill := found.get("_FillValue"), str) and self.dtype.kind == "f" and fill.endswith("="):
            [found["_FillValue"]] = struct.unpack("<d", base64.b64decode(fill))
        return found

    @cached_property
    def _opened(self) -> Any:
        opened = open_zarr(self._root)
        return opened[self._path] if self._path else opened

    def chunk(self, index: tuple[int, ...]) -> np.ndarray:
        try:
            if self._codecs is None:
                return np.asarray(self._opened[self.box_of(index)])
            if (data := self._stored(index)) is None:
                return np.full(self.chunks, self._fill or 0, self.dtype)
            for codec in self._codecs:
                data = codec.decode(data)
            return np.frombuffer(data, self.stored_dtype).reshape(self.chunks, order=self._order)
        except (NotTheRowsFaultError, MemoryError):
            raise
        except Exception as error:
            raise DataError(f"{self._object_of(index)} is damaged or cut short ({error}). Write it again") from error

    def fetch(self, indexes: Sequence[tuple[int, ...]]) -> None:
        list(in_parallel(self._stored if self._codecs is not None else self.chunk, indexes))

    def _object_of(self, index: tuple[int, ...]) -> File:
        if self._shards:
            index = tuple(at * size // shard for at, size, shard in zip(index, self.chunks, self._shards))
        return self._folder.file(self._metadata.encode_chunk_key(index))

    def _stored(self, index: tuple[int, ...]) -> Any:
        """Returns a chunk's bytes, or None if it was never written."""
        file = self._object_of(index)
        if not self._shards and not file.is_remote:
            try:
                return file.read()
            except MissingFileError:
                # Otherwise a store that has been moved would read as nothing but fill values.
                self.file.pinned()
                return None
        file, places = self._objects.get(file, lambda: self._opened_object(file))
        if places is None:
            return None
        offset, size = places[tuple(at % count for at, count in zip(index, places.shape))].tolist()
        if offset == _ABSENT:
            return None
        return file.fetched(offset, offset + size) if file.is_remote else b"".join(file.read_ranges([offset], size))

    def _opened_object(self, file: File) -> tuple[File, np.ndarray | None]:
        """Returns an object as it is now, with the offset and the size of each chunk in it."""
        if not file.exists():
            return file, None
        file = file.pinned()
        if not self._shards:
            return file, np.array([0, file.size]).reshape(*[1] * len(self.chunks), 2)
        [sharding], counts = self._metadata.codecs, [shard // size for shard, size in zip(self._shards, self.chunks)]
        has_checksum = len(sharding.index_codecs) > 1
        size = 16 * math.prod(counts) + 4 * has_checksum
        start = 0 if _settings(sharding)["index_location"] == "start" else file.size - size
        data = file.fetched(start, start + size).tobytes()
        data = _codec("crc32c").decode(data) if has_checksum else data
        index_dtype = _as_written_by(sharding.index_codecs[0], np.dtype(np.uint64))
        return file, np.frombuffer(data, index_dtype).reshape(*counts, 2)

    def sample(self) -> str:
        """Hashes its form, and a few chunks from all over it."""
        counts = [-(-size // chunk) for size, chunk in zip(self.shape, self.chunks)]
        numbers = np.unique(np.linspace(0, math.prod(counts) - 1, _CHUNKS_PROBED * bool(math.prod(counts)), dtype=int))
        indexes = (tuple(map(int, np.unravel_index(number, counts))) for number in numbers)

        def probe(index: tuple[int, ...]) -> bytes:
            data = self._stored(index) if self._codecs is not None else repr(self.chunk(index).ravel()[:999].tolist())
            return b"" if data is None else checksum_of([data.encode() if isinstance(data, str) else data]).encode()

        form = self.shape, self.chunks, str(self.dtype), sorted(map(str, self.attributes.items()))
        return checksum_of([repr(form).encode(), *in_parallel(probe, indexes)])


def _codec(name: str) -> Any:
    return import_extra("numcodecs", "arrays").get_codec({"id": name})


def _settings(codec: Any) -> dict[str, Any]:
    """Returns a codec's settings as the format spells them, since the library's own types for them change."""
    return codec.to_dict().get("configuration", {})


def _as_written_by(serializer: Any, dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype.newbyteorder(_settings(serializer).get("endian", "native"))


def _codecs_of_version_2(opened: Any, file: File) -> list[Any] | None:
    """Returns the codecs in the order of decoding, or None to leave that to the library."""
    codecs = [*opened.compressors, *reversed(opened.filters)]
    if any(codec.codec_id == "pickle" for codec in codecs):
        raise DataError(f"{file} says that its chunks are pickled, and those are never loaded. Write them otherwise.")
    return codecs if opened.dtype.kind in "biufcmM" else None


def _codecs_of_version_3(opened: Any) -> list[Any] | None:
    def names(codecs: Any) -> list[str]:
        return [codec.to_dict()["name"] for codec in codecs]

    outer, compressors = opened.metadata.codecs, names(opened.compressors)
    if opened.shards and (len(outer) > 1 or names(outer[0].index_codecs) not in (["bytes"], ["bytes", "crc32c"])):
        return None
    is_plain = opened.dtype.kind in "biufcmM" and not opened.filters and names([opened.serializer]) == ["bytes"]
    return list(map(_codec, reversed(compressors))) if is_plain and set(compressors) <= set(_CODECS) else None
