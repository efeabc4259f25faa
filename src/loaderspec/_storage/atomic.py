"""Writing local files and folders so that each is whole or absent, and so that a kill leaves nothing for long."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from loaderspec._storage.locks import locked


@contextmanager
def written_atomically(path: Path, writer: str = "") -> Iterator[Path]:
    """Gives a place at which to make a file, a folder or a link, and renames that to `path` if the block succeeds.

    Writers take turns. Locks may not reach other machines, so machines that write at once each name a `writer`.
    """
    stem = f".{path.name}{writer and '.'}{writer}"
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked(path.with_name(f"{stem}.lock")), cleared(path.with_name(f"{stem}.unfinished")) as unfinished:
        yield unfinished
        put_in_place(unfinished, path)


def put_in_place(unfinished: Path, path: Path) -> None:
    """Renames a file, a folder or a link once its bytes are on the disk, where a power cut cannot lose them."""
    if not unfinished.is_symlink():
        for file in filter(Path.is_file, [unfinished, *unfinished.rglob("*")]):
            flush(file)
    unfinished.replace(path)


def put_contents_in_place(unfinished: Path, folder: Path, last: str) -> None:
    """Moves all that one folder holds into another. The name `last` moves last, so it shows that all are there."""
    folder.mkdir(exist_ok=True)
    for path in sorted(unfinished.iterdir(), key=lambda path: path.name == last):
        path.replace(folder / path.name)


def flush(path: Path) -> None:
    """Waits until a file's bytes, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def cleared(path: Path) -> Iterator[Path]:
    """Removes what a killed process left at `path`, and afterwards whatever the block has left there."""
    discard(path)
    try:
        yield path
    finally:
        discard(path)


def discard(path: Path) -> None:
    """Removes a file, a link or a folder, if it can."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Gives a private folder for the length of the block. Those of processes that were killed are removed first."""
    place = Path(tempfile.gettempdir())
    for lock in place.glob(f"loaderspec-{'[0-9a-f]' * 12}.lock"):
        with suppress(OSError), locked(lock, waiting=None):
            discard(lock.with_suffix(""))
    folder = place / f"loaderspec-{uuid.uuid4().hex[:12]}"
    with locked(folder.with_suffix(".lock")), cleared(folder):
        folder.mkdir(0o700)
        yield folder
