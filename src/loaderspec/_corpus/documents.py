"""The documents that `pack` finds in files: a whole text file, or one column of each record."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, pairwise
from typing import NamedTuple

from loaderspec._errors import DataError, NotTheRowsFaultError, suggest
from loaderspec._records import (
    DELIMITED_SUFFIXES,
    END_OF_A_WORD,
    JSON_SUFFIXES,
    PARQUET_SUFFIXES,
    Part,
    RecordReader,
    Records,
    TextOptions,
    has_surrogate,
    match_column,
)
from loaderspec._storage import File, Progress, Span, read_pieces, with_compression
from loaderspec._tokenizers import STRETCH_CHARACTERS

_PLAIN_SUFFIXES = (".txt", ".md")
# A folder gives its files of the first kind. The second kind may be documents too, or else lists and notes about them,
# so a folder that has both is refused.
TEXT_KINDS = (
    with_compression(*_PLAIN_SUFFIXES, *JSON_SUFFIXES) + PARQUET_SUFFIXES,
    with_compression(*DELIMITED_SUFFIXES, ".text", ".markdown", ".rst", ".tex", ".html", ".xml", ".pdf", ".arrow"),
)
_UNPACK = "Unpack it: only gzip, zstd and bzip2 are read as they are"
_EXTRACT = "Save its text as JSON Lines or Parquet"
# For each kind of file that is not text: a pattern for its first bytes, its name, and the remedy.
_NOT_TEXT = [
    (rb"PAR1\x15", "Parquet", "End its name in .parquet, and do not compress it again"),
    (rb"PK\x03\x04", "a zip archive", _UNPACK),
    (rb"(?s).{257}ustar[\0 ]", "a tar archive", _UNPACK),
    (rb"\xfd7zXZ|\x04\x22\x4d\x18|7z\xbc\xaf|Rar!\x1a|\x1f\x8b|\x28\xb5\x2f\xfd", "compressed", _UNPACK),
    (rb"%PDF-\d", "a PDF", _EXTRACT),
    (rb"ARROW1\0|\xff{4}", "Arrow", _EXTRACT),
    (rb"\x89HDF|\x93NUMPY", "an array", "Give token ids to tokens.spec as they are"),
]
_CONTROLS = re.compile(r"[\0-\x06\x0e-\x1a\x1c-\x1f]")
# The largest share of control characters in text. In random bytes they are a tenth.
_MOST_CONTROLS = 0.02
# The end of a stretch is first sought among so many of its last characters.
_SEARCHED = 4096


class Documents(NamedTuple):
    """Some documents of one file, or a stretch of a long one, which may not be the one that `starts` or `ends` it.

    Attributes:
        file: The file's place among the inputs.
        unit: What the `numbers` count, such as "line". It is empty for a file that is one document.
    """

    file: int
    unit: str
    numbers: Sequence[int]
    texts: list[str]
    starts: bool = True
    ends: bool = True


class DocumentReader:
    """Yields the documents in a task's parts, less the empty ones. It skips up to `most_bad` bad records.

    Attributes:
        lines, nulls, bad_records: What it has found, as a `Shard` records it.
    """

    def __init__(
        self, parts: Sequence[Part], key: str, options: TextOptions, most_bad: int, progress: Progress | None
    ) -> None:
        self._key, self._most_bad = key, most_bad
        self._reader = RecordReader(options, progress, parts, self._skip)
        self._numbers = {part.file: part.number for part in parts}
        self.nulls: list[tuple[int, int, int]] = []
        self.bad_records: list[tuple[int, str, int, str]] = []

    @property
    def lines(self) -> int:
        return self._reader.lines_in_part

    def __iter__(self) -> Iterator[Documents]:
        for part in self._reader.parts:
            if part.file.suffix not in PARQUET_SUFFIXES and not part.start:
                _check_opening(part.file)
            if part.file.suffix in JSON_SUFFIXES + PARQUET_SUFFIXES or self._reader.options.is_delimited(part.file):
                yield from self._of_a_table(part)
            else:
                yield from self._of_plain_text(part)
        # A block's lines are all parsed before any is looked into.
        self.bad_records.sort()

    def _skip(self, file: File, unit: str, number: int, error: DataError) -> None:
        if len(self.bad_records) >= self._most_bad:
            raise too_many_bad_records(self._most_bad, str(error)) from None
        cause = error.args[0].removeprefix(f"{file}, {unit} {number}")
        self.bad_records.append((self._numbers[file], unit, number, cause))

    def _of_a_table(self, part: Part) -> Iterator[Documents]:
        if not part.start:
            _check_has_key(part.file, self._key, self._reader.options)
        nulls = rows = 0
        for block in self._reader.blocks([part.file], [self._key]):
            numbers, texts = block.numbers, list(block.columns[0])
            nulls, rows = nulls + texts.count(None), rows + len(texts)
            if set(map(type, texts)) != {str} or not all(texts) or any(map(has_surrogate, texts)):
                kept = [row for row in range(len(texts)) if self._is_text(block, row)]
                numbers, texts = [numbers[row] for row in kept], [texts[row] for row in kept]
            if texts:
                yield Documents(part.number, block.unit, numbers, texts)
        self.nulls.append((part.number, nulls, rows))

    def _is_text(self, block: Records, row: int) -> bool:
        if (cell := block.columns[0][row]) is None or (isinstance(cell, str) and not has_surrogate(cell)):
            return bool(cell)
        fault = "holds half of a surrogate pair" if isinstance(cell, str) else f"is {cell!r:.40}, not text"
        error = DataError(f"{block.place(row)}: {self._key!r} {fault}. Correct or remove it.")
        self._skip(block.file, block.unit, block.numbers[row], error)
        return False

    def _of_plain_text(self, part: Part) -> Iterator[Documents]:
        span, reader = part.span(), self._reader
        stretches = _stretches(_plain_text(part.file, self._key, reader.encoding, reader.progress, span))
        try:
            held = list(islice(stretches, 2))
        except DataError as error:
            # A short file is a record like any other. Of a long one, some may already be packed.
            found = re.match(rf"{re.escape(str(part.file))}, line (\d+)", error.args[0])
            if span is not None or found is None or isinstance(error, NotTheRowsFaultError):
                raise
            self._skip(part.file, "line", int(found[1]), error)
            return
        starts, ends = span is None or span.start == 0, span is None or span.stop == part.file.size
        for text, following in pairwise(chain(held, stretches, [None])):
            if text:
                yield Documents(part.number, "", [0], [text], starts, ends and following is None)
                starts = False


def too_many_bad_records(most: int, error: str) -> DataError:
    way_out = (
        f"That is more bad records than --max-bad-records {most}" if most else "To skip it, pass --max-bad-records"
    )
    return DataError(f"{error} {way_out}.")


def _check_opening(file: File) -> None:
    with file.stream() as (data, _):
        opening = data.read(512)
    for mark, kind, remedy in _NOT_TEXT:
        if re.match(mark, opening):
            raise DataError(f"{file} is {kind}, not text. {remedy}.")


def _check_has_key(file: File, key: str, options: TextOptions) -> None:
    names = RecordReader(options, forgive=lambda *_: None).column_names(file, [key])
    if names and not match_column(key, names) and key.partition(".")[0] not in names:
        raise DataError(
            f"{file} has no key {key!r}. {suggest(key, names)} Set it with --text-key, or end its name in .txt to "
            "pack it whole."
        )


def _plain_text(file: File, key: str, encoding: str, progress: Progress | None, span: Span | None) -> Iterator[str]:
    for number, piece in enumerate(read_pieces(file, encoding, progress, span), bool(span and span.start)):
        sample = piece[: 1 << 16]
        if len(_CONTROLS.findall(sample)) > max(2, _MOST_CONTROLS * len(sample)):
            raise DataError(f"{file} is full of control characters, so it is not text. {_EXTRACT}.")
        if not number and file.suffix not in _PLAIN_SUFFIXES and _opens_with_record(piece, key):
            raise DataError(f"{file} holds JSON Lines. End its name in .jsonl, or in .txt to pack the JSON itself.")
        yield piece


def _opens_with_record(text: str, key: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(record := json.loads(text.partition("\n")[0]), dict) and key in record
    return False


def _stretches(pieces: Iterable[str]) -> Iterator[str]:
    """Cuts a long document into stretches, each after a word, where tokenizers split anyway."""
    held = ""
    for piece in pieces:
        if len(held) >= STRETCH_CHARACTERS:
            found = END_OF_A_WORD.search(held, len(held) - _SEARCHED) or END_OF_A_WORD.search(held, len(held) // 2)
            cut = found.end() if found else len(held)
            yield held[:cut]
            held = held[cut:]
        held += piece
    yield held
