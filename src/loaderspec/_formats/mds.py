"""The rows of MDS shards, as bytes.

A shard is its number of rows, an offset for each and for the end, its settings, and the rows.
"""

import bz2
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow

from loaderspec._errors import DataError, MissingFileError, MissingShardError, NotTheRowsFaultError
from loaderspec._formats.blocks import MappedBlocks, Ordering, rows_per_block
from loaderspec._formats.hashes import check_once, checked
from loaderspec._formats.mds_index import CODECS, ShardEntry, Stored, read_indexes, shared_columns
from loaderspec._formats.mds_values import RowLayout
from loaderspec._storage import (
    ColdReads,
    File,
    FileInputs,
    Memo,
    Range,
    ask_for,
    cached_bytes,
    claim_room,
    fetched_together,
    fingerprint_spread,
    in_parallel,
    name_files,
    read_only_what_is_used,
)
from loaderspec.specs._batch import empty, offsets_of
from loaderspec.specs._contract import digest
from loaderspec.specs._order import part_of

# Up to this many shards are looked for at the start. With more, each is looked for when it is first read.
_MOST_FOUND_AT_ONCE = 2048
# A block's offsets are fetched with those of its neighbours, up to this share of its own size.
_OFFSETS_SHARE = 1 / 32
_PAGES_HELD = 128


class _Region(NamedTuple):
    """Row i of a shard or a block is `data[offsets[i] : offsets[i + 1]]`."""

    file: File
    data: np.ndarray
    offsets: np.ndarray
    # Where a whole shard lies on this machine. A block that was fetched by itself has None.
    path: str | None


class _Wanted(NamedTuple):
    """The rows that a read takes from one region: their slots in the result, and where their bytes lie."""

    region: _Region
    slots: np.ndarray
    starts: np.ndarray
    stops: np.ndarray


