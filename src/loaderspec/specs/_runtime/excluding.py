"""Reading `exclude_rows`: a list, lists by source, what `loaderspec replay` gives, or a file of any of these."""

import csv
import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from loaderspec._errors import DataError, check_count, listing, suggest
from loaderspec._storage import File, parse_json, read_lines

_LARGEST_FILE = 1 << 30
_LINE = re.compile(
    r'\s*(?:(?P<source>"(?:[^"\\]|\\.)*"|[^#"\s,;]*)\s*[\s,;]\s*)??(?:"?(?P<row>\d{1,18})"?)?\s*(?:#.*)?'
)
_FORMS = "Give a list of row numbers, under a mixture such a list for each source's name, or a file"

# A source's name, or None for a dataset that is no mixture, and a row's number in that.
_Entry = tuple[str | None, int]


class Exclusions:
    """The rows to leave out of training, in ascending order for each source. `place` is what errors call them."""

    def __init__(self, given: Any = ()) -> None:
        is_a_file = isinstance(given, (str, os.PathLike))
        self.place = f"exclude_rows ({given})" if is_a_file else "exclude_rows"
        found = defaultdict(list)
        for source, row in _in_file(File(given)) if is_a_file else _entries(given, self.place):
            found[source].append(row)
        self.by_source = {source: np.unique(np.array(rows, np.int64)) for source, rows in found.items()}

    def __len__(self) -> int:
        return sum(map(len, self.by_source.values()))

    def as_given(self) -> list[int] | dict[str | None, list[int]]:
        """Returns the rows as plain values that `exclude_rows` takes."""
        by_source = {source: rows.tolist() for source, rows in self.by_source.items()}
        return by_source.get(None, by_source or [])

    def among(self, names: Collection[str | None], bounds: np.ndarray) -> np.ndarray:
        """Returns those of these sources, by their numbers in the whole. Source i has rows `bounds[i]` and on."""
        if None in self.by_source and None not in names:
            raise DataError(
                f"{self.place} has rows without a source, but the data is a mixture. List them by source, as in "
                f"{{{next(iter(names))}: [3, 17]}}. Its sources are {listing(names)}."
            )
        found = [np.empty(0, np.int64)]
        for name, start, stop in zip(names, bounds, bounds[1:]):
            if len(rows := self.by_source.get(name, found[0])) and rows[-1] >= stop - start:
                whose = "the dataset" if name is None else f"source {name}"
                raise DataError(
                    f"{self.place} has row {rows[-1]}, but {whose} has {stop - start} rows, counted from 0."
                )
            found.append(start + rows)
        return np.concatenate(found)

    def check_sources(self, today: Collection[str | None], dropped: Collection[str | None]) -> None:
        """Refuses a name that the run has never had. A source that has been dropped may keep its list."""
        for name in self.by_source.keys() - {*today, *dropped}:
            remedy = "The data is no mixture, so give a plain list." if None in today else suggest(name, today)
            raise DataError(f"{self.place} names source {name!r}, which the run does not have. {remedy}")


def _entries(given: Any, place: str, source: str | None = None) -> Iterator[_Entry]:
    if isinstance(given, Mapping) and source is None:
        if isinstance(given.get("rows"), list) and "matches" in given:
            yield from _entries(given["rows"], place)
        elif isinstance(given.get("row"), int):
            yield from _entries([given], place)
        else:
            yield from (entry for name, rows in given.items() for entry in _entries(rows, place, str(name)))
        return
    if isinstance(given, (str, os.PathLike)) and source is not None and place == "exclude_rows":
        yield from ((name or source, row) for name, row in _in_file(File(given)))
        return
    given = given.tolist() if hasattr(given, "tolist") else [] if given is None else given
    if isinstance(given, (str, bytes, Mapping)) or not isinstance(given, Iterable):
        raise DataError(f"{place} cannot be {given!r:.60}. {_FORMS}.")
    for item in given:
        name, row = (item.get("source"), item.get("row")) if isinstance(item, Mapping) else (None, item)
        if (number := check_count(f"A row of {place}", row, least=0)) >= 10**18:
            raise DataError(f"{place} has row {row}, and no dataset has so many. Check it.")
        yield source if name is None else str(name), number


def _in_file(file: File) -> Iterator[_Entry]:
    if file.size > _LARGEST_FILE:
        raise DataError(f"{file} is larger than 1 GiB. To leave out so many rows, use filtered.spec.")
    lines = [(number, line) for number, line in enumerate(read_lines(file), 1) if line.strip()]
    opening = lines[0][1].strip() if lines else ""
    if opening.startswith("{") and opening.endswith("}"):
        for number, line in lines:
            yield from _entries(parse_json(line, place := f"{file}, line {number}"), place)
    elif opening.startswith(("[", "{")):
        yield from _entries(parse_json("\n".join(line for _, line in lines), str(file)), str(file))
    elif separator := next((mark for mark in ",;\t " if "row" in _cells(opening.lower(), mark)), None):
        yield from _in_table(lines, separator, file)
    else:
        yield from _in_text(lines, file)


def _cells(header: str, separator: str) -> list[str]:
    """Splits a line that may be a header. A comment is none, nor is a line that ends in a row's number."""
    is_a_header = "#" not in header and not header[-1:].isdigit()
    return [cell.strip(' "') for cell in header.split(separator)] if is_a_header else []


def _in_table(lines: list[tuple[int, str]], separator: str, file: File) -> Iterator[_Entry]:
    """Reads a spreadsheet's columns `row` and `source`, whatever others it has."""
    records = csv.reader((line for _, line in lines), delimiter=separator, skipinitialspace=True)
    names = [name.strip().lower() for name in next(records)]
    for cells in (dict(zip(names, map(str.strip, record))) for record in records if any(record)):
        if not re.fullmatch(r"\d{1,18}", row := cells.get("row", ""), re.ASCII):
            raise DataError(
                f"{file}, line {lines[records.line_num - 1][0]}: {row!r:.60} is no row's number. Correct it."
            )
        yield cells.get("source") or None, int(row)


def _in_text(lines: list[tuple[int, str]], file: File) -> Iterator[_Entry]:
    for number, line in lines:
        entry = line if '"' in line.partition("#")[0] else line.partition("#")[0]
        found = _LINE.fullmatch(entry) if len(entry) < 10_000 else None
        if found is None or (found["source"] and found["row"] is None):
            raise DataError(
                f"{file}, line {number}: {line!r:.60} is no row. Write a row's number on each line, under a mixture "
                "after its source's name, which needs quotes if it has spaces. A # begins a comment."
            )
        if found["row"] is not None:
            name = found["source"] or None
            yield parse_json(name, f"{file}, line {number}") if name and name[0] == '"' else name, int(found["row"])


def as_line(source: str | None, row: int) -> str:
    """Returns a row as a line of a file for `exclude_rows`."""
    if source is None:
        return str(row)
    return f"{source if re.fullmatch(r'[A-Za-z0-9_./-]+', source) else json.dumps(source)} {row}"
