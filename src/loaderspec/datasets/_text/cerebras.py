"""Reading Cerebras' text layouts: `meta.dat`, and CSV cells that hold Python lists."""

import ast
import os
import re
from collections.abc import Iterator

import numpy as np

from loaderspec._errors import DataError
from loaderspec._records import TABLE_SUFFIXES, RecordReader, Records, TextOptions
from loaderspec._storage import File, Folder, Paths, entries_of, find_split_files, read_lines, with_compression
from loaderspec.specs._batch import Ragged

_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_STRING_LIST = re.compile(rf"\[\s*(?:{_STRING}\s*(?:,\s*|(?=\])))*+\]")
_STRINGS = re.compile(_STRING)


def listed_files(
    path: Paths, vocab_file: str | os.PathLike[str] | None, reading: TextOptions
) -> dict[File, int | None]:
    """Returns the files to read, in order and without the vocabulary, with any row counts that `meta.dat` gives."""
    files: dict[File, int | None] = {}
    for entry in entries_of(path):
        meta = Folder(entry).absolute().file("meta.dat")
        if not meta.exists():
            files |= dict.fromkeys(find_split_files(entry, with_compression(".txt"), TABLE_SUFFIXES))
            continue
        for number, line in enumerate(read_lines(meta), 1):
            if not line.strip():
                continue
            if not (match := re.fullmatch(r"\s*(.*?\S)\s+(\d+)\s*", line)):
                raise DataError(f"{meta}, line {number}: expected a file's name and its row count, not {line!r:.80}.")
            # Some writers record the folder that the data was first written to.
            as_listed, beside = meta.sibling(match[1]), meta.sibling(re.split(r"[/\\]", match[1])[-1])
            choices = [beside, as_listed] if match[1].startswith("/") else [as_listed, beside]
            file = next((choice for choice in choices if choice.exists()), None)
            if file is None or file in files:
                raise DataError(f"{meta}, line {number}: {match[1]} is missing or listed twice. Correct the line.")
            files[file.pinned()] = int(match[2])
    if not files:
        raise DataError(f"{path} lists no files. Check its meta.dat.")
    if vocab_file is not None:
        files = {file: rows for file, rows in files.items() if not file.is_same(File(vocab_file))} or files
    reading.refuse_unless_delimited(list(files))
    return files


def is_table(file: File, reading: TextOptions) -> bool:
    return file.name.lower().endswith(TABLE_SUFFIXES) or reading.is_delimited(file)


def documents_of(reader: RecordReader, file: File, column: str | int) -> Iterator[list[str]]:
    """Yields a text file's lines or a table's column, in blocks. Blank ones stay, since `meta.dat` may count them."""
    blocks = reader.blocks([file], [column]) if is_table(file, reader.options) else reader.lines([file])
    return (block.texts(0) for block in blocks)


def check_row_count(file: File, listed: int | None, *found: int) -> None:
    if listed is not None and listed not in found:
        raise DataError(f"{file} has {found[0]} rows, but meta.dat says {listed}. It may be truncated; mend either.")


def number_lists(block: Records, column: int, name: str) -> Ragged:
    """Parses cells such as `[101, 2023]`, `[np.float32(1.0)]` or a bare number into rows of int32."""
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
    return Ragged.from_lengths(np.concatenate(rows).astype(np.int32), np.array([len(row) for row in rows]))


def string_lists(block: Records, column: int) -> list[list[str]]:
    """Parses cells such as `['[CLS]', "it's"]`. They are matched against a pattern, and never run."""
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
