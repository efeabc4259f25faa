"""The samples of WebDataset tars, as bytes by field."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from loaderspec._errors import DataError, MissingFileError, MissingShardError, NotTheRowsFaultError, warn
from loaderspec._formats.blocks import MappedBlocks, Ordering
from loaderspec._formats.hashes import Hash, check_once, checked
from loaderspec._formats.tar_index import Member, TarEntry, first_fields, read_wids_index, scan_tar, write_wids_index
from loaderspec._storage import (
    ColdReads,
    File,
    FileInputs,
    Folder,
    Preparation,
    Progress,
    Spans,
    Tasks,
    cache_limit,
    cached,
    cached_bytes,
    cached_from_tasks,
    claim_room,
    current_preparation,
    fingerprint_spread,
    for_each_file,
    in_parallel,
    name_files,
    preparing,
    read_only_what_is_used,
    with_compression,
)
from loaderspec._tasks import Workers
from loaderspec.specs._batch import offsets_of
from loaderspec.specs._contract import digest
from loaderspec.specs._order import part_of

TAR_SUFFIXES = (*with_compression(".tar"), ".tgz")
KEY = "__key__"
_PIECE_BYTES = 4 << 20
# Less is counted sooner than processes start.
_SHARED_OUT_FROM_BYTES = 16 << 20


class _Tar(NamedTuple):
    file: File
    data: np.ndarray
    # Where `data` lies on this machine.
    path: str
    samples: list[Member]


class TarRows(MappedBlocks[_Tar]):
    """Reads the samples of `files`, which are either tars or wids indexes of tars."""

    def __init__(self, files: Sequence[File], ordering: Ordering) -> None:
        self.place, tars = name_files(files), [file for file in files if file.suffix != ".json"]
        if 0 < len(tars) < len(files):
            raise DataError(f"{self.place} mixes tars and indexes. Name either.")
        if ordering.order == "full":
            # Tars that cannot fit are refused before they are all downloaded to be counted.
            claim_room({str(file): file.size for file in tars if file.is_remote}, self.place)
        # Tars are opened long after the spec is made.
        self._prepared_folder = current_preparation().folder
        listed = [entry for index in ([_counted(tars)] if tars else files) for entry in read_wids_index(index)]
        # The user's own files are pinned already.
        listed = [entry._replace(file=file) for entry, file in zip(listed, tars)] or listed
        if current_preparation().is_for_others and not tars and listed:
            _counted([entry.file.pinned() for entry in listed])
        self._entries = [entry for entry in listed if entry.rows > 0]
        if not self._entries:
            raise DataError(f"{self.place} holds no samples. Name their files as <key>.<field>, such as 0001.jpg.")
        rows, sizes = np.array([(entry.rows, entry.size) for entry in self._entries]).T
        self.bounds, self.ordering = offsets_of(rows), ordering.decided(int(sizes.sum()))
        self.blocks = self.ordering.blocks(self.bounds, "shard") if self.ordering.is_by_blocks else None
        in_cache = {str(entry.file): entry.size for entry in self._entries if _needs_cache(entry.file)}
        self._cold = ColdReads()
        window, load = self.blocks and self.blocks.window, partial(in_parallel, self._open)
        super().__init__(self.bounds, sizes, load, window, self.place if in_cache else None)
        if in_cache and self.blocks is None:
            self._claim = claim_room(in_cache, self.place)

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def _file(self, number: int) -> File:
        entry = self._entries[number]
        try:
            file = entry.file.pinned()
        except MissingFileError as error:
            raise MissingShardError(str(error)) from error
        if file.size != entry.size:
            raise _disagreement(file, f"{file.size} bytes", entry.size)
        return file

    def _open(self, number: int) -> _Tar:
        entry = self._entries[number]
        tar = _opened(self._file(number), entry.hash, self._prepared_folder)
        if len(tar.samples) != entry.rows:
            raise _disagreement(tar.file, f"{len(tar.samples)} samples", entry.rows)
        return tar._replace(data=read_only_what_is_used(tar.data))

    def take(self, rows: np.ndarray, fields: Sequence[str] | None) -> list[dict[str, bytes]]:
        """Returns each sample's key, and those of `fields` that it has. None stands for all its fields."""
        found: list[dict[str, bytes]] = [{} for _ in range(len(rows))]
        wanted = []
        for tar, slots, within in self.parts(rows):
            places = []
            tar.file.check_unchanged()
            for slot, row in zip(slots.tolist(), within.tolist()):
                key, members = tar.samples[row]
                found[slot][KEY] = key.encode(errors="backslashreplace")
                chosen = (name for name in members if fields is None or name in fields)
                places += [(slot, name, members[name][0], sum(members[name])) for name in chosen]
            wanted.append((tar, places))

        def read() -> list[dict[str, bytes]]:
            for tar, places in wanted:
                for slot, name, start, stop in places:
                    found[slot][name] = tar.data[start:stop].tobytes()
            return found

        def spans() -> Iterator[Spans]:
            for tar, places in wanted:
                yield tar.path, np.array([place[2] for place in places]), np.array([place[3] for place in places])

        return self._cold(spans, read)

    def first_fields(self) -> list[str]:
        """Returns the first sample's fields, without fetching its whole tar."""
        return first_fields(self._file(0))

    def locate(self, row: int) -> str:
        number = int(part_of(self.bounds, row))
        return f"{self._entries[number].file}, sample {row - self.bounds[number]}"

    @cached_property
    def fingerprint(self) -> str:
        return digest([self.bounds, fingerprint_spread([entry.size for entry in self._entries], self._file)])


