"""Reads each HDF5 layout in the fastest exact way: by a memory map, by our own inflation, or by h5py."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import h5py
import numpy as np

from loaderspec._errors import DataError, listing, suggest
from loaderspec._formats.arrays import JoinedArray, MappedArray, StoredArray
from loaderspec._formats.blocks import Ordering
from loaderspec._formats.budget import HeldBlock, SpilledBlock, may_keep_mapping, within_budget
from loaderspec._formats.conventions import CF_ATTRIBUTES
from loaderspec._formats.hdf5_links import check_link, linked_files
from loaderspec._storage import File, Memo, for_each_file, mirror, name_files
from loaderspec.specs._batch import empty
from loaderspec.specs._order import group_by

try:
    from deflate import zlib_decompress as _inflate
except ImportError:

    def _inflate(data: Any, size: int) -> bytes:  # type: ignore[misc]
        return zlib.decompressobj().decompress(data, size + 1)


HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")

# These four decide which order a dataset gets, and so are part of the stored format.
_SHUFFLED_IN_CACHE_BYTES = 256 << 20
_LARGE_BLOCK_ROWS = 8
_LARGEST_BLOCK_BYTES = 512 << 20
_LANES = 16

_OPEN_FILES = 32
# Indexing a chunk costs about an eighth of reading one through HDF5's own index.
_CHUNKS_INDEXED_PER_READ = 8
_CHUNKS_INDEXED_AT_ONCE = 1024
# What is fetched at a time of a remote file: to find an array, and to read its chunks.
_HEADER_PAGE_BYTES, _DATA_PAGE_BYTES = 8 << 10, 256 << 10


def bring_to_hand(files: Sequence[File], ordering: Ordering) -> None:
    """Fetches remote files side by side, which h5py would not: whole for a full shuffle, or else their headers."""
    if ordering.is_by_blocks:
        list(for_each_file(lambda file: file.read(_HEADER_PAGE_BYTES), [file for file in files if not file.is_at_hand]))
    else:
        mirror(files, name_files(files))


def open_hdf5(file: File, page: int = _HEADER_PAGE_BYTES) -> h5py.File:
    try:
        with file.reading():
            return h5py.File(file.mirror_path() if file.is_at_hand else file.random_access(page), "r")
    except DataError:
        raise
    except OSError as error:
        if "truncated" in str(error):
            raise DataError(f"{file} is truncated. Copy or write it again. HDF5 says: {error}") from error
        if "signature not found" in str(error) and file.read(3) == b"CDF":
            raise DataError(f"{file} is NetCDF-3, not an HDF5 file. Convert it with `nccopy -k netCDF-4`.") from error
        if "signature not found" in str(error):
            raise DataError(
                f"{file} is not an HDF5 file. Check the path; to make one from text, use `loaderspec pack`."
            ) from error
        raise DataError(f"{file} cannot be opened: {error}. Check its permissions, and close any writer.") from error


class Hdf5Reader:
    """Opens the arrays of one dataset, and holds the open files and decoded chunks that they share."""

    def __init__(self) -> None:
        self.handles = Memo(_OPEN_FILES)
        self.blocks = Memo(_SHUFFLED_IN_CACHE_BYTES)
        self._largest: dict[str, int] = {}

    def open(self, files: Sequence[File], keys: Sequence[str]) -> dict[str, JoinedArray]:
        """Returns each key's array, joined across the files, with its numbers as they are stored."""
        return {key: JoinedArray(found, repr(key), widens=True) for key, found in self.parts(files, keys).items()}

    def parts(self, files: Sequence[File], keys: Sequence[str]) -> dict[str, list[StoredArray]]:
        """Returns each key's array in each file, and refuses a file whose arrays differ in length."""
        parts: dict[str, list[StoredArray]] = {key: [] for key in keys}
        for file in files:
            with open_hdf5(file) as opened:
                for key, found in parts.items():
                    found.append(self.array(opened, file, key))
            lengths = {key: found[-1].shape[0] for key, found in parts.items()}
            if len(set(lengths.values())) > 1:
                raise DataError(f"{file}: the arrays differ in their rows: {lengths}. Name ones of equal length.")
        return parts

    def array(self, opened: h5py.File, file: File, key: str) -> StoredArray:
        dataset = _find(opened, file, key)
        array = self._by_layout(opened, file, key, dataset)
        attributes = {name: dataset.attrs[name] for name in CF_ATTRIBUTES if name in dataset.attrs}
        array.attributes = {name: value for name, value in attributes.items() if not isinstance(value, h5py.Empty)}
        return array

    def _by_layout(self, opened: h5py.File, file: File, key: str, dataset: h5py.Dataset) -> StoredArray:
        if dataset.file != opened:
            # The addresses of an external link's data are in the other file.
            opened, file, key = dataset.file, File(dataset.file.filename).absolute().pinned(), dataset.name
        properties = dataset.id.get_create_plist()
        filters = [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]
        _load_filters(filters, file, key)
        # Custom floats, padded integers and the like need HDF5's own conversion.
        plain = dataset.dtype.kind in "iuf" and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
        if plain and properties.get_layout() == h5py.h5d.CONTIGUOUS and not properties.get_external_count():
            offset = dataset.id.get_offset()
            if offset is not None and 0 < dataset.nbytes == dataset.id.get_storage_size():
                return MappedArray(file, dataset.shape, dataset.dtype, offset)
        whole_rows = dataset.chunks is not None and dataset.chunks[1:] == dataset.shape[1:]
        gzip, shuffle = h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE
        if plain and whole_rows and filters in ([], [gzip], [shuffle, gzip]):
            # HDF5 releases differ on whether chunk addresses count a user block. And if another axis than the first
            # can grow, the chunk index of its newer layouts misreports where in the array a chunk lies.
            indexable = opened.userblock_size == 0 and dataset.maxshape[1:] == dataset.shape[1:] and file.is_at_hand
            return _ChunkedArray(self, file, key, dataset, filters, indexable)
        return _H5pyArray(self, file, key, dataset, filters)

    def make_room(self, key: str, block_bytes: int) -> None:
        """Lets the cache hold three windows of every array's largest chunks."""
        self._largest[key] = max(self._largest.get(key, 0), block_bytes)
        self.blocks.capacity = max(_SHUFFLED_IN_CACHE_BYTES, 3 * _LANES * sum(self._largest.values()))


