"""What a prepared entry is made from, and the ways in which that is recognised, from the quickest to the surest."""

import json
from collections.abc import Callable, Iterable, Sequence

import xxhash

from loaderspec._storage.entries import hashed
from loaderspec._storage.file import File
from loaderspec._storage.fingerprint import HASHED_WHOLE_BYTES, fingerprint_files
from loaderspec._threads import in_parallel

# Given the versions of some inputs and a function that hashes them, returns that hash, perhaps from an earlier time.
Recall = Callable[[object, Callable[[], str]], str]
_FILES_HASHED_AT_ONCE = 8


class Inputs:
    """Stands in an entry's key for the data that the entry is made from.

    Attributes:
        key: Identifies the data in this machine's cache.
    """

    key: object

    def outline(self) -> object:
        """Returns facts that cost nothing, and that every copy of the data shares."""
        raise NotImplementedError

    def versions(self) -> object:
        """Returns what changes whenever the data does, and is the same on all machines that see this copy of it."""
        raise NotImplementedError

    def content(self, recall: Recall) -> str:
        """Returns a hash of all the data."""
        raise NotImplementedError


class FileInputs(Inputs):
    """Files. With `by_version`, this machine's cache knows them without reading any."""

    def __init__(self, files: Sequence[File], by_version: bool = False) -> None:
        self._files, self._is_small = files, sum(file.size for file in files) <= HASHED_WHOLE_BYTES
        if by_version or any(file.is_remote for file in files):
            self.key = [file.identity for file in files]
        else:
            versions = [(file.suffix, None if self._is_small else file.version) for file in files]
            self.key = [fingerprint_files(files), versions]

    def outline(self) -> object:
        return [(file.suffix, file.size) for file in self._files]

    def versions(self) -> object:
        return [file.stamp for file in self._files]

    def content(self, recall: Recall) -> str:
        def of_one(file: File) -> str:
            is_large = file.size > HASHED_WHOLE_BYTES
            return recall(file.stamp, lambda: checksum_of(file.pieces())) if is_large else checksum_of(file.pieces())

        def of_all() -> str:
            return hashed(" ".join(in_parallel(of_one, self._files, _FILES_HASHED_AT_ONCE)), 32)

        is_quick = self._is_small and all(file.is_at_hand for file in self._files)
        return of_all() if is_quick else recall(self.versions(), of_all)


class RowInputs(Inputs):
    """So many `rows` of a library's dataset, whose own `key` changes with them but also with where they lie."""

    def __init__(self, key: object, rows: int, values: Callable[[], Iterable[object]]) -> None:
        self.key, self._rows, self._values = key, rows, values

    def outline(self) -> object:
        return self._rows

    def versions(self) -> object:
        return self.key

    def content(self, recall: Recall) -> str:
        return recall(self.key, lambda: checksum_of(repr(value).encode() for value in self._values()))


def checksum_of(pieces: Iterable[bytes]) -> str:
    hasher = xxhash.xxh3_128()
    for piece in pieces:
        hasher.update(piece)
    return hasher.hexdigest()


def hash_of(key: object, view: Callable[[Inputs], object] = lambda inputs: inputs.key) -> str:
    """Hashes a key of plain values and `Inputs`, each of which counts as what `view` makes of it."""
    return hashed(json.dumps(key, default=lambda item: view(item) if isinstance(item, Inputs) else repr(item)), 16)