def _disagreement(file: File, found: str, listed: int) -> DataError:
    return NotTheRowsFaultError(f"{file} has {found}, but its index says {listed}. Copy it again, or mend the index.")


def _is_compressed(file: File) -> bool:
    return not file.name.lower().endswith(".tar")


def _needs_cache(file: File) -> bool:
    return file.is_remote or _is_compressed(file)


def _unpacked(file: File) -> Iterator[bytes]:
    with file.stream() as (stream, _):
        yield from iter(partial(stream.read, _PIECE_BYTES), b"")


def _opened(file: File, expected: Hash | None, prepared_folder: str | None, is_for_others: bool = False) -> _Tar:
    """Maps a tar, fetched and unpacked if need be. The places of its samples are found once, and cached."""
    if _is_compressed(file) or not file.is_remote:
        check_once(file, expected)
    if _needs_cache(file):
        pieces = _unpacked(file) if _is_compressed(file) else checked(file.pieces(), expected, file)
        data, path = cached_bytes((file.identity, "tar", expected), file, lambda: pieces)
    else:
        data, path = file.mapped(), file.local_path()

    def scan(folder: Folder) -> None:
        folder.file("samples.json").write_text(json.dumps(scan_tar(data, file)))

    with preparing(Preparation(prepared_folder, is_for_others=is_for_others)):
        scanned = cached("tar", FileInputs([file], by_version=True), scan)
    return _Tar(file, data, path, json.loads(scanned.file("samples.json").read()))


def _counted(tars: Sequence[File]) -> File:
    """Counts the tars' samples once, and returns a wids index of them in the cache."""
    prepared_folder, is_for_others = current_preparation().folder, current_preparation().is_for_others

    def count(number: int, output: File, progress: Progress | None) -> None:
        output.write_text(str(len(_opened(tars[number], None, prepared_folder, is_for_others).samples)))
        if progress:
            progress(tars[number].size)

    def plan(workers: Workers) -> Tasks:
        sizes = [file.size for file in tars]
        at_once = 1 if sum(sizes) < _SHARED_OUT_FROM_BYTES else max(1, cache_limit() // (2 * max(sizes)))
        return Tasks("Counting", sizes, count, at_once)

    def join(outputs: list[File], folder: Folder) -> None:
        counts = for_each_file(lambda output: int(output.read()), outputs)
        write_wids_index([TarEntry(tar, rows, tar.size) for tar, rows in zip(tars, counts)], folder.file("index.json"))
        is_new.append(True)

    is_new: list[bool] = []
    index = cached_from_tasks("wids", FileInputs(tars, by_version=True), plan, join).file("index.json")
    if is_new and tars[0].is_remote and prepared_folder is None:
        warn(
            f"{name_files(tars)}: every tar was downloaded, to count its samples. To spare other machines that, upload "
            f"{index} beside them, and give its URL as the path."
        )
    return index
