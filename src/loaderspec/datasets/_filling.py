"""Filling a `Store` in tasks. Each writes its blocks of rows to a file, and those are joined in order."""

import json
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from loaderspec._errors import DataError
from loaderspec._records import Part, RecordReader, TextOptions, deal, naming_true_lines
from loaderspec._storage import File, Progress, Tasks
from loaderspec._tasks import Workers
from loaderspec.specs._batch import Ragged

# Some rows, by column.
Block = Mapping[str, Ragged]
# Yields blocks, and may add to the facts that it is given. In a task it reads only the reader's `parts`.
Fill = Callable[[RecordReader, dict[str, Any]], Iterable[Block]]

# Less is tokenised sooner than processes start.
LEAST_PART_BYTES = 512 << 10
_LEAST_ROWS, _MOST_ROWS, _TASKS = 2048, 100_000, 32
# The progress bar counts bytes, and the rows of a library's dataset are taken to have this many.
_BYTES_A_ROW = 1000


class Found(NamedTuple):
    """What was learned while rows were read: facts, and counts of remarks such as "rows were skipped"."""

    facts: dict[str, Any]
    notes: Counter[str]


class Share(NamedTuple):
    """One task: what fills its blocks, about how many bytes it reads, and from which parts of files."""

    fill: Fill
    size: int
    parts: Sequence[Part] = ()


@dataclass(frozen=True)
class InTasks:
    """Fills a store in tasks. Its rows are the same however the work is shared out.

    Attributes:
        shares: Lists the tasks. Of the facts that they find, the first of each name counts, unless it is false.
        finish: Given all the tasks' blocks in order, gives those to store. It is for what no task can know alone.
    """

    shares: Callable[[Workers], list[Share]]
    finish: Callable[[Iterator[Block], Found], Iterable[Block]] = lambda blocks, _: blocks

    def tasks(self, reading: TextOptions, workers: Workers) -> Tasks:
        shares = self.shares(workers)
        return Tasks("Tokenising", [share.size for share in shares], partial(_write_output, shares, reading))

    def joined(self, outputs: list[File]) -> tuple[Iterable[Block], Found]:
        """Returns the blocks, and what was found, which is complete once they have been read."""
        found = Found({}, Counter())
        return self.finish(_blocks_of(outputs, found), found), found


def shares_of_files(
    files: Sequence[File], reading: TextOptions, fill: Fill, has_plain_text: bool = False, cuts: bool = True
) -> list[Share]:
    """Shares out files.

    Args:
        has_plain_text: Whether a file that is no table has a row in each line.
        cuts: Whether a large file may be read in parts.
    """
    size = sum(file.size for file in files)
    # A limit on ragged rows is for all the files together.
    if size < 2 * LEAST_PART_BYTES or reading.max_ragged_rows:
        return [Share(fill, size, [Part(number, file, file.size) for number, file in enumerate(files)])]
    tasks = deal(files, reading, LEAST_PART_BYTES if cuts else size, "lines" if has_plain_text else None)
    return [Share(fill, sum(part.size for part in parts), parts) for parts in tasks]


def shares_of_rows(rows: int, fill: Callable[[range, RecordReader, dict[str, Any]], Iterable[Block]]) -> list[Share]:
    """Shares out rows that can be read by number. `fill` is given its own as a range."""

    def counting(own: range, reader: RecordReader, facts: dict[str, Any]) -> Iterator[Block]:
        yield from fill(own, reader, facts)
        if reader.progress:
            reader.progress(len(own) * _BYTES_A_ROW)

    bounds = [*range(0, rows or 1, min(_MOST_ROWS, max(_LEAST_ROWS, rows // _TASKS))), rows]
    return [Share(partial(counting, range(a, b)), (b - a) * _BYTES_A_ROW) for a, b in pairwise(bounds)]


def _write_output(
    shares: list[Share], reading: TextOptions, number: int, output: File, progress: Progress | None
) -> None:
    """Writes a zip archive of each block's arrays, and `found.json`."""

    def write(parts: Sequence[Part]) -> None:
        reader, facts, columns = RecordReader(reading, progress, parts), dict[str, Any](), []
        with output.create() as stream, zipfile.ZipFile(stream, "w") as archive:
            for at, block in enumerate(shares[number].fill(reader, facts)):
                columns.append({name: rows.values.dtype.name for name, rows in block.items()})
                for name, rows in block.items():
                    archive.writestr(zipfile.ZipInfo(f"{at}/{name}/values"), rows.values.tobytes())
                    archive.writestr(zipfile.ZipInfo(f"{at}/{name}/offsets"), rows.offsets.astype(np.int64).tobytes())
            continues = bool(parts and parts[0].start)
            found = [facts, reader.notes, columns, continues, reader.lines_in_part]
            archive.writestr(zipfile.ZipInfo("found.json"), json.dumps(found))

    parts = shares[number].parts
    naming_true_lines(parts, write) if parts else write(parts)


def _blocks_of(outputs: list[File], found: Found) -> Iterator[Block]:
    lines_before = 0
    for output in outputs:
        try:
            with output.open_uncached() as stream, zipfile.ZipFile(stream) as archive:
                facts, notes, columns, continues, lines = json.loads(archive.read("found.json"))
                lines_before *= continues
                _merge(found.facts, facts)
                found.notes.update(notes)
                for at, dtypes in enumerate(columns):
                    block = {name: _column(archive, f"{at}/{name}", dtype) for name, dtype in dtypes.items()}
                    if lines_before and (places := block.get("place")) is not None:
                        # Each place is a file's number and a line's.
                        block["place"] = Ragged(
                            (places.values.reshape(-1, 2) + [0, lines_before]).ravel(), places.offsets
                        )
                    yield block
                lines_before += lines
        except zipfile.BadZipFile as error:
            raise DataError(f"{output}, a task's output, is damaged ({error}). Run again.") from error


def _column(archive: zipfile.ZipFile, name: str, dtype: str) -> Ragged:
    values, offsets = archive.read(f"{name}/values"), archive.read(f"{name}/offsets")
    return Ragged(np.frombuffer(values, dtype), np.frombuffer(offsets, np.int64))


def _merge(facts: dict[str, Any], later: dict[str, Any]) -> None:
    for name, value in later.items():
        if isinstance(value, dict):
            _merge(facts.setdefault(name, {}), value)
        else:
            facts[name] = facts.get(name) or value
