"""One task of `pack`: some files, or a part of one, made into a shard."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, NamedTuple

import h5py
import numpy as np

from loaderspec._corpus.documents import DocumentReader, Documents
from loaderspec._corpus.hdf5 import SHARD_VERSION, write_attributes, write_origins, write_tokens
from loaderspec._corpus.tokenising import Encoded, Marking, Tokenizer
from loaderspec._errors import DataError
from loaderspec._records import Part, TextOptions, naming_true_lines
from loaderspec._storage import File, Progress, checksum_of, in_parallel
from loaderspec._tasks import cores_of_this_task

_COPIED_VALUES = 3 << 19
# A text that spells special tokens fewer times than this probably just mentions them.
_FEW_SPELLINGS = 10


@dataclass(frozen=True)
class Packing:
    """What to pack, and how.

    Attributes:
        names: Each file's path below the folder that holds them all, which is what the corpus remembers.
    """

    files: Sequence[File]
    names: Sequence[str]
    text_key: str
    reading: TextOptions
    tokenizer: Tokenizer
    marking: Marking
    max_bad_records: int = 0


class Shard(NamedTuple):
    """What a task made and found.

    Attributes:
        size, checksum: Of the file.
        offset: The byte at which its tokens start.
        lines: For a part of a file, how many lines it has. Its line numbers count from its own start.
        spelled, unknown: How often the text spelled a special token, and how many tokens are <unk>.
        nulls: For each table, its place among the inputs, its null texts and its rows.
        bad_records: For each, its file's place among the inputs, its unit, its number and the rest of its error.
    """

    size: int
    checksum: str
    offset: int
    tokens: int
    documents: int
    lines: int
    spelled: int
    unknown: int
    nulls: list[tuple[int, int, int]]
    bad_records: list[tuple[int, str, int, str]]


def write_shard(packing: Packing, parts: Sequence[Part], output: File, progress: Progress | None) -> Shard:
    return naming_true_lines(parts, partial(_write_shard, packing, output, progress))


def _write_shard(packing: Packing, output: File, progress: Progress | None, parts: Sequence[Part]) -> Shard:
    tokenizer, units = packing.tokenizer, dict[int, str]()
    reader = DocumentReader(parts, packing.text_key, packing.reading, packing.max_bad_records, progress)
    is_first, tokens, count, spelled, unknown = parts[0].number == parts[0].start == 0, 0, 0, 0, 0

    def encoded(documents: Documents) -> tuple[Documents, Encoded]:
        return documents._replace(texts=[]), tokenizer.encode(documents)

    # A contiguous array needs its length first, so the ids wait in a nameless file.
    with output.parent.scratch_file() as ids, output.parent.scratch_file() as origins:
        for documents, made in in_parallel(encoded, reader, cores_of_this_task()):
            units[documents.file] = documents.unit
            file_numbers = np.full(len(made.starts), len(units) - 1)
            if documents.starts or not tokens:
                origins.write(np.stack([tokens + made.starts, file_numbers, documents.numbers], axis=1).tobytes())
            ids.write(made.ids.data)
            tokens, count = tokens + len(made.ids), count + len(made.starts) * documents.ends
            spelled += made.spelled
            unknown += 0 if tokenizer.unknown_id is None else int(np.count_nonzero(made.ids == tokenizer.unknown_id))
            if is_first:
                refuse_many_spellings(packing.marking, spelled, count)
        with h5py.File(output.local_path(), "w") as file:
            offset = write_tokens(file, tokens, tokenizer.dtype, _read_back(ids, tokenizer.dtype)).id.get_offset()
            write_attributes(file, SHARD_VERSION, {"vocab_size": tokenizer.vocab_size, "eos_id": tokenizer.eos_id})
            named = [(packing.names[number], unit) for number, unit in units.items()]
            write_origins(file, named, (piece.reshape(-1, 3) for piece in _read_back(origins, np.dtype(np.int64))))
    made_so = output.size, checksum_of(output.pieces()), offset or 0
    return Shard(*made_so, tokens, count, reader.lines, spelled, unknown, reader.nulls, reader.bad_records)


def _read_back(spool: IO[bytes], dtype: np.dtype[Any]) -> Iterator[np.ndarray]:
    spool.seek(0)
    while piece := spool.read(_COPIED_VALUES * dtype.itemsize):
        yield np.frombuffer(piece, dtype)


def refuse_many_spellings(marking: Marking, spelled: int, documents: int) -> None:
    if marking.parses_specials is None and spelled >= max(_FEW_SPELLINGS, documents):
        raise DataError(
            f"The text spells a special token {spelled} times in its first {max(1, documents)} documents. If "
            "those are meant as the tokens themselves, pass --parse-specials; if as text, --no-parse-specials."
        )
