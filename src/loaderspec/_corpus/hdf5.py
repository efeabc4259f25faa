"""A corpus or a shard as an HDF5 file: its tokens, and the record that each document came from."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import h5py
import numpy as np

FILE_VERSION, SHARD_VERSION = 1, 2
# The bytes of a JSON list of each id's token.
VOCABULARY = "vocabulary"
# A group. `documents` has a row for each document: its first token, its file and its record's number. `files` is the
# bytes of a JSON list of each file's name and what its numbers count.
ORIGINS = "origins"
_ORIGINS_A_CHUNK = 4096


def write_tokens(file: h5py.File, tokens: int, dtype: np.dtype[Any], pieces: Iterable[np.ndarray]) -> h5py.Dataset:
    """Writes the contiguous array `data`, which can so be mapped."""
    data, at = file.create_dataset("data", (tokens,), dtype, track_times=False), 0
    for piece in pieces:
        data[at : at + len(piece)] = piece
        at += len(piece)
    return data


def write_attributes(file: h5py.File, version: int, attributes: Mapping[str, Any]) -> None:
    file.attrs.update(loaderspec_corpus_version=version, **attributes)


def write_json(group: h5py.Group, name: str, text: bytes) -> None:
    group.create_dataset(name, data=np.frombuffer(text, np.uint8), compression="gzip", track_times=False)


def write_origins(file: h5py.File, files: Sequence[Sequence[str]], pieces: Iterable[np.ndarray]) -> None:
    options = {"chunks": (_ORIGINS_A_CHUNK, 1), "shuffle": True, "compression": 1, "track_times": False}
    group = file.create_group(ORIGINS)
    documents = group.create_dataset("documents", (0, 3), np.int64, maxshape=(None, 3), **options)
    for piece in pieces:
        documents.resize(len(documents) + len(piece), axis=0)
        documents[len(documents) - len(piece) :] = piece
    write_json(group, "files", json.dumps(files).encode())


def read_files(file: h5py.File) -> list[list[str]]:
    return json.loads(file[ORIGINS]["files"][:].tobytes())


def origins_between(file: h5py.File, start: int, stop: int, lines_before: int = 0) -> list[str]:
    """Names the records that gave these tokens, file by file. A corpus that does not record them has none."""
    if ORIGINS not in file:
        return []
    documents, files = file[ORIGINS]["documents"], read_files(file)
    rows = range(len(documents))
    first = bisect_right(rows, start, key=lambda row: documents[row, 0]) - 1
    found = documents[max(0, first) : bisect_left(rows, stop, key=lambda row: documents[row, 0])].tolist()
    named = []
    for number, of_file in groupby(found, lambda document: document[1]):
        (name, unit), numbers = files[number], [document[2] + lines_before for document in of_file]
        if not unit:
            named.append(name)
        elif len(numbers) == 1:
            named.append(f"{name}, {unit} {numbers[0]}")
        else:
            named.append(f"{name}, {unit}s {numbers[0]} to {numbers[-1]}")
    return named
