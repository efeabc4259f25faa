"""Checking a whole shard against the hash that its index gives."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import xxhash

from loaderspec._errors import NotTheRowsFaultError
from loaderspec._storage import File, Folder, cached

KNOWN_HASHES = {*hashlib.algorithms_available, *xxhash.algorithms_available}


class Hash(NamedTuple):
    algorithm: str
    digest: str


def checked(pieces: Iterable[bytes], expected: Hash | None, file: File) -> Iterator[bytes]:
    """Yields the same pieces, and raises after the last if their hash is not the one expected."""
    if expected is None:
        yield from pieces
        return
    if (name := expected.algorithm) not in KNOWN_HASHES:
        raise NotTheRowsFaultError(f"{file} has a hash by {name!r}, which is not known. Set check_hashes=False.")
    hasher = getattr(xxhash, name)() if name in xxhash.algorithms_available else hashlib.new(name)
    for piece in pieces:
        hasher.update(piece)
        yield piece
    if hasher.hexdigest() != expected.digest:
        raise NotTheRowsFaultError(
            f"{file} has the {name} hash {hasher.hexdigest()}, but its index says {expected.digest}. It is damaged, or "
            "belongs to another index. Copy or write it again."
        )


def check_once(file: File, expected: Hash | None) -> None:
    """Checks a file's hash. The cache remembers that it has passed, until the file changes."""

    def check(folder: Folder) -> None:
        folder.file("size").write_text(str(sum(map(len, checked(file.pieces(), expected, file)))))

    if expected is not None:
        cached("hash", [file.identity, expected], check, is_shared=False)
