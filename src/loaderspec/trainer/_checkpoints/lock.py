"""Keeps a second job out of a save folder on a disk."""

import os
import socket
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

from loaderspec._errors import DataError, warn, writing
from loaderspec._storage import NoLocksError, locked

# The Trainers of one process share a lock, or they would refuse each other. A forked child holds none.
_locks: dict[Path, ExitStack] = {}
_holders: Counter[Path] = Counter()
os.register_at_fork(after_in_child=_holders.clear)


class FolderLock:
    """One Trainer's hold on its save folder. To acquire or release it a second time does nothing."""

    def __init__(self) -> None:
        self._path: Path | None = None

    def acquire(self, folder: Path) -> None:
        if self._path is not None:
            return
        path = folder.resolve() / ".lock"
        if not _holders[path]:
            with writing(path):
                _locks[path] = _signed_lock(path)
        _holders[path] += 1
        self._path = path

    def release(self) -> None:
        path, self._path = self._path, None
        if path is None or not _holders[path]:
            return
        _holders[path] -= 1
        if not _holders[path]:
            _locks.pop(path).close()


def in_use(folder: object, holder: str) -> str:
    """Words the refusal of a second job."""
    return (
        f"{folder} is in use by another job ({holder}), and each would overwrite the other's checkpoints. End it, or "
        "use another run_name or save_folder."
    )


def _signed_lock(path: Path) -> ExitStack:
    """Locks the file, and writes this process's name in it for the jobs that are refused."""
    lock, holder = ExitStack(), ""
    try:
        descriptor = lock.enter_context(locked(path, waiting=None))
    except NoLocksError as error:
        warn(f"{path} cannot be locked ({error}), so a second job there would go unnoticed.")
        return lock
    except BlockingIOError:
        with suppress(OSError):
            holder = path.read_text(errors="replace")
        raise DataError(in_use(path.parent, holder[:200] or "just started")) from None
    with suppress(OSError):
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
    return lock
