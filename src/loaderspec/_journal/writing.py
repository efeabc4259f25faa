"""Adding a start and its steps to a journal. A journal that cannot be written never stops a run."""

import io
import json
import os
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from loaderspec._errors import DataError, warn
from loaderspec._journal.layout import (
    FACTS,
    IS_SKIPPED,
    IS_WRITTEN,
    JOURNAL_VERSION,
    NOTES,
    START,
    STEPS,
    Step,
    record_type,
)
from loaderspec._journal.reading import files_by_start
from loaderspec._storage import File, Folder

# A bucket gets what is new this often, and before each checkpoint.
_SECONDS_BETWEEN_UPLOADS = 60
# An object is sent again whenever it has grown, until it is this large.
_FULL_OBJECT_BYTES = 1 << 20


def _put(file: File, data: bytes) -> None:
    with file.written_atomically() as temporary, temporary.create() as stream:
        stream.write(data)


class _Growing:
    """A file that is only added to. What has not been written yet is kept, and tried again."""

    def __init__(self, folder: Folder, pattern: str) -> None:
        self.folder, self._pattern, self._number = folder, pattern, 0
        # In a bucket, the bytes of the current object, and how many of them have arrived. On a disk, those not written.
        self.held, self._arrived = bytearray(), 0
        # A file on a disk stays open until it is made durable.
        self._stream: io.FileIO | None = None

    def write(self, is_durable: bool) -> None:
        if self.folder.is_remote:
            self._upload(self.folder.file(self._pattern.format(self._number)))
            return
        if self.held and self._stream is None:
            self._stream = open(self.folder.file(self._pattern.format(0)).local_path(), "ab", buffering=0)  # noqa: SIM115
        while self.held and self._stream is not None:
            del self.held[: self._stream.write(self.held)]
        if is_durable and self._stream is not None:
            with self._stream as stream:
                self._stream = None
                os.fsync(stream.fileno())

    def _upload(self, file: File) -> None:
        # Steps may be added meanwhile, by another thread.
        if len(data := bytes(self.held)) > self._arrived:
            _put(file, data)
            self._arrived = len(data)
        if self._arrived >= _FULL_OBJECT_BYTES:
            del self.held[: self._arrived]
            self._number, self._arrived = self._number + 1, 0


class JournalWriter:
    """Writes one start of a run. Its steps replace those from its first on, which stay in their own start's folder.

    Args:
        journal: The journal's folder.
        facts: What is known of the start. It has `first_step` and `modules`.
        files: Any other texts to keep with it, by name.
    """

    def __init__(self, journal: Folder, facts: Mapping[str, Any], files: Mapping[str, str]) -> None:
        self._journal = journal
        self._folder: Folder | None = None
        self._next_step, self._record_type = facts["first_step"], record_type(len(facts["modules"]))
        # The facts go last, since a start without them does not count.
        self._unwritten = {**files, FACTS: json.dumps({"version": JOURNAL_VERSION, **facts}, indent=1)}
        self._steps, self._notes = _Growing(journal, STEPS), _Growing(journal, NOTES)
        self._upload: Future[None] | None = None
        self._upload_due, self._has_warned = 0.0, False

    def add(self, number: int, step: Step) -> None:
        """Adds a step, and notes any before it as skipped. On a disk it then outlives the process."""
        self._skip_to(number)
        self._steps.held += step.as_bytes()
        self._next_step = number + 1
        if not self._journal.is_remote:
            self._write(is_durable=False)
        elif time.monotonic() >= self._upload_due and (self._upload is None or self._upload.done()):
            thread = ThreadPoolExecutor(1, "loaderspec-journal")
            self._upload, self._upload_due = (
                thread.submit(self._write, False),
                time.monotonic() + _SECONDS_BETWEEN_UPLOADS,
            )
            thread.shutdown(wait=False)

    def note(self, step: int, **facts: Any) -> None:
        """Adds something that holds once so many steps are done, such as a checkpoint's name."""
        self._notes.held += f"{json.dumps({'step': step, **facts})}\n".encode()

    def flush(self, steps_done: int) -> None:
        """Returns when all up to that step is on the disk or in the bucket."""
        self._skip_to(steps_done)
        if self._upload is not None:
            self._upload.result()
        self._write(is_durable=True)

    def _skip_to(self, number: int) -> None:
        if number > self._next_step:
            skipped = np.zeros(number - self._next_step, self._record_type)
            skipped["flags"], self._next_step = IS_WRITTEN | IS_SKIPPED, number
            self._steps.held += skipped.tobytes()

    def _write(self, is_durable: bool) -> None:
        try:
            if self._folder is None:
                self._folder = self._journal.folder(START.format(1 + max(files_by_start(self._journal), default=0)))
                self._steps.folder = self._notes.folder = self._folder
            for name in list(self._unwritten):
                _put(self._folder.file(name), self._unwritten[name].encode())
                del self._unwritten[name]
            self._steps.write(is_durable)
            self._notes.write(is_durable)
        except (OSError, DataError) as error:
            if is_durable and not self._has_warned:
                self._has_warned = True
                warn(f"The journal in {self._journal} is behind, and will be tried again: {error}")
