"""The lock that keeps threads and processes apart. It is on a file, and ends with the process that holds it."""

import errno
import fcntl
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

Waiting = Callable[[], AbstractContextManager[None]]

_descriptors: set[int] = set()
# By inode. Where there is no `flock`, POSIX's locks stand in, and those do not keep a process's threads apart.
_of_threads: dict[int, threading.Lock] = defaultdict(threading.Lock)


class NoLocksError(BlockingIOError):
    """The file system has no `flock`, so it cannot tell whether another process holds a lock."""


def _leave_to_the_parent() -> None:
    """Closes a forked child's copies of the locks, which would otherwise last until the child too had ended."""
    _of_threads.clear()
    while _descriptors:
        os.close(_descriptors.pop())


os.register_at_fork(after_in_child=_leave_to_the_parent)


@contextmanager
def locked(path: str | Path, waiting: Waiting | None = nullcontext, keeps_file: bool = False) -> Iterator[int]:
    """Locks the file at `path`, which is made if it is missing, and gives its descriptor.

    Args:
        waiting: It is entered for as long as another holds the lock. With None, `BlockingIOError` is raised instead.
        keeps_file: Whether the file stays. Otherwise it is removed afterwards, unless the block has renamed it.
    """
    process = os.getpid()
    while True:
        release = ExitStack()
        try:
            _descriptors.add(descriptor := os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
            release.callback(_close, descriptor)
            _acquire(descriptor, waiting, release)
            if not keeps_file:
                # The holder before may have renamed or removed it.
                if not _is_at(descriptor, path):
                    continue
                release.callback(_unlink, descriptor, path)
            yield descriptor
            return
        finally:
            if os.getpid() == process:
                release.close()


def _acquire(descriptor: int, waiting: Waiting | None, release: ExitStack) -> None:
    try:
        # Not `lockf`, which ends when the process closes the file anywhere, as in copying its folder.
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        is_held = error.errno in (errno.EAGAIN, errno.EACCES)
        if waiting is None:
            raise (BlockingIOError if is_held else NoLocksError)(*error.args) from error
        if not is_held:
            release.enter_context(_of_threads[os.fstat(descriptor).st_ino])
            with suppress(OSError):
                fcntl.lockf(descriptor, fcntl.LOCK_EX)
            return
        with waiting():
            fcntl.flock(descriptor, fcntl.LOCK_EX)
    # Closing would not be enough while a child that has just been forked has the descriptor too.
    release.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)


def _is_at(descriptor: int, path: str | Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    return False


def _unlink(descriptor: int, path: str | Path) -> None:
    if _is_at(descriptor, path):
        os.unlink(path)


def _close(descriptor: int) -> None:
    _descriptors.discard(descriptor)
    os.close(descriptor)
