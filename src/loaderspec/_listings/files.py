"""A file for each row, on a disk or in a bucket, of which only the names are held."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from loaderspec._errors import DataError, MissingFileError
from loaderspec._formats import room_ahead_unheld
from loaderspec._storage import (
    File,
    Folder,
    Inputs,
    RowInputs,
    checksum_of,
    fetch_for_reading,
    fingerprint_files,
    is_url,
)
from loaderspec.specs._contract import Fetch, digest

_FILES_PROBED = 64


class ListedFiles:
    """The file of each row. As a dataset's `stored_in`, it has those in a bucket fetched ahead.

    Args:
        root: The folder from which relative paths lead.
        paths: A path or a URL for each row, in a list or an Arrow array.
        suffix: What to add to each path.
    """

    # The dataset's own files are the tables, and not these.
    files: Sequence[File] = ()

    def __init__(self, root: Folder, paths: Any, suffix: str = "") -> None:
        self._root, self._suffix = root.absolute(), suffix
        self._paths = paths if isinstance(paths, pa.Array) else pa.array(paths, pa.large_string())
        self.is_fetched = self[0].is_remote
        if self.is_fetched and self[0].parts_below(self._root) is not None:
            # One listing then stands for a request about each file. A web server gives none.
            with suppress(DataError):
                self._root.folders()

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, row: int) -> File:
        # Tables that were made on Windows have its slashes.
        path = self._paths[row].as_py().replace("\\", "/") + self._suffix
        return File(path) if is_url(path) or path.startswith(("/", "file://")) else self._root.file(path)

    def _probed(self) -> list[File]:
        files = dict.fromkeys(self[row] for row in range(0, len(self), max(1, len(self) // _FILES_PROBED)))
        return [file for file in files if file.exists()]

    def refuse_if_absent(self, place: object, remedy: str) -> None:
        """Refuses the list at once if none of a sample of its files is there. One that is missing is a bad row."""
        if not self._probed():
            raise MissingFileError(f"{place} lists files that do not exist, such as {self[0]}. {remedy}.")

    def fetches(self, rows: np.ndarray) -> Iterator[Fetch]:
        room = room_ahead_unheld()
        for file in map(self.__getitem__, rows.tolist() if self.is_fetched else ()):
            with suppress(MissingFileError):
                yield Fetch(file, file.size, room, fetch_for_reading)

    def locate(self, row: int) -> str:
        return str(self[row])

    def fingerprint(self) -> str:
        """Hashes the number of files, and some of them."""
        return digest([len(self), fingerprint_files(self._probed(), is_spread=True)])

    def identity(self) -> Inputs:
        """Names the present version of every file, for what is worked out from them."""

        def stamps() -> Iterator[list[object]]:
            return (file.stamp if file.exists() else [] for file in map(self.__getitem__, range(len(self))))

        key = checksum_of(repr(stamp).encode() for stamp in stamps())
        return RowInputs(key, len(self), lambda: [key])
