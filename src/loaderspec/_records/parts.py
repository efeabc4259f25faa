"""Dealing files out to tasks: small ones together, and a large one in parts, if its format can be read in parts.

The deal goes by the files alone, so that it is the same on any machine.
"""

import codecs
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Literal, NamedTuple, TypeVar

from loaderspec._errors import DataError, NotTheRowsFaultError
from loaderspec._records.arrow import PARQUET_SUFFIXES, open_parquet
from loaderspec._records.delimited import JSON_SUFFIXES, TextOptions
from loaderspec._records.json_records import are_lines
from loaderspec._storage import File, Span, codec_of, for_each_file

_Result = TypeVar("_Result")
# Where text may be cut: after a line, or after a word, before a character at which tokenizers split anyway.
Cut = Literal["lines", "words"]
END_OF_A_WORD = re.compile(r"[^\W\d_](?= [^\W\d_]|[\n。，、])")
_CUTS = {"lines": re.compile("\n"), "words": END_OF_A_WORD}

# Data makes from this many tasks to twice as many, as far as the limits on a task's size allow.
_TASKS = 32
_LARGEST_PART_BYTES = 256 << 20
_OPENING_BYTES = 1 << 20
_SEARCHED_AT_ONCE = 64 << 10


class Part(NamedTuple):
    """A file, or with a `cut` some of it.

    Attributes:
        number: The file's place among all the files.
        start, stop: Row groups, or else bytes, each of which stands for the first cut from there on.
        size: About how many bytes it has.
        lines_before: What to add to the numbers of its lines, which otherwise count from its own start.
    """

    number: int
    file: File
    size: int
    cut: Cut | Literal["row groups"] | None = None
    start: int = 0
    stop: int = 0
    lines_before: int = 0

    def span(self) -> Span | None:
        """Returns the bytes of a part of a text file, and None for any other part."""
        if self.cut is None or self.cut == "row groups":
            return None
        size, pattern = self.file.size, _CUTS[self.cut]
        if (start := self.start and _first_cut(self.file, self.start, self.stop, pattern)) is None:
            # All of it belongs to an earlier part's last line.
            return Span(self.stop, self.stop)
        later = (
            _first_cut(self.file, at, min(at + self.size, size), pattern) for at in range(self.stop, size, self.size)
        )
        return Span(start, next(filter(None, later), size), self.lines_before)

    def lines_above(self) -> int:
        """Counts the lines of its file before it, by reading them."""
        if (span := self.span()) is None:
            return 0
        with self.file.stream((0, span.start)) as (before, _):
            return sum(piece.count(b"\n") for piece in iter(lambda: before.read(_OPENING_BYTES), b""))


def _first_cut(file: File, start: int, stop: int, pattern: re.Pattern[str]) -> int | None:
    with file.open_uncached() as stream:
        stream.seek(start)
        for at in range(start, stop, _SEARCHED_AT_ONCE):
            text = stream.read(min(_SEARCHED_AT_ONCE, stop - at)).decode(errors="surrogateescape")
            if found := pattern.search(text):
                return at + len(text[: found.end()].encode(errors="surrogateescape"))
    return None


def deal(files: Sequence[File], options: TextOptions, least_part: int, plain_text: Cut | None) -> list[list[Part]]:
    """Returns each task's parts, in the files' order. A part of a file has a task to itself.

    Args:
        least_part: No file is cut into parts of fewer bytes.
        plain_text: Where a file that is no table may be cut, if anywhere.
    """
    # A power of two, so that a small edit to one file seldom moves the cuts in the others.
    size = min(_LARGEST_PART_BYTES, 1 << max(0, (sum(file.size for file in files) // _TASKS).bit_length() - 1))
    part_size, numbers = max(size, least_part), {file: number for number, file in enumerate(files)}
    large = [file for file in files if file.size >= 2 * part_size]
    found = for_each_file(lambda file: list(_parts(numbers[file], file, part_size, options, plain_text)), large)
    parts_of = dict(zip(large, found))
    tasks: list[list[Part]] = []
    room = 0
    for number, file in enumerate(files):
        if parts := parts_of.get(file):
            tasks += [[part] for part in parts]
            room = 0
        elif room > 0:
            tasks[-1].append(Part(number, file, file.size))
            room -= file.size
        else:
            tasks.append([Part(number, file, file.size)])
            room = size - file.size
    return tasks


def _parts(number: int, file: File, size: int, options: TextOptions, plain_text: Cut | None) -> Iterator[Part]:
    """Yields a file's parts, or nothing if it can only be read whole."""
    if file.suffix in PARQUET_SUFFIXES:
        groups = open_parquet(file).metadata.num_row_groups
        count = max(1, min(groups, file.size // size))
        bounds = [groups * at // count for at in range(count + 1)]
        yield from (Part(number, file, file.size // count, "row groups", *each) for each in pairwise(bounds))
    elif cut := _cut_of(file, options, plain_text):
        yield from (Part(number, file, size, cut, at, min(at + size, file.size)) for at in range(0, file.size, size))


def _cut_of(file: File, options: TextOptions, plain_text: Cut | None) -> Cut | None:
    # A quoted cell may hold line breaks, so no one can tell where a row starts without reading from the top.
    if options.is_delimited(file) or not _is_utf8(options.encoding):
        return None
    with file.open_uncached() as stream:
        opening = stream.read(_OPENING_BYTES)
    # UTF-16 has zeros, and the old Mac ends its lines in CR.
    if codec_of(opening) or opening.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in opening[:200]:
        return None
    if b"\r" in opening and b"\n" not in opening:
        return None
    if file.suffix not in JSON_SUFFIXES:
        return plain_text
    lines = [line.strip() for line in opening.decode("utf-8-sig", "replace").split("\n") if line.strip()]
    return "lines" if are_lines(file, lines[:2]) else None


def _is_utf8(encoding: str) -> bool:
    with suppress(LookupError):
        return codecs.lookup(encoding).name == "utf-8"
    return False


def naming_true_lines(parts: Sequence[Part], read: Callable[[Sequence[Part]], _Result]) -> _Result:
    """Returns `read(parts)`. If that finds a fault in a later part, it is read again, to name the line of the file."""
    try:
        return read(parts)
    except DataError as error:
        if parts[0].cut == "row groups" or not parts[0].start or isinstance(error, (NotTheRowsFaultError, OSError)):
            raise
        fault = error
    read([parts[0]._replace(lines_before=parts[0].lines_above())])
    raise fault
