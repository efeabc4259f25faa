"""Reading a sharded checkpoint by its index."""

import pickle
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import CheckpointException, FileSystemReader, Metadata, TensorStorageMetadata, load
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.filesystem import FileSystem

from loaderspec._errors import DataError
from loaderspec._storage import Folder
from loaderspec.trainer._checkpoints.unpickling import running_no_code

INDEX = ".metadata"

Key = tuple[str | int, ...]


def shard_of(rank: int) -> str:
    return f"__{rank}_0.distcp"


class _InFolder(FileSystem):
    """Opens a checkpoint's files wherever its folder is. Of one in a bucket, only what is read is fetched."""

    def __init__(self, folder: str | Path) -> None:
        self._folder = Folder(folder)

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        with self._folder.file(Path(path).name).open_uncached() as stream:
            yield stream


def reader_of(folder: str | Path) -> FileSystemReader:
    """Returns a reader of a sharded checkpoint. It unpickles, so use it within `running_no_code`."""
    reader = FileSystemReader(".")
    reader.fs = _InFolder(folder)
    return reader


@running_no_code()
def shard_sizes(folder: str | Path) -> dict[str, int] | None:
    """Returns the bytes that each of a checkpoint's files should have, or None if its index cannot be read."""
    try:
        places = reader_of(folder).read_metadata().storage_data.values()
    except (FileNotFoundError, EOFError, pickle.UnpicklingError):
        return None
    sizes: dict[str, int] = {}
    for place in places:
        sizes[place.relative_path] = max(sizes.get(place.relative_path, 0), place.offset + place.length)
    return sizes


def _blanks(index: Metadata, parts: Sequence[Key]) -> Iterator[tuple[str, Key, torch.Tensor | None]]:
    """Yields each value beneath `parts`: its flat name, its nested key, and a blank that a load can fill."""
    for name, key in index.planner_data.items():
        if any(key[: len(part)] == part for part in parts):
            stored, blank = index.state_dict_metadata[name], None
            if isinstance(stored, TensorStorageMetadata):
                blank = torch.empty(stored.size, dtype=stored.properties.dtype)
            yield name, key, blank


@running_no_code()
def read_parts(folder: str | Path, parts: Sequence[Key]) -> dict[str, Any]:
    """Reads those parts of a sharded checkpoint whole, in this process alone."""
    blanks = list(_blanks(reader_of(folder).read_metadata(), parts))
    flat = {name: blank for name, _, blank in blanks}
    with warnings.catch_warnings(action="ignore"), with_plain_errors():
        load(flat, storage_reader=reader_of(folder), no_dist=True)
    nested: dict[str, Any] = {}
    for name, key, _ in blanks:
        set_element(nested, key, flat[name])
    return nested


@contextmanager
def with_plain_errors() -> Iterator[None]:
    """Raises our own errors as they were, since torch wraps whatever a sharded load raises."""
    try:
        yield
    except CheckpointException as error:
        for cause, _ in error.failures.values():
            if isinstance(cause, DataError):
                raise cause from None
        raise


def blank_of(index: Metadata, part: Key) -> dict[str, Any]:
    """Returns nested blanks that a load can fill with everything beneath `part`."""
    nested: dict[str, Any] = {}
    for _, key, blank in _blanks(index, [part]):
        set_element(nested, key[len(part) :], blank)
    return nested
