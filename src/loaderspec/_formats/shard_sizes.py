"""How long the rows of MDS are, as far as that can be told without reading them."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from loaderspec._errors import DataError
from loaderspec._storage import File, Folder, Range, fetched_together, for_each_file, read_json

# What the index says of a shard beyond the settings that the shard itself holds, after its offsets.
_NOT_SETTINGS = ("raw_data", "zip_data", "samples")


class ShardSizes:
    """Works out rows' sizes in bytes, from indexes that `MdsRows` has accepted."""

    def __init__(self, indexes: Sequence[File]) -> None:
        self._shards: list[tuple[Folder, dict[str, Any]]] = []
        for index in indexes:
            folder = index.parent
            self._shards += [(folder, shard) for shard in read_json(index)["shards"] if shard["samples"]]
        self.total = sum(shard["raw_data"]["bytes"] for _, shard in self._shards)
        layouts = {(*shard["column_names"], *shard["column_encodings"]) for _, shard in self._shards}
        self.have_one_layout = len(layouts) == 1

    def common(self) -> int | None:
        """Returns the rows' mean size if that is the same whole number in every shard, as it is for equal rows."""
        sizes = set()
        for _, shard in self._shards:
            settings = json.dumps({name: value for name, value in shard.items() if name not in _NOT_SETTINGS})
            sizes.add(divmod(shard["raw_data"]["bytes"] - 4 * (shard["samples"] + 2) - len(settings), shard["samples"]))
            if len(sizes) > 1:
                return None
        [(size, rest)] = sizes
        return None if rest else size

    def files(self) -> list[File]:
        """Returns each shard's file. In a bucket the compressed one is preferred, as it is when rows are read."""
        for folder in {id(folder): folder for folder, _ in self._shards if folder.is_remote}.values():
            # One listing spares a request for each file.
            with suppress(DataError):
                folder.files()
        return list(for_each_file(lambda file: file.pinned(), [_stored(*shard) for shard in self._shards]))

    def each(self, files: Sequence[File]) -> np.ndarray | None:
        """Returns every row's size, from the offsets at the start of the `files`, or None if any is compressed."""
        if any(shard["compression"] for _, shard in self._shards):
            return None
        tables = [Range(file, 4, 8 + 4 * shard["samples"]) for file, (_, shard) in zip(files, self._shards)]
        groups = (fetched_together(tables[at : at + 256]) for at in range(0, len(tables), 256))
        return np.concatenate([np.diff(table.view("<u4")) for group in groups for table in group])


def _stored(folder: Folder, shard: dict[str, Any]) -> File:
    forms = [folder.file(shard[form]["basename"]) for form in ("raw_data", "zip_data") if shard[form]]
    preferred, other = (forms[-1], forms[0]) if folder.is_remote else (forms[0], forms[-1])
    return preferred if preferred is other or preferred.exists() else other
