"""The documents that `pack` finds in files: a whole text file, or one column of each record."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from loaderspec._errors import DataError, suggest
from loaderspec._formats import (
    DELIMITED_SUFFIXES,
    JSON_SUFFIXES,
    PARQUET_SUFFIXES,
    RecordReader,
    TextOptions,
    has_surrogate,
    match_column,
)
from loaderspec._progress import progress_bar
from loaderspec._storage import File, Progress, read_pieces, with_compression
from loaderspec.datasets._text.tokenizers import STRETCH_CHARACTERS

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


class Text(NamedTuple):
    """A document, or a stretch of a long one."""

    text: str
    starts_document: bool = True
    ends_document: bool = True


def read_documents(files: Sequence[File], text_key: str, options: TextOptions) -> Iterator[Text]:
    options.refuse_unless_delimited(files)
    for file in files:
        if file.suffix not in PARQUET_SUFFIXES:
            _check_opening(file)
    with progress_bar("Packing", total=sum(file.size for file in files)) as bar:
        for file in files:
            if file.suffix in JSON_SUFFIXES + PARQUET_SUFFIXES or options.is_delimited(file):
                yield from _column(file, text_key, RecordReader(options, bar.update))
            else:
                yield from _stretches(_plain_text(file, text_key, options.encoding, bar.update))


def _check_opening(file: File) -> None:
    with file.stream() as (data, _):
        opening = data.read(512)
    for mark, kind, remedy in _NOT_TEXT:
        if re.match(mark, opening):
            raise DataError(f"{file} is {kind}, not text. {remedy}.")


def _column(file: File, key: str, reader: RecordReader) -> Iterator[Text]:
    names = RecordReader(reader.options).column_names(file, [key])
    if names and not match_column(key, names) and key.partition(".")[0] not in names:
        raise DataError(
            f"{file} has no key {key!r}. {suggest(key, names)} Set it with --text-key, or end its name in .txt to "
            "pack it whole."
        )
    nulls = rows = 0
    for block in reader.blocks([file], [key]):
        rows += len(block.numbers)
        for row, cell in enumerate(block.columns[0]):
            if cell is None:
                nulls += 1
            elif not isinstance(cell, str):
                raise DataError(f"{block.place(row)}: {key!r} is {cell!r:.40}, not text. Correct or remove it.")
            elif has_surrogate(cell):
                raise DataError(f"{block.place(row)}: {key!r} holds half of a surrogate pair. Correct or remove it.")
            else:
                yield Text(cell)
    # A null is skipped as an empty text is. But if all are null, the text must be in another column.
    if nulls and nulls == rows:
        raise DataError(f"{file}: {key!r} is null in all {rows} rows. Set --text-key, or leave the file out.")


def _plain_text(file: File, key: str, encoding: str, progress: Progress) -> Iterator[str]:
    for number, piece in enumerate(read_pieces(file, encoding, progress)):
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


def _stretches(pieces: Iterable[str]) -> Iterator[Text]:
    """Cuts a long document into stretches, each before a space between two letters, where tokenizers split anyway."""
    held, is_first = "", True
    for piece in pieces:
        if len(held) >= STRETCH_CHARACTERS:
            spaces = (at for at in range(len(held) - 2, 0, -1) if held[at] == " ")
            cut = next((at for at in spaces if held[at - 1].isalpha() and held[at + 1].isalpha()), len(held))
            yield Text(held[:cut], is_first, ends_document=False)
            held, is_first = held[cut:], False
        held += piece
    yield Text(held, is_first)
