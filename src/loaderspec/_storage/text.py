"""Text files as people save them: compressed or not, with any byte-order mark and line ending."""

import codecs
import io
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from loaderspec._errors import DataError
from loaderspec._storage.file import File

LONGEST_LINE = 256 << 20
_PIECE = 1 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Bytes that cannot be decoded become this, which no text holds, so that the error can name their line.
UNDECODED = "\udcff"
codecs.register_error("loaderspec", lambda error: (UNDECODED, error.end))  # type: ignore[attr-defined]

# Is told how many more of the stored bytes have been read.
Progress = Callable[[int], object]


class Span(NamedTuple):
    """Whole characters of an uncompressed file whose lines end in LF or CRLF, by their bytes."""

    start: int
    stop: int
    lines_before: int = 0


def read_pieces(
    file: File,
    encoding: str = "utf-8",
    progress: Progress | None = None,
    span: Span | None = None,
    is_strict: bool = True,
) -> Iterator[str]:
    """Yields a file's text in large pieces, with CRLF as LF. A lone CR stays, unless the file has no LF.

    Args:
        span: The only part of the file to read.
        is_strict: Whether bytes that cannot be decoded are refused, or else become `UNDECODED`.
    """
    with file.stream(span and span[:2]) as (data, bytes_read):
        lines, reported, is_old_mac = (span.lines_before, 0, False) if span else (0, 0, None)
        if span is None or span.start == 0:
            encoding = next((name for mark, name in _MARKS.items() if data.peek(4).startswith(mark)), encoding)
        for text in _decoded(file, data, encoding):
            if is_old_mac is None:
                if text[:200].count("\0") > len(text[:200]) // 4:
                    raise DataError(f"{file} is not text, or is UTF-16 with no byte-order mark. Save it as UTF-8.")
                is_old_mac = "\n" not in text and (text.endswith("\r") or text.count("\r") > 1)
            if "\r" in text:
                text = text.replace("\r\n", "\n").replace("\r", "\n" if is_old_mac else "\r")
            if is_strict and UNDECODED in text:
                raise not_decodable(file, lines + 1 + text.count("\n", 0, text.index(UNDECODED)), encoding)
            lines += text.count("\n") if is_strict else 0
            if progress is not None:
                progress(bytes_read() - reported)
                reported = bytes_read()
            yield text


def _decoded(file: File, data: io.BufferedReader, encoding: str) -> Iterator[str]:
    """Yields the decoded text in pieces, of which none ends between a CR and its LF."""
    try:
        with io.TextIOWrapper(data, encoding, errors="loaderspec", newline="\n") as reader:
            while text := reader.read(_PIECE):
                while text.endswith("\r") and (following := reader.read(1)):
                    text += following
                yield text
    except LookupError:
        raise DataError(f"{encoding!r} is not an encoding. Try utf-8, cp1252 or utf-16.") from None
    except UnicodeError:
        raise not_decodable(file, 1, encoding) from None


def not_decodable(file: File, line: int, encoding: str) -> DataError:
    return DataError(
        f"{file}, line {line}: this is not {encoding} text. Save the file as UTF-8, or name its encoding (Windows "
        "often writes cp1252)."
    )


def read_line_blocks(
    file: File,
    encoding: str = "utf-8",
    progress: Progress | None = None,
    span: Span | None = None,
    is_strict: bool = True,
) -> Iterator[list[str]]:
    """Yields a file's lines, many at a time. Only a line feed ends one: tabs and U+2028 are text."""
    unfinished, count = io.StringIO(), span.lines_before if span else 0
    for text in read_pieces(file, encoding, progress, span, is_strict):
        *lines, rest = text.split("\n")
        if lines:
            lines[0] = unfinished.getvalue() + lines[0]
            unfinished, count = io.StringIO(), count + len(lines)
            yield lines
        unfinished.write(rest)
        if unfinished.tell() > LONGEST_LINE:
            raise DataError(f"{file}, line {count + 1}: longer than {LONGEST_LINE} characters. Split it into lines.")
    if unfinished.tell():
        yield [unfinished.getvalue()]


def read_lines(file: File, encoding: str = "utf-8", progress: Progress | None = None) -> Iterator[str]:
    for lines in read_line_blocks(file, encoding, progress):
        yield from lines


def parse_json(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = "nested too deeply" if isinstance(error, RecursionError) else str(error)
        if isinstance(error, json.JSONDecodeError):
            cause += f", near {text[max(0, error.pos - 15) : error.pos + 25]!r}"
        raise DataError(f"{place}: this is not valid JSON ({cause}). Correct or remove it.") from None


def read_json(file: File, encoding: str = "utf-8") -> Any:
    return parse_json("".join(read_pieces(file, encoding)), str(file))
