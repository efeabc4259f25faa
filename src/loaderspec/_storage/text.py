"""Text files as people save them: gzipped or not, with any byte-order mark and line ending."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from loaderspec._errors import DataError

LONGEST_LINE = 256 << 20
_PIECE = 1 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}

Progress = Callable[[int], object]


def format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_bytes(path: Path) -> Iterator[tuple[Any, Any]]:
    with ExitStack() as stack:
        try:
            raw = stack.enter_context(open(path, "rb"))
            yield raw, stack.enter_context(gzip.GzipFile(fileobj=raw)) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(f"{path} cannot be read: {error}. Check it, or copy it again.") from error


def read_pieces(path: Path, encoding: str = "utf-8", progress: Progress | None = None) -> Iterator[str]:
    """A file's text, a megabyte at a time, with CRLF as LF. A lone CR is text, unless the file has no LF at all."""
    with open_bytes(path) as (raw, stream):
        data = stream.read(_PIECE)
        encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), encoding)
        try:
            decoder = codecs.getincrementaldecoder(encoding)()
        except LookupError:
            raise DataError(f"{encoding!r} is not an encoding. Try utf-8, cp1252 or utf-16.") from None
        lines, done, held, old_mac = 0, 0, "", None
        while True:
            try:
                text = held + decoder.decode(data, final=not data)
            except UnicodeError as error:
                line = lines + 1 + data.count(b"\n", 0, getattr(error, "start", 0))
                raise DataError(
                    f"{path}, line {line}: this is not {encoding} text. Save the file as UTF-8, or name its "
                    "encoding (Windows often writes cp1252)."
                ) from None
            if old_mac is None:
                if text[:200].count("\0") > len(text[:200]) // 4:
                    raise DataError(f"{path} is not text, or is UTF-16 with no byte-order mark. Save it as UTF-8.")
                old_mac = "\n" not in text and (text.endswith("\r") or text.count("\r") > 1)
            held = "\r" if data and text.endswith("\r") else ""
            text = text[: len(text) - len(held)].replace("\r\n", "\n") if "\r" in text else text
            text = text.replace("\r", "\n") if old_mac else text
            lines += text.count("\n")
            if progress is not None:
                progress(raw.tell() - done)
                done = raw.tell()
            if text:
                yield text
            if not data:
                return
            data = stream.read(_PIECE)


def read_line_blocks(path: Path, encoding: str = "utf-8", progress: Progress | None = None) -> Iterator[list[str]]:
    """A file's lines, many at a time. Only a line feed ends one: tabs and U+2028 are text."""
    unfinished, count = io.StringIO(), 0
    for text in read_pieces(path, encoding, progress):
        *lines, rest = text.split("\n")
        if lines:
            lines[0] = unfinished.getvalue() + lines[0]
            unfinished, count = io.StringIO(), count + len(lines)
            yield lines
        unfinished.write(rest)
        if unfinished.tell() > LONGEST_LINE:
            raise DataError(f"{path}, line {count + 1}: longer than {LONGEST_LINE} characters. Split it into lines.")
    if unfinished.tell():
        yield [unfinished.getvalue()]


def read_lines(path: Path, encoding: str = "utf-8", progress: Progress | None = None) -> Iterator[str]:
    for lines in read_line_blocks(path, encoding, progress):
        yield from lines


def parse_json(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = "nested too deeply" if isinstance(error, RecursionError) else error
        raise DataError(f"{place}: this is not valid JSON ({cause}). Correct or remove it.") from None


def read_json(path: Path, encoding: str = "utf-8") -> Any:
    return parse_json("".join(read_pieces(path, encoding)), str(path))
