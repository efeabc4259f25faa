"""One job at a time in a save folder."""

import errno
import fcntl
import os
import socket
from collections import Counter
from contextlib import suppress
from pathlib import Path

from loaderspec._errors import DataError, warn, writing

# The Trainers of one process share a lock, or they would refuse each other.
_descriptors: dict[Path, int] = {}
_holders: Counter[Path] = Counter()


def _disown() -> None:
    """A lock lasts while any process has its descriptor, and a forked worker may outlive the job."""
    while _descriptors:
        os.close(_descriptors.popitem()[1])
    _holders.clear()


os.register_at_fork(after_in_child=_disown)


class FolderLock:
    def __init__(self) -> None:
        self._path: Path | None = None

    def acquire(self, folder: Path) -> None:
        if self._path is not None:
            return
        path = folder.resolve() / ".lock"
        if not _holders[path]:
            with writing(path):
                _descriptors[path] = _locked(path)
        _holders[path] += 1
        self._path = path

    def release(self) -> None:
        path, self._path = self._path, None
        if path is None or not _holders[path]:
            return
        _holders[path] -= 1
        if not _holders[path]:
            path.unlink(missing_ok=True)
            os.close(_descriptors.pop(path))


def _locked(path: Path) -> int:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            # Not `lockf`, which ends when the process closes the file anywhere, as in copying the folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                holder = os.read(descriptor, 200).decode(errors="replace") or "just started"
                os.close(descriptor)
                raise DataError(
                    f"{path.parent} is in use by another job ({holder}), and each would overwrite the other's "
                    "checkpoints. End it, or use another run_name or save_folder."
                ) from None
            warn(f"{path} cannot be locked ({error}), so a second job there would go unnoticed.")
            return descriptor
        # The job before may have removed the file between our opening and locking it.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                _sign(descriptor)
                return descriptor
        os.close(descriptor)


def _sign(descriptor: int) -> None:
    with suppress(OSError):
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
