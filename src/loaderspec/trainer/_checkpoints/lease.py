"""One job at a time in a bucket's folder. Its holder writes a small object again and again, and others watch that."""

import json
import os
import socket
import sys
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from loaderspec._errors import ChangedFileError, DataError, MissingFileError, RemoteError
from loaderspec._storage import Folder

_RENEWAL_SECONDS, _LAPSE_SECONDS = 3.0, 15.0
# Of two jobs that start at once, the one that wrote first sees within this time that the other has too.
_SETTLING_SECONDS = 0.3


class Lease:
    """The Trainers of one process share a lease, or they would refuse each other."""

    def __init__(self, folder: str) -> None:
        self._folder, self._ended = folder, threading.Event()
        self._renewals: threading.Thread | None = None

    def acquire(self) -> None:
        """Waits for a dead job's lease to lapse, and refuses if it is renewed."""
        if self._renewals is not None:
            return
        if (first := self._read()) and not _is_ours(first) and not _is_known_dead(first):
            print(f"Waiting for the lease on {self._folder} to lapse: {_holder(first)} has it.", file=sys.stderr)
            deadline = time.monotonic() + _LAPSE_SECONDS
            while time.monotonic() < deadline and (now := self._read()):
                if now != first:
                    raise self._taken(now)
                time.sleep(_RENEWAL_SECONDS / 6)
        self._write()
        time.sleep(_SETTLING_SECONDS)
        self.check()
        self._ended.clear()
        self._renewals = threading.Thread(target=self._renew, name="loaderspec-lease", daemon=True)
        self._renewals.start()

    def check(self) -> None:
        """Raises if another job has it, as one may after this job was suspended or cut off."""
        if (found := self._read()) and not _is_ours(found):
            raise self._taken(found)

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
        """Empty if there is none."""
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

    def _taken(self, lease: dict[str, Any]) -> DataError:
        return _TakenError(
            f"{self._folder} is in use by another job ({_holder(lease)}), and each would overwrite the other's "
            "checkpoints. End it, or use another run_name or save_folder."
        )


class _TakenError(DataError):
    """Another job holds the lease."""


def _this_process() -> dict[str, Any]:
    """Within one `processes`, which is a boot of a machine and a container on it, a number names one process."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return {"host": socket.gethostname(), "processes": f"{boot} {os.readlink('/proc/self/ns/pid')}", "pid": os.getpid()}


def _is_ours(lease: dict[str, Any]) -> bool:
    return _this_process().items() <= lease.items()


def _is_known_dead(lease: dict[str, Any]) -> bool:
    is_here = all(lease.get(key) == _this_process()[key] for key in ("host", "processes"))
    return is_here and not Path(f"/proc/{lease.get('pid')}").exists()


def _holder(lease: dict[str, Any]) -> str:
    return f"process {lease.get('pid')} on {lease.get('host')}"