def bounds_of_large_chunks(arrays: Sequence[JoinedArray], starts: Sequence[range]) -> np.ndarray | None:
    """Returns the bounds of the blocks to shuffle by, if a full shuffle would decode a large chunk for every row.

    `starts` gives, range after range, where each of the dataset's rows starts in the arrays.
    """
    chunked = [array for array in arrays if any(part.block_rows > 1 for part in array.parts)]
    if sum(len(array) * array.row_bytes for array in chunked) <= _SHUFFLED_IN_CACHE_BYTES:
        return None
    limits = max(chunked, key=lambda array: max(part.block_rows for part in array.parts)).block_bounds()
    rows_before = sum(np.clip(-((part.start - limits) // part.step), 0, len(part)) for part in starts)
    bounds = np.unique(rows_before)
    return bounds if bounds[-1] >= _LARGE_BLOCK_ROWS * (len(bounds) - 1) else None


def _find(opened: h5py.File, file: File, key: str) -> h5py.Dataset:
    check_link(opened, file, key)
    dataset = opened.get(key)
    if not isinstance(dataset, h5py.Dataset):
        names: list[str] = []
        opened.visititems(lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) else None)
        hint = suggest(key, names)
        hint = hint if hint.startswith("Did") else "Name one of those."
        raise DataError(f"{file} has no array {key!r}. Its keys are: {listing(names)}. {hint}")
    if not dataset.shape:
        raise DataError(f"{file}: {key!r} is a scalar, so it has no rows. Leave it out of the keys.")
    return dataset


def _load_filters(filters: Sequence[int], file: File, key: str) -> None:
    if not all(map(h5py.h5z.filter_avail, filters)):
        with suppress(ImportError):
            import hdf5plugin  # noqa: F401
    if missing := [code for code in filters if not h5py.h5z.filter_avail(code)]:
        raise DataError(
            f"{file}: {key!r} needs HDF5 filter {missing[0]}, which is not installed. For Blosc, Zstandard, LZ4 and "
            "others, run this in the loaderspec folder: pip install '.[hdf5]'"
        )


class _H5pyArray(StoredArray):
    """An array of any layout, read by h5py. A filtered chunk is decoded whole, and kept for its other rows."""

    takes_rows = True

    def __init__(self, reader: Hdf5Reader, file: File, key: str, dataset: h5py.Dataset, filters: list[int]) -> None:
        # An array type's axes follow the dataset's own, as h5py returns them.
        super().__init__(file, dataset.shape + dataset.dtype.shape, dataset.dtype.base)
        self.reader, self.key, self.filters = reader, key, filters
        self.chunks = dataset.chunks + dataset.dtype.shape if filters else None
        self._linked = linked_files(dataset, file)
        if filters and dataset.chunks[0] * self.row_bytes <= _LARGEST_BLOCK_BYTES:
            self.block_rows = dataset.chunks[0]
            reader.make_room(key, self.block_rows * self.row_bytes)

    def _check_unchanged(self) -> None:
        for file in self.file, *self._linked:
            file.check_unchanged()

    def _dataset(self) -> h5py.Dataset:
        def open_dataset() -> h5py.Dataset:
            _load_filters(self.filters, self.file, self.key)
            # The file closes with the last reference, so one that is evicted mid-read stays usable.
            return open_hdf5(self.file, _DATA_PAGE_BYTES)[self.key]

        return self.reader.handles.get((self.file, self.key), open_dataset)

    def box(self, slices: tuple[slice, ...]) -> np.ndarray:
        self._check_unchanged()
        return self._dataset()[slices]

    def _decode(self, block: int) -> np.ndarray:
        return self._dataset()[block * self.block_rows : (block + 1) * self.block_rows]

    def _block(self, block: int) -> HeldBlock | SpilledBlock:
        key, weight = (self.file, self.key, block), self.block_rows * self.row_bytes
        return self.reader.blocks.get(key, lambda: within_budget({"": self._decode(block)}, self.reader), weight)

    def span(self, start: int, stop: int) -> np.ndarray:
        self._check_unchanged()
        if self.block_rows == 1:
            return self._dataset()[start:stop]
        size = self.block_rows
        blocks = range(start // size, (stop - 1) // size + 1)
        bounds = ((at, max(start - at * size, 0), min(stop - at * size, size)) for at in blocks)
        return np.concatenate([self._block(at).span(first, last) for at, first, last in bounds])

    def take(self, rows: np.ndarray) -> np.ndarray:
        self._check_unchanged()
        out = empty((len(rows), *self.shape[1:]), self.dtype)
        if self.block_rows > 1:
            for block, slots in group_by(rows // self.block_rows):
                out[slots] = self._block(block).take(rows[slots] - block * self.block_rows)[""]
            return out
        # Each run of neighbours is one read, since HDF5's own scattered selections are slower than that.
        dataset, order = self._dataset(), rows.argsort()
        for slots in np.split(order, np.flatnonzero(np.diff(rows[order]) != 1) + 1):
            out[slots] = dataset[int(rows[slots[0]]) : int(rows[slots[-1]]) + 1]
        return out


class _ChunkedArray(_H5pyArray):
    """Chunks of whole rows, raw or gzipped, which are inflated outside both h5py's lock and the GIL."""

    def __init__(
        self, reader: Hdf5Reader, file: File, key: str, dataset: h5py.Dataset, filters: list[int], indexable: bool
    ) -> None:
        super().__init__(reader, file, key, dataset, filters)
        self.chunk_shape = dataset.chunks
        self.chunk_bytes = dataset.chunks[0] * self.row_bytes
        self.indexable = indexable and hasattr(dataset.id, "chunk_iter")
        self._reads = 0
        self._indexed: tuple[np.ndarray, memoryview] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_indexed": None}

    def _index(self, reads: int) -> tuple[np.ndarray, memoryview] | None:
        """Returns each chunk's offset and size, and the mapped file; or None until enough reads repay finding those."""
        chunks = -(-self.shape[0] // self.chunk_shape[0])
        self._reads += reads
        worthwhile = chunks <= max(_CHUNKS_INDEXED_AT_ONCE, self._reads * _CHUNKS_INDEXED_PER_READ)
        if self._indexed is None and self.indexable and worthwhile and may_keep_mapping(self):
            self.indexable = False
            places = np.zeros((chunks, 2), np.int64)

            def note(info: Any) -> None:
                if not info.filter_mask:
                    places[info.chunk_offset[0] // self.chunk_shape[0]] = info.byte_offset, info.size

            self._dataset().id.chunk_iter(note)
            self._indexed = places, memoryview(self.file.mapped(int(places.sum(axis=1).max())).data)
        return self._indexed

    def _raw(self, chunks: np.ndarray) -> list[Any]:
        """Returns each chunk's stored bytes, or None for one that was never written or that skipped a filter."""
        if (indexed := self._index(len(chunks))) is not None:
            places, data = indexed
            return [data[offset : offset + size] if size else None for offset, size in places[chunks].tolist()]
        identifier, rest, found = self._dataset().id, (0,) * (len(self.shape) - 1), []
        for chunk in chunks.tolist():
            try:
                skipped, raw = identifier.read_direct_chunk((chunk * self.chunk_shape[0], *rest))
            # If a dataset has no chunk at all, h5py first makes a buffer of a size that HDF5 never set.
            except (RuntimeError, OSError, MemoryError, SystemError, OverflowError):
                skipped = True
            found.append(None if skipped else raw)
        return found

    def _chunk(self, chunk: int, raw: Any) -> np.ndarray:
        if raw is None:
            return self._dataset()[chunk * self.chunk_shape[0] : (chunk + 1) * self.chunk_shape[0]]
        data = np.frombuffer(_inflate(raw, self.chunk_bytes) if self.filters else raw, np.uint8)
        if len(data) != self.chunk_bytes:
            raise DataError(f"a chunk of {self.key!r} holds {len(data)} bytes, not {self.chunk_bytes}")
        if len(self.filters) == 2:
            data = data.reshape(self.dtype.itemsize, -1).T.ravel()
        return data.view(self.stored_dtype).reshape(self.chunk_shape)

    def _decode(self, block: int) -> np.ndarray:
        return self._chunk(block, self._raw(np.array([block]))[0])

    def take(self, rows: np.ndarray) -> np.ndarray:
        self._check_unchanged()
        if self.block_rows > 1 or (not self.filters and self._index(len(rows)) is None):
            return super().take(rows)
        chunks, within = np.divmod(rows, self.chunk_shape[0])
        raws, size = self._raw(chunks), self.chunk_bytes
        if len(self.filters) == 1 and size == self.row_bytes and all(raws):
            # This loop only inflates, so that it holds the GIL as briefly as it can.
            inflated = [_inflate(raw, size) for raw in raws]
            if all(len(row) == size for row in inflated):
                return np.frombuffer(bytearray().join(inflated), self.stored_dtype).reshape(-1, *self.shape[1:])
        out = empty((len(rows), *self.shape[1:]), self.dtype)
        for slot, (chunk, row, raw) in enumerate(zip(chunks.tolist(), within.tolist(), raws)):
            out[slot] = self._chunk(chunk, raw)[row]
        return out
