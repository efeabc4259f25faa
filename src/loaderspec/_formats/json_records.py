"""The records of a JSON document, or of JSON Lines."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from loaderspec._errors import DataError
from loaderspec._formats.delimited import ColumnKey, match_column
from loaderspec._storage import File, Progress, parse_json, read_lines, read_pieces

_LARGEST_JSON = 1 << 30


def json_records(
    file: File, columns: Sequence[ColumnKey], encoding: str, progress: Progress | None
) -> Iterator[tuple[str, int, Any]]:
    """Yields each record as its unit ("line" or "record"), its number from 1, and its value.

    The wanted `columns` decide whether a document that is one object is a record itself, or wraps a list of them.
    """
    lines = ((at, line) for at, line in enumerate(read_lines(file, encoding, progress), 1) if line.strip())
    opening = list(islice(lines, 2))
    if _are_lines(file, [line.strip() for _, line in opening]):
        return (("line", at, parse_json(line, f"{file}, line {at}")) for at, line in chain(opening, lines))
    return (("record", at, record) for at, record in enumerate(_records_in(_document(file, encoding), columns), 1))


def _are_lines(file: File, opening: list[str]) -> bool:
    """Whether a file is JSON Lines. Its first two lines decide, since people give either suffix to either kind."""
    if not opening:
        return True
    if opening[0].startswith("["):
        return len(opening) > 1 and opening[0].endswith("]") and opening[1].startswith("[")
    return opening[0].startswith("{") and (file.suffix != ".json" or (opening[0].endswith("}") and len(opening) > 1))


def _document(file: File, encoding: str) -> Any:
    pieces, size = [], 0
    for piece in read_pieces(file, encoding):
        pieces.append(piece)
        if (size := size + len(piece)) > _LARGEST_JSON:
            raise DataError(f"{file} is one JSON document of over 1 GiB. Write it as JSON Lines.")
    return parse_json("".join(pieces), str(file))


def _records_in(document: Any, columns: Sequence[ColumnKey]) -> list[Any]:
    """Returns a document's records. An object with one list wraps them, unless only the object has a wanted column."""

    def has_column(value: Any) -> bool:
        names = list(value) if isinstance(value, dict) else []
        return any(match_column(column, names) or match_column(str(column).split(".")[0], names) for column in columns)

    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    lists = [value for value in document.values() if isinstance(value, list)]
    if len(lists) != 1 or (has_column(document) and not any(map(has_column, lists[0][:1]))):
        return [document]
    return lists[0]
