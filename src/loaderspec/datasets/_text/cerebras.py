"""Cerebras' text layouts: `meta.dat`, and CSV cells that hold Python lists."""

import ast
import os
import re
from pathlib import Path, PureWindowsPath

import numpy as np

from loaderspec._errors import DataError
from loaderspec._formats.records import TABLE_SUFFIXES, Block, with_gzip
from loaderspec._storage.finding import Paths, find_split_files
from loaderspec._storage.text import read_lines
from loaderspec.datasets._text.store import Flat

_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_STRING_LIST = re.compile(rf"\[\s*(?:{_STRING}\s*(?:,\s*|(?=\])))*+\]")
_STRINGS = re.compile(_STRING)


def listed_files(path: Paths) -> dict[Path, int | None]:
    """The files to read, in order, with their row counts where a folder's `meta.dat` gives them."""
    files: dict[Path, int | None] = {}
    for entry in [path] if isinstance(path, (str, os.PathLike)) else path:
        meta = Path(entry).expanduser().absolute() / "meta.dat"
        if not meta.is_file():
            files |= dict.fromkeys(find_split_files(entry, with_gzip(".txt"), TABLE_SUFFIXES))
            continue
        for number, line in enumerate(read_lines(meta), 1):
            if not line.strip():
                continue
            if not (match := re.fullmatch(r"\s*(.*?\S)\s+(\d+)\s*", line)):
                raise DataError(f"{meta}, line {number}: expected a file's name and its row count, not {line!r:.80}.")
            # Some writers record the folder that the data was first written to.
            choices = [meta.parent / PureWindowsPath(match[1]).name, meta.parent / match[1]]
            choices.sort(key=lambda choice: choice != meta.parent / match[1] or os.path.isabs(match[1]))
            file = next((choice for choice in choices if choice.is_file()), None)
            if file is None or file in files:
                raise DataError(f"{meta}, line {number}: {match[1]} is missing or listed twice. Correct the line.")
            files[file] = int(match[2])
    if not files:
        raise DataError(f"{path} lists no files. Check its meta.dat.")
    return files


def check_row_count(file: Path, listed: int | None, *found: int) -> None:
    if listed is not None and listed not in found:
        raise DataError(f"{file} has {found[0]} rows, but meta.dat says {listed}. It may be truncated; mend either.")


def number_lists(block: Block, column: int, name: str) -> Flat:
    """Cells such as `[101, 2023]`, `[np.float32(1.0)]` or a bare number, as int32."""
    rows = []
    for row, cell in enumerate(block.columns[column]):
        try:
            if isinstance(cell, str):
                text = (_NUMPY_SCALAR.sub(r"\1", cell) if "np." in cell else cell).strip()
                text = text[1:-1] if text.startswith("[") and text.endswith("]") else text
                cell = {"True": [1], "False": [0], "": []}.get(text.strip(), text.split(","))
            values = np.array(cell, np.float64, ndmin=1)
            if values.ndim > 1 or not (np.abs(values) < 2**31).all() or (values % 1).any():
                raise ValueError
        except (ValueError, TypeError):
            found = block.columns[column][row]
            raise DataError(f"{block.place(row)}: {name} must be a list of whole numbers, not {found!r:.60}.") from None
        rows.append(values)
    return Flat(np.concatenate(rows).astype(np.int32), np.array([len(row) for row in rows]))


def string_lists(block: Block, column: int) -> list[list[str]]:
    """Cells such as `['[CLS]', "it's"]`. They are matched against a pattern, never run."""
    rows = []
    for row, cell in enumerate(block.columns[column]):
        if isinstance(cell, list):
            rows.append(cell)
            continue
        try:
            if not _STRING_LIST.fullmatch(str(cell).strip()):
                raise ValueError
            rows.append([ast.literal_eval(text) if "\\" in text else text[1:-1] for text in _STRINGS.findall(cell)])
        except (ValueError, SyntaxError):
            raise DataError(f"{block.place(row)}: tokens must be a list of quoted strings, not {cell!r:.60}.") from None
    return rows
