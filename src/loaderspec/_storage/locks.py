"""Locks on files, which end with the process that holds them, and the files and folders that they guard."""

import errno
import fcntl
import os
import shutil
import tempfile
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
# By inode. Where there is no `flock`, POSIX's locks stand in, and those do not keep a process's threads apart.
_of_threads: dict[int, threading.Lock] = defaultdict(threading.Lock)
os.register_at_fork(after_in_child=_of_threads.clear)

# Is entered for as long as a lock has to be waited for.
Waiting = Callable[[], AbstractContextManager[None]]


@contextmanager
def holding(descriptor: int, waiting: Waiting | None = nullcontext) -> Iterator[None]:
    """Locks an open file. With no `waiting`, it raises BlockingIOError unless it is sure that nobody else has."""
    if not _flocked(descriptor, waiting):
        with _of_threads[os.fstat(descriptor).st_ino]:
            with suppress(OSError):
                fcntl.lockf(descriptor, fcntl.LOCK_EX)
            yield
        return
    try:
        yield
    finally:
        # Closing would not be enough, if a child that was forked meanwhile has the descriptor too.
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def _flocked(descriptor: int, waiting: Waiting | None) -> bool:
    """False if the file system has no such locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if waiting is None:
            raise
        with waiting():
            fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        if waiting is None:
            raise BlockingIOError from error
        return False
    return True


@contextmanager
def locked(path: str | Path, waiting: Waiting | None = nullcontext) -> Iterator[int]:
    """A descriptor of a locked file that is removed afterwards, unless the block has renamed it."""
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            with holding(descriptor, waiting):
                # The holder before may have renamed or removed it.
                if _is_at(descriptor, path):
                    try:
                        yield descriptor
                        return
                    finally:
                        if _is_at(descriptor, path):
                            os.unlink(path)
        finally:
            os.close(descriptor)


def _is_at(descriptor: int, path: str | Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    return False


@contextmanager
def unfinished_beside(path: Path) -> Iterator[Path]:
    """Where to make a file or a folder that is then renamed to `path`. What a killed process left there is removed."""
    unfinished = path.with_name(f".{path.name}.unfinished")
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked(path.with_name(f".{path.name}.lock")):
        _remove(unfinished)
        try:
            yield unfinished
        finally:
            _remove(unfinished)


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """A private folder for the length of the block. Those of processes that were killed are removed first."""
    place = Path(tempfile.gettempdir())
    for lock in place.glob(f"loaderspec-{'[0-9a-f]' * 12}.lock"):
        with suppress(OSError), locked(lock, waiting=None):
            _remove(lock.with_suffix(""))
    folder = place / f"loaderspec-{uuid.uuid4().hex[:12]}"
    with locked(folder.with_suffix(".lock")):
        folder.mkdir(0o700)
        try:
            yield folder
        finally:
            _remove(folder)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