class MdsRows(MappedBlocks[_Region]):
    """Reads rows with the `columns` that all shards share. `unshared` says how the shards differ in the others."""

    def __init__(self, indexes: Sequence[File], ordering: Ordering, check_hashes: bool) -> None:
        self.place, self._checks_hashes = name_files(indexes), check_hashes
        self._indexes, self._shards = indexes, read_indexes(indexes)
        self.columns, self.unshared = shared_columns(self._shards)
        others = {shard.columns for shard in self._shards} - {tuple(self.columns)}
        self._other_layouts = {columns: RowLayout(columns) for columns in others}
        rows, sizes = np.array([(shard.rows, shard.raw.size) for shard in self._shards]).T
        self._shard_bounds, self.ordering = offsets_of(rows), ordering.decided(int(sizes.sum()))
        self.mean_row_bytes, self.has_one_layout = int(sizes.sum() // rows.sum()), not others
        self._is_compressed = any(shard.codec for shard in self._shards)
        # Only a whole shard can be unpacked, or held against its hash.
        are_whole = self._is_compressed or (check_hashes and any(shard.raw.hash for shard in self._shards))
        bounds = self._shard_bounds if are_whole else _block_bounds(rows, sizes)
        self.blocks = (
            self.ordering.blocks(bounds, "shard" if are_whole else "run") if self.ordering.is_by_blocks else None
        )

        is_remote = any(index.is_remote for index in indexes)
        self.is_fetched = is_remote or self._is_compressed
        self._is_by_range = is_remote and self.ordering.is_by_blocks and not are_whole
        self.bounds = bounds if self._is_by_range else self._shard_bounds
        region_sizes = (
            np.diff(bounds) * (sizes // rows)[part_of(self._shard_bounds, bounds[:-1])] if self._is_by_range else sizes
        )
        load = self._fetch_blocks if self._is_by_range else self._open_shards
        self._cold = ColdReads(self.ordering.is_by_blocks)
        self._files: dict[int, tuple[File, Stored]] = {}
        self._pages = Memo(_PAGES_HELD)
        if len(self._shards) <= _MOST_FOUND_AT_ONCE:
            self._find_shards()
        window = self.blocks.window if self.blocks and self.is_fetched else None
        super().__init__(self.bounds, region_sizes, load, window, self.place if self.is_fetched else None)
        if self.is_fetched and self.blocks is None:
            in_cache = filter(self._needs_cache, range(len(self._shards)))
            self._claim = claim_room({self._name(number): int(sizes[number]) for number in in_cache}, self.place)

    def __len__(self) -> int:
        return int(self._shard_bounds[-1])

    @property
    def common_names(self) -> set[str]:
        """The names of the columns that every shard has, in whichever encoding."""
        layouts = {shard.columns for shard in self._shards}
        return set.intersection(*({column.name for column in own} for own in layouts))

    def refuse_unshared(self, names: Iterable[str]) -> None:
        """Refuses any of these columns that the shards do not have alike."""
        for name in filter(self.unshared.get, names):
            raise DataError(f"{self.unshared[name]}. Read them with separate specs, or leave that column out.")

    def common_row_size(self) -> int | None:
        """Returns the rows' mean size if that is the same whole number in every shard, as it is for equal rows."""
        (size, rest), *others = {divmod(shard.rows_size, shard.rows) for shard in self._shards}
        return None if rest or others else size

    def row_sizes(self) -> np.ndarray | None:
        """Returns every row's size, from the offsets at the start of each shard, or None if any is compressed."""
        if self._is_compressed:
            return None
        tables = [Range(self._file(at)[0], 4, 8 + 4 * shard.rows) for at, shard in enumerate(self._shards)]
        groups = (fetched_together(tables[at : at + 256]) for at in range(0, len(tables), 256))
        return np.concatenate([np.diff(table.view("<u4")) for group in groups for table in group])

    def identity(self) -> FileInputs:
        """Names these versions of the indexes and of every shard, for whatever is prepared from them."""
        self._find_shards()
        files = [file for file, _ in in_parallel(self._file, range(len(self._shards)))]
        return FileInputs([*self._indexes, *files], by_version=True)

    def _name(self, number: int) -> str:
        shard = self._shards[number]
        return f"{shard.folder}/{(shard.compressed or shard.raw).name}"

    def _needs_cache(self, number: int) -> bool:
        shard = self._shards[number]
        return shard.folder.is_remote or (
            self._files[number][1] != shard.raw if number in self._files else bool(shard.codec)
        )

    def _find_shards(self) -> None:
        for folder in {shard.folder for shard in self._shards if shard.folder.is_remote}:
            # One listing spares a request for each file. If it fails, each is asked for when it is read.
            try:
                folder.files()
            except DataError:
                return
        for number in range(len(self._shards)):
            self._file(number)

    def _file(self, number: int) -> tuple[File, Stored]:
        """Finds a shard in either form: Streaming unpacks shards where they lie, and removes the compressed ones."""
        if number not in self._files:
            shard = self._shards[number]
            forms = [shard.compressed, shard.raw] if shard.folder.is_remote else [shard.raw, shard.compressed]
            self._files[number] = _first_found(shard, [form for form in forms if form is not None])
        return self._files[number]

    def _open_shards(self, numbers: list[int]) -> list[_Region]:
        return list((in_parallel if self.is_fetched else map)(self._open_shard, numbers))

    def _open_shard(self, number: int) -> _Region:
        shard, (file, form) = self._shards[number], self._file(number)
        expected = form.hash if self._checks_hashes else None
        if form != shard.raw or file.is_remote:
            pieces = checked(file.pieces(), expected, file)
            key = file.identity, "MDS", expected
            data, path = cached_bytes(
                key, file, lambda: pieces if form == shard.raw else [_unpacked(file, shard, pieces)]
            )
        else:
            check_once(file, expected)
            data, path = file.mapped(form.size), file.local_path()
        table = read_only_what_is_used(data)[: 4 * (shard.rows + 2)]
        ask_for(path, [0], [len(table)])
        count, offsets = table.view("<u4")[0], table.view("<u4")[1:]
        if count != shard.rows:
            raise _corrupt(file, f"it has {count} rows, and its index says {shard.rows}")
        return _Region(file, data, _checked_offsets(file, shard, offsets), path)

    def _fetch_blocks(self, blocks: list[int]) -> list[_Region]:
        """Fetches the offsets of all these blocks, and then their rows."""
        numbers = part_of(self._shard_bounds, self.bounds[blocks]).tolist()
        list(in_parallel(self._file, set(numbers) - self._files.keys()))
        places = list(map(self._place_of, blocks, numbers))
        pages = self._pages.get_all(
            {page: 1 for _, page, _ in places}, lambda ranges: [page.copy() for page in fetched_together(ranges)]
        )
        offsets = [_checked_offsets(page.file, shard, pages[page].view("<u4")[part]) for shard, page, part in places]
        ranges = [Range(page.file, int(own[0]), int(own[-1])) for (_, page, _), own in zip(places, offsets)]
        return [
            _Region(file, data, own - start, None)
            for (file, start, _), data, own in zip(ranges, fetched_together(ranges), offsets)
        ]

    def _place_of(self, block: int, number: int) -> tuple[ShardEntry, Range, slice]:
        """Returns a block's shard, the page of that shard's offsets to fetch, and the block's part of the page."""
        shard = self._shards[number]
        start, stop = (self.bounds[block : block + 2] - self._shard_bounds[number]).tolist()
        row_bytes = shard.raw.size // shard.rows
        # With a power of two, neighbouring blocks ask for the same page although their sizes differ by a row.
        page = 1 << int((stop - start) * max(1, _OFFSETS_SHARE * row_bytes / 4)).bit_length()
        first, last = start // page * page, min(shard.rows, -(-stop // page) * page)
        table = Range(self._file(number)[0], 4 + 4 * first, 8 + 4 * last)
        return shard, table, slice(start - first, stop - first + 1)

    def take(self, rows: np.ndarray) -> np.ndarray | list[bytes]:
        """Returns each row's bytes, as one matrix if all are equally long."""
        wanted = []
        for region, slots, places in self.parts(rows):
            region.file.check_unchanged()
            wanted.append(_Wanted(region, slots, region.offsets[places], region.offsets[1:][places]))
        spans = ((part.region.path, part.starts, part.stops) for part in wanted if part.region.path)
        taken = self._cold(lambda: spans, lambda: _gathered(wanted, len(rows)))
        if not self._other_layouts:
            return taken
        shards = (self._shards[number] for number in part_of(self._shard_bounds, rows).tolist())
        layouts = (self._other_layouts.get(shard.columns) for shard in shards)
        return [
            row if own is None else own.rewritten(row, self.columns) for row, own in zip(map(bytes, taken), layouts)
        ]

    def locate(self, row: int) -> str:
        number = int(part_of(self._shard_bounds, row))
        return f"{self._name(number)}, row {row - self._shard_bounds[number]}"

    @cached_property
    def fingerprint(self) -> str:
        """Compressed shards are known by their index alone, since a folder may hold them in either form."""
        listed = [
            (shard.rows, shard.raw.size, *(shard.raw.hash or ()), shard.compressed and shard.compressed.size)
            for shard in self._shards
        ]
        sizes = [shard.raw.size for shard in self._shards]
        probes = None if self._is_compressed else fingerprint_spread(sizes, lambda number: self._file(number)[0])
        return digest(repr([list(map(tuple, self.columns)), listed, probes]))


def _block_bounds(rows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Cuts each shard into equal runs of rows, and returns their bounds."""
    counts = -(-rows // rows_per_block(sizes // rows, int(sizes.sum())))
    shards = np.repeat(np.arange(len(rows)), counts)
    places = np.arange(len(shards)) - offsets_of(counts)[shards]
    return np.append(offsets_of(rows)[shards] + places * rows[shards] // counts[shards], rows.sum())


def _first_found(shard: ShardEntry, forms: list[Stored]) -> tuple[File, Stored]:
    for form in forms:
        with suppress(MissingFileError):
            file = shard.folder.file(form.name).pinned()
            if file.size != form.size:
                raise _corrupt(file, f"it has {file.size} bytes, and its index says {form.size}")
            return file, form
    name = (shard.compressed or shard.raw).name
    raise MissingShardError(f"{shard.folder.file(name)} does not exist, but its index lists it. Copy it there.")


def _corrupt(file: File, fault: str) -> DataError:
    return NotTheRowsFaultError(f"{file} is truncated, damaged or of another dataset: {fault}. Copy or write it again.")


def _unpacked(file: File, shard: ShardEntry, pieces: Iterator[bytes]) -> memoryview:
    packed, size = b"".join(pieces), shard.raw.size
    try:
        if shard.codec == "bz2":
            data = bz2.BZ2Decompressor().decompress(packed, size + 1)
        else:
            data = pyarrow.Codec(CODECS[shard.codec or ""]).decompress(packed, size)
    except (OSError, ValueError) as error:
        raise _corrupt(file, f"it cannot be unpacked ({error})") from error
    if len(data) != size:
        raise _corrupt(file, f"it unpacks to {len(data)} bytes, and its index says {size}")
    return memoryview(data).cast("B")


def _checked_offsets(file: File, shard: ShardEntry, offsets: np.ndarray) -> np.ndarray:
    if offsets[0] < 4 * (shard.rows + 2) or offsets[-1] > shard.raw.size or (offsets[1:] < offsets[:-1]).any():
        raise _corrupt(file, "its rows' offsets make no sense")
    return offsets


def _gathered(wanted: list[_Wanted], count: int) -> np.ndarray | list[bytes]:
    widths = np.concatenate([part.stops for part in wanted]) - np.concatenate([part.starts for part in wanted])
    if widths[0] and (widths == widths[0]).all():
        out = empty((count, width := int(widths[0])), np.uint8)
        # NumPy is quicker with rows that are one item each.
        items = out.view(item := np.dtype((np.void, width)))[:, 0]
        for region, slots, starts, _ in wanted:
            items[slots] = np.ndarray(len(region.data) - width + 1, item, region.data, strides=(1,))[starts]
        return out
    rows = [b""] * count
    for region, slots, starts, stops in wanted:
        for slot, start, stop in zip(slots.tolist(), starts.tolist(), stops.tolist()):
            rows[slot] = region.data[start:stop].tobytes()
    return rows
