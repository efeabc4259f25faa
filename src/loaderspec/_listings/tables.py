"""Reading a table that lists files and their labels, in any format, as columns of text."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from loaderspec._errors import DataError
from loaderspec._labels import LabelNames, missing_labels, number_labels, refuse_doubtful_labels
from loaderspec._records import PLAIN_UTF8, TABLE_SUFFIXES, ColumnKey, RecordReader, Records, TextOptions, match_column
from loaderspec._storage import Paths, find_split_files, name_files, root_of

_WAY_OUT = "If it stands for no label, remove such rows. If it is a class, list all in label_names"


class Listing:
    """A table in CSV, TSV, JSON, JSON Lines or Parquet.

    Attributes:
        files: Its own files.
        folder: The folder that holds them, from which the paths in such a table usually lead.
    """

    def __init__(self, path: Paths, reading: TextOptions = PLAIN_UTF8) -> None:
        self.files = find_split_files(path, TABLE_SUFFIXES)
        reading.refuse_unless_delimited(self.files)
        self.folder = root_of([str(file) for file in self.files])
        self._reader = RecordReader(replace(reading, totals="keep"))
        self._places = np.empty((0, 2), np.int64)
        self._units: dict[int, str] = {}

    def __str__(self) -> str:
        return name_files(self.files)

    def first_of(self, names: Sequence[str]) -> str | None:
        """Returns the first of these columns that the table has, in any letter case."""
        has = self._reader.column_names(self.files[0])
        return next((name for name in names if match_column(name, has)), None)

    def read(self, columns: Sequence[ColumnKey]) -> list[pa.Array]:
        """Returns these columns as Arrow arrays of text. A null is "", and a list is written as JSON."""
        texts: list[list[pa.Array]] = [[] for _ in columns]
        places = []
        for number, file in enumerate(self.files):
            for block in self._reader.blocks([file], columns):
                self._units[number] = block.unit
                places.append(np.stack([np.full(len(block.numbers), number), block.numbers], axis=1))
                for at, own in enumerate(texts):
                    own.append(pa.array(_texts(block, at), pa.large_string()))
        if not places:
            raise DataError(f"{self} has no rows. Check the path.")
        self._places = np.concatenate(places)
        return list(map(pa.concat_arrays, texts))

    def locate(self, row: int) -> str:
        """Returns the file and the line of a row that has been read."""
        file, number = self._places[row].tolist()
        return f"{self.files[file]}, {self._units[file]} {number}"


def _texts(block: Records, column: int) -> list[str]:
    def plain(cell: Any) -> Any:
        # Hugging Face's columns of pictures and audio.
        if isinstance(cell, dict) and not cell.get("bytes") and "path" in cell:
            return cell["path"]
        return json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list) else cell

    return block._replace(columns=[list(map(plain, block.columns[column]))]).texts(0)


def number_classes(
    labels: Any, locate: Callable[[int], str], label_names: LabelNames = None
) -> tuple[np.ndarray, list[str] | None]:
    """Numbers labels as all built-in datasets do, and refuses one that is missing or in doubt.

    Args:
        labels: A text for each row, in a list or an array.
        locate: Says where the row with a given number stands.
        label_names: The classes in order, or a JSON file of them. By default names are sorted.

    Returns:
        Each row's class, and the classes' names. Labels that are numbers stay so, and have None for names.
    """
    encoded = (labels if isinstance(labels, pa.Array) else pa.array(labels, pa.large_string())).dictionary_encode()
    numbers = encoded.indices.to_numpy()
    found = dict(zip(encoded.dictionary.to_pylist(), map(locate, np.unique(numbers, return_index=True)[1].tolist())))
    for label in sorted(missing_labels(found, label_names, ())):
        raise DataError(f"{found[label]} has no label, but {label!r}. Give it one, or remove the row.")
    if label_names is None:
        refuse_doubtful_labels(found, _WAY_OUT)
    values, names = number_labels(found, label_names, _WAY_OUT)
    return values[numbers], names
