"""What the index of a sharded checkpoint says."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader, TensorStorageMetadata
from torch.distributed.checkpoint._traverse import set_element

from loaderspec.callbacks._plugin import Template, boxed

INDEX = ".metadata"
_OURS = ("state", "callbacks", "SpecCallback")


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


def template_of(folder: Path) -> Template | None:
    """For a checkpoint of release 0.1, which spread the callback's state over many keys, or one without that state."""
    index = FileSystemReader(folder).read_metadata()
    template: dict[str, Any] = {}
    for key, path in index.planner_data.items():
        if path[: len(_OURS)] == _OURS:
            stored, blank = index.state_dict_metadata[key], None
            if isinstance(stored, TensorStorageMetadata):
                blank = torch.empty(stored.size, dtype=stored.properties.dtype)
            set_element(template, path[len(_OURS) :], blank)
    if template.keys() == boxed({}).keys():
        return None
    if isinstance(template.get("train"), dict):
        # An empty mapping leaves no key behind.
        template["train"].setdefault("fingerprint", {})
    return Template(template)
