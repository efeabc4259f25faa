"""Rows that are worked out once, such as tokenised text, and kept in the cache as ragged columns."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import IO, Any

import numpy as np

from loaderspec._errors import DataError, warn
from loaderspec._progress import progress_bar
from loaderspec._records import PLAIN_UTF8, RecordReader, TextOptions
from loaderspec._storage import File, FileInputs, Folder, cached, cached_from_tasks, fingerprint_files, name_files
from loaderspec.datasets._filling import Block, Fill, Found, InTasks
from loaderspec.specs._batch import Ragged

_STORE_VERSION = 3


class Store:
    """The columns and facts that `fill` makes of some files, once for these `options`. Messages call it `place`."""

    def __init__(
        self,
        files: Sequence[File],
        options: object,
        fill: Fill | InTasks,
        reading: TextOptions = PLAIN_UTF8,
        place: str = "",
    ) -> None:
        self.files, self.place = list(files), place or name_files(files)
        key = [_STORE_VERSION, FileInputs(files), options, reading]
        if isinstance(fill, InTasks):
            plan = partial(fill.tasks, reading)
            self._folder = cached_from_tasks("text", key, plan, lambda made, new: self._write(new, *fill.joined(made)))
        else:
            self._folder = cached("text", key, lambda new: self._build(new, fill, reading))
        record = self.record()
        self.facts, self._dtypes = record["facts"], record["dtypes"]
        self.report(record["notes"])

    def record(self) -> dict[str, Any]:
        """Reads the stored facts, dtypes and notes. A fact that is too large to keep can so be read again."""
        return json.loads(self._folder.file("store.json").read())

    @property
    def marks(self) -> dict[str, str]:
        """What `mark` has recorded, for a dataset's fingerprint."""
        return self.facts.get("marks", {})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "columns"}

    @cached_property
    def columns(self) -> dict[str, Ragged]:
        columns = {}
        for at, (name, dtype) in enumerate(self._dtypes.items()):
            offsets = self._folder.file(f"{at}.offsets").mapped().view(np.int64)
            values = self._folder.file(f"{at}.values").mapped(int(offsets[-1]) * np.dtype(dtype).itemsize)
            columns[name] = Ragged(values.view(dtype), offsets)
        return columns

    def __getitem__(self, name: str) -> Ragged:
        return self.columns[name]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    @cached_property
    def content(self) -> str:
        return fingerprint_files(self.files)

    def locate(self, index: int) -> str:
        """Returns the file and the line or record that a row came from. It needs the column from `places_of`."""
        return place_of(self["place"][index], self.files, self.facts)

    def report(self, notes: Mapping[str, int]) -> None:
        """Warns once of all the notes, such as "rows were skipped", whose count is not zero."""
        if counted := [f"{count} {what}" for what, count in notes.items() if count]:
            warn(f"{self.place}: {'; '.join(counted)}.")

    def _build(self, folder: Folder, fill: Fill, reading: TextOptions) -> None:
        with progress_bar("Tokenising", total=sum(file.size for file in self.files)) as bar:
            reader = RecordReader(reading, bar.update)
            found = Found({}, reader.notes)
            self._write(folder, fill(reader, found.facts), found)

    def _write(self, folder: Folder, blocks: Iterable[Block], found: Found) -> None:
        """Writes the blocks, and then what was `found` on the way."""
        writers: dict[str, _ColumnWriter] = {}
        with ExitStack() as stack:
            for name, rows in (column for block in blocks for column in block.items()):
                if name not in writers:
                    files = (folder.file(f"{len(writers)}.{kind}") for kind in ("values", "offsets"))
                    values, offsets = (stack.enter_context(file.create()) for file in files)
                    writers[name] = _ColumnWriter(values, offsets, rows.values.dtype.name)
                writers[name].append(rows)
        notes = {what: count for what, count in found.notes.items() if count}
        if not any(writer.size for writer in writers.values()):
            counted = "".join(f"; {count} {what}" for what, count in notes.items())
            raise DataError(f"{self.place} holds no rows of text{counted}. Check the path and the columns.")
        dtypes = {name: writer.dtype for name, writer in writers.items()}
        folder.file("store.json").write_text(json.dumps({"dtypes": dtypes, "facts": found.facts, "notes": notes}))


def mark(facts: dict[str, Any], name: str, value: str) -> None:
    """Records that these rows needed a treatment which most data does not, so that their fingerprint says so."""
    facts.setdefault("marks", {})[name] = value


def places_of(unit: str, numbers: Iterable[int], file_number: int, facts: dict[str, Any]) -> dict[str, Ragged]:
    """Returns the column that says where rows stand in their file: at these `numbers` of lines or records."""
    facts.setdefault("units", {})[str(file_number)] = unit
    return {"place": Ragged.of([(file_number, number) for number in numbers], np.int64)}


def place_of(cell: np.ndarray, files: Sequence[File], facts: dict[str, Any]) -> str:
    """Puts a cell of that column into words."""
    file, number = cell.tolist()
    return f"{files[file]}, {facts['units'][str(file)]} {number}"


class _ColumnWriter:
    def __init__(self, values: IO[bytes], offsets: IO[bytes], dtype: str) -> None:
        self.values, self.offsets, self.dtype, self.size = values, offsets, dtype, 0
        offsets.write(bytes(8))

    def append(self, rows: Ragged) -> None:
        self.values.write(np.ascontiguousarray(rows.values, self.dtype).data)
        self.offsets.write((self.size + rows.offsets[1:]).data)
        self.size += len(rows.values)
