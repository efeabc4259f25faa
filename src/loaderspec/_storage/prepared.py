"""The prepared folder, through which machines share what one of them has made for its cache.

    KIND-OUTLINE/CONTENT/        an entry: its files under their checksums, and last `entry.json`, which names them
    KIND-OUTLINE/tasks-VERSIONS/ the outputs of an entry's tasks, until they are joined
    known/VERSIONS               the hash of some inputs, which spares other machines reading them

Each capital word is a hash of an entry's key, with its inputs seen in that way.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from itertools import starmap
from pathlib import Path

from loaderspec._errors import ChangedFileError, MissingFileError, warn
from loaderspec._storage.file import File, Folder
from loaderspec._storage.inputs import checksum_of, hash_of
from loaderspec._tasks import Workers

_ENTRY = "entry.json"


@dataclass(frozen=True)
class Preparation:
    """How data is prepared while specs are being made.

    Attributes:
        folder: The absolute path or URL of the prepared folder, if there is one.
        is_for_others: Whether the point is to fill that folder, and not to train.
        entries: The location of each entry that was needed from the folder, and whether it had to be made.
    """

    folder: str | None = None
    workers: Workers = Workers()
    is_for_others: bool = False
    entries: dict[str, bool] = field(default_factory=dict)


class UnfinishedError(Exception):
    """This element of a job array has done its tasks for an entry, and other elements have not."""


_preparation: ContextVar[Preparation | None] = ContextVar("preparation", default=None)


def current_preparation() -> Preparation:
    return _preparation.get() or Preparation()


@contextmanager
def preparing(preparation: Preparation) -> Iterator[None]:
    token = _preparation.set(preparation)
    try:
        yield
    finally:
        _preparation.reset(token)


class SharedEntry:
    """One entry of the prepared folder, which may not be there yet."""

    def __init__(self, preparation: Preparation, kind: str, key: object) -> None:
        self._entries, self._root, self._key = preparation.entries, Folder(str(preparation.folder)), key
        self._place = f"{self._root}/{kind}-{hash_of(key, lambda inputs: inputs.outline())}"
        # The hashes of inputs that this machine had to read, by the file that is to remember each.
        self._learned: dict[File, str] = {}

    @property
    def tasks_folder(self) -> Folder:
        return Folder(f"{self._place}/tasks-{hash_of(self._key, lambda inputs: inputs.versions())}")

    @cached_property
    def _folder(self) -> Folder:
        return Folder(f"{self._place}/{hash_of(self._key, lambda inputs: inputs.content(self._recall))}")

    def _recall(self, versions: object, work_out: Callable[[], str]) -> str:
        note = self._root.file(f"known/{hash_of(versions)}")
        if note.exists():
            return note.read().decode(errors="replace")
        self._learned[note] = work_out()
        return self._learned[note]

    def _files(self) -> dict[str, tuple[File, int]] | None:
        """Returns the stored file and the size for each name in the entry, or None if there is no such entry."""
        # Without a likely entry, there is no need to read the inputs.
        place = Folder(self._place)
        if not place.exists() or all(inner.name.startswith("tasks-") for inner in place.folders()):
            return None
        with suppress(MissingFileError, ValueError, TypeError, AttributeError):
            listed = json.loads(self._folder.file(_ENTRY).read()).items()
            if all(Path(name).name == name and checksum.isalnum() for name, (checksum, _) in listed):
                return {name: (self._folder.file(checksum), size) for name, (checksum, size) in listed} or None
        return None

    def is_there(self, reads_it: bool = False) -> bool:
        """Whether all its files are there, with their sizes, and if it `reads_it`, with their checksums."""

        def is_whole(file: File, size: int) -> bool:
            return file.exists() and file.size == size and (not reads_it or checksum_of(file.pieces()) == file.name)

        if not (files := self._files()) or not all(starmap(is_whole, files.values())):
            return False
        self._entries.setdefault(str(self._folder), False)
        return True

    def copy_into(self, folder: Path) -> bool:
        """Copies the entry into a local folder. Returns False, and leaves nothing, if it is absent or damaged."""
        if (files := self._files()) is None:
            return False
        with suppress(MissingFileError, ChangedFileError):
            if all(
                checksum_of(_copied(file.pieces(), folder / name)) == file.name for name, (file, _) in files.items()
            ):
                self._entries.setdefault(str(self._folder), False)
                return True
        warn(f"{self._folder} is damaged, and is being made again.")
        for path in folder.iterdir():
            path.unlink()
        return False

    def publish(self, paths: Iterable[Path]) -> None:
        """Stores local files as this entry. Machines that do so at once leave one of theirs, whole."""
        listed = {path.name: (checksum_of(File(path).pieces()), path) for path in sorted(paths)}
        for checksum, path in listed.values():
            self._folder.file(checksum).upload(path)
        sizes = {name: (checksum, path.stat().st_size) for name, (checksum, path) in listed.items()}
        self._folder.file(_ENTRY).replace_text(json.dumps(sizes))
        self._entries[str(self._folder)] = True
        self.remember_inputs()

    def remember_inputs(self) -> None:
        while self._learned:
            note, content = self._learned.popitem()
            note.replace_text(content)


def _copied(pieces: Iterable[bytes], path: Path) -> Iterator[bytes]:
    with path.open("wb") as stream:
        for piece in pieces:
            stream.write(piece)
            yield piece
