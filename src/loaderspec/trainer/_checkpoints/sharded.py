"""Reading a sharded checkpoint by its index."""

import pickle
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader, Metadata, TensorStorageMetadata, load
from torch.distributed.checkpoint._traverse import set_element

INDEX = ".metadata"

Key = tuple[str | int, ...]


def shard_of(rank: int) -> str:
    return f"__{rank}_0.distcp"


def shard_sizes(folder: Path) -> dict[str, int] | None:
    """The bytes that each of its files should have. None if it has no readable index."""
    try:
        places = FileSystemReader(folder).read_metadata().storage_data.values()
    except (FileNotFoundError, EOFError, pickle.UnpicklingError):
        return None
    sizes: dict[str, int] = {}
    for place in places:
        sizes[place.relative_path] = max(sizes.get(place.relative_path, 0), place.offset + place.length)
    return sizes


def keys_of(folder: Path) -> list[Key]:
    return list(FileSystemReader(folder).read_metadata().planner_data.values())


def _blanks(index: Metadata, parts: Sequence[Key]) -> Iterator[tuple[str, Key, torch.Tensor | None]]:
    """Of everything beneath `parts`: its flat name, its nested one, and what a load can fill."""
    for name, key in index.planner_data.items():
        if any(key[: len(part)] == part for part in parts):
            stored, blank = index.state_dict_metadata[name], None
            if isinstance(stored, TensorStorageMetadata):
                blank = torch.empty(stored.size, dtype=stored.properties.dtype)
            yield name, key, blank


def read_parts(folder: Path, parts: Sequence[Key]) -> dict[str, Any]:
    """Whole, in this process alone."""
    blanks = list(_blanks(FileSystemReader(folder).read_metadata(), parts))
    flat = {name: blank for name, _, blank in blanks}
    with warnings.catch_warnings(action="ignore"):
        load(flat, storage_reader=FileSystemReader(folder), no_dist=True)
    nested: dict[str, Any] = {}
    for name, key, _ in blanks:
        set_element(nested, key, flat[name])
    return nested


def blank_of(index: Metadata, part: Key) -> dict[str, Any]:
    """What a load can fill with everything beneath `part`."""
    nested: dict[str, Any] = {}
    for _, key, blank in _blanks(index, [part]):
        set_element(nested, key[len(part) :], blank)
    return nested
