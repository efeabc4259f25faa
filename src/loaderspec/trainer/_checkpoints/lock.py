"""Keeps a second job out of a save folder: by a lock on a disk, and by a lease in a bucket."""

import json
import os
import socket
import sys
import threading
import time
import uuid
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from loaderspec._errors import ChangedFileError, DataError, MissingFileError, RemoteError, warn, writing
from loaderspec._storage import Folder, NoLocksError, locked

# The Trainers of one process share a lock, or they would refuse each other. A forked child holds none.
_locks: dict[Path, ExitStack] = {}
_holders: Counter[Path] = Counter()
os.register_at_fork(after_in_child=_holders.clear)

_RENEWAL_SECONDS, _LAPSE_SECONDS = 3.0, 15.0
# Of two jobs that start at once, the one that wrote first sees within this time that the other has too.
_SETTLING_SECONDS = 0.3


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


def _in_use(folder: object, holder: str) -> str:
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
        raise DataError(_in_use(path.parent, holder[:200] or "just started")) from None
    with suppress(OSError):
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
    return lock


class Lease:
    """Holds a bucket's folder by rewriting a small object. That names the process, whose Trainers share the hold."""

    def __init__(self, folder: str) -> None:
        self._folder, self._ended = folder, threading.Event()
        self._renewals: threading.Thread | None = None

    def acquire(self) -> None:
        """Takes the lease. It waits for another job's to lapse, and raises if that is renewed meanwhile."""
        if self._renewals is not None:
            return
        if (first := self._read()) and not _is_ours(first) and not _is_known_dead(first):
            print(f"Waiting for the lease on {self._folder} to lapse: {_holder(first)} has it.", file=sys.stderr)
            deadline = time.monotonic() + _LAPSE_SECONDS
            while time.monotonic() < deadline and (now := self._read()):
                if now != first:
                    raise _TakenError(_in_use(self._folder, _holder(now)))
                time.sleep(_RENEWAL_SECONDS / 6)
        self._write()
        time.sleep(_SETTLING_SECONDS)
        self.check()
        self._ended.clear()
        self._renewals = threading.Thread(target=self._renew, name="loaderspec-lease", daemon=True)
        self._renewals.start()

    def check(self) -> None:
        """Raises if another job has the lease, as one may after this job was suspended or cut off."""
        if (found := self._read()) and not _is_ours(found):
            raise _TakenError(_in_use(self._folder, _holder(found)))

    def release(self) -> None:
        renewals, self._renewals = self._renewals, None
        if renewals is None or not renewals.is_alive():
            return
        self._ended.set()
        renewals.join()
        with suppress(DataError):
            self.check()
            Folder(self._folder).file(".lease").remove()

    def _renew(self) -> None:
        with suppress(_TakenError):
            while not self._ended.wait(_RENEWAL_SECONDS):
                with suppress(RemoteError, OSError):
                    self.check()
                    self._write()

    def _read(self) -> dict[str, Any]:
        """Returns what the lease says, which is empty if there is no lease."""
        while True:
            try:
                return dict(json.loads(b"".join(Folder(self._folder).file(".lease").pieces())))
            except MissingFileError:
                return {}
            except ChangedFileError:
                # It was renewed between two requests.
                continue

    def _write(self) -> None:
        lease = {**_this_process(), "renewal": uuid.uuid4().hex}
        with Folder(self._folder).file(".lease").written_atomically() as file:
            file.write_text(json.dumps(lease))


class _TakenError(DataError):
    """Another job holds the lease."""


def _this_process() -> dict[str, Any]:
    """Names this process. A `pid` is unique only within `processes`: one boot of a machine, and one container."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return {"host": socket.gethostname(), "processes": f"{boot} {os.readlink('/proc/self/ns/pid')}", "pid": os.getpid()}


def _is_ours(lease: dict[str, Any]) -> bool:
    return _this_process().items() <= lease.items()


def _is_known_dead(lease: dict[str, Any]) -> bool:
    is_here = all(lease.get(key) == _this_process()[key] for key in ("host", "processes"))
    return is_here and not Path(f"/proc/{lease.get('pid')}").exists()


def _holder(lease: dict[str, Any]) -> str:
    return f"process {lease.get('pid')} on {lease.get('host')}"
