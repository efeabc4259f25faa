"""Finds a row's cells by name, and reads their values, which a file may hold as JSON text."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from loaderspec._errors import DataError, listing, suggest
from loaderspec._records import ColumnKey

# What NumPy prints otherwise than Python: the items of an array without commas, and `array(..., dtype=object)`. Quoted
# text is matched first, so that it is passed over.
_TEXT_OR_NUMPYS = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
    r"|(?P<gap>(?<=[})])\s+(?=\{|array\())|array(?=\()|,\s*dtype=[^)]*"
)
_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, (str, list, dict, bytes)) and not value)


def text_of(value: Any, what: str) -> str:
    if isinstance(value, (bytes, list, dict)):
        raise DataError(f"expected text in {what}, not {value!r:.60}. Correct the row, or the column's name")
    return "" if is_blank(value) else str(value)


def truth_of(value: Any) -> bool | None:
    """Reads "true", "false", 1 or 0 as a boolean, and anything else as None."""
    return _TRUTHS.get(str(value).strip().lower())


def from_text(text: str) -> list[Any] | dict[str, Any] | None:
    """Returns the list or object that a text spells, in JSON or as pandas writes it to CSV, or else None."""
    if not (text := text.strip()).startswith(("[", "{")):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        literal = ast.literal_eval(
            _TEXT_OR_NUMPYS.sub(lambda found: "," if found["gap"] else found["text"] or "", text)
        )
        return json.loads(json.dumps(literal))
    return None


def parsed(value: Any, what: str) -> Any:
    """Returns a value that should be a list or an object, parsed if it is text. `what` names it in errors."""
    if not isinstance(value, str):
        return value
    if value.strip() in ("", "null"):
        return None
    if (found := from_text(value)) is None:
        raise DataError(f"expected {what} as JSON, not {value!r:.60}. Correct the row, or write it with json.dumps")
    return found


def object_of(value: Any, what: str) -> dict[str, Any]:
    if is_blank(found := parsed(value, what)):
        return {}
    if not isinstance(found, dict):
        raise DataError(f"expected {what} as an object, not {value!r:.60}. Correct or remove the row")
    return found


def objects_of(value: Any, what: str) -> list[dict[str, Any]]:
    """Reads a list of objects, of which the whole or each item may be text. A single object gives a list of one."""
    found = parsed(value, what)
    listed = [] if is_blank(found) else found if isinstance(found, list) else [found]
    items: list[Any] = [from_text(item) if isinstance(item, str) else item for item in listed]
    if not all(isinstance(item, dict) for item in items):
        raise DataError(
            f"expected {what} as a list of objects, not {value!r:.60}. Correct the row, or the column's name"
        )
    return items


class Row:
    """A row's cells, by a column's name in any case, by its number, or by `a.b` for a key within an object.

    Args:
        renamed: Maps a column's usual name to the one that it has in this data, or to None to leave it out.
        is_delimited: Whether the row is of CSV, where a list can only be held as text.
    """

    def __init__(self, cells: Mapping[str, Any], renamed: Mapping[str, ColumnKey | None], is_delimited: bool) -> None:
        self.cells, self.renamed, self.is_delimited = cells, renamed, is_delimited
        self._folded = {str(name).strip().lower(): cell for name, cell in reversed(list(cells.items()))}

    def find(self, column: ColumnKey) -> list[Any]:
        """Returns a list of the one cell, or an empty list if the row has no such column."""
        if isinstance(column, int):
            return list(self.cells.values())[column : column + 1]
        if column in self.cells:
            return [self.cells[column]]
        if (folded := column.strip().lower()) in self._folded:
            return [self._folded[folded]]
        outer, _, key = column.rpartition(".")
        return self._within(outer).find(key) if outer else []

    def _within(self, column: ColumnKey) -> "Row":
        cell = next(iter(self.find(column)), None)
        inner = from_text(cell) if isinstance(cell, str) else cell
        return Row(inner if isinstance(inner, dict) else {}, {}, self.is_delimited)

    def beside(self, column: ColumnKey) -> "Row":
        """Returns this row, with the other keys of the object `a` as columns too if `column` is `a.b`."""
        outer = str(column).rpartition(".")[0]
        if not outer or column in self.cells:
            return self
        others = {name: cell for name, cell in self.cells.items() if str(name).lower() != outer.lower()}
        inner = {name: cell for name, cell in self._within(outer).cells.items() if not is_blank(cell)}
        return Row(others | inner, self.renamed, self.is_delimited)

    def required(self, column: ColumnKey) -> Any:
        if not (found := self.find(column)):
            hint = suggest(column, self.cells)
            hint = hint if hint.startswith("Did") else "Name one of those; without a header, give numbers from 0."
            raise DataError(
                f"there is no column {column!r}. The columns are: {listing(self.cells)}. {hint.rstrip('.')}"
            )
        return found[0]

    def get(self, name: str) -> Any:
        """Returns the cell of an optional column, given its usual name, or None if the row lacks it."""
        column = self.renamed.get(name, name)
        return None if column is None else next(iter(self.find(column)), None)

    def filled(self, names: Iterable[str]) -> list[str]:
        """Returns those of these columns that hold something."""
        return [name for name in names if not is_blank(self.get(name))]

    def present(self, names: Iterable[str]) -> list[str]:
        """Returns those of these columns that the row has, even if they are empty."""
        return [name for name in names if (column := self.renamed.get(name, name)) is not None and self.find(column)]
