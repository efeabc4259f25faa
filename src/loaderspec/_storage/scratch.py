"""Bytes that are set aside on the cache's disk for a while. Their file has no name, so a kill leaves nothing."""

import os
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from loaderspec._storage.cache_folder import cache_root, make_root


class _ScratchFile:
    """A process's one scratch file. Its slots are a power of two long, so that a freed one can be used again."""

    def __init__(self) -> None:
        make_root()
        self.file = tempfile.TemporaryFile(dir=cache_root())  # noqa: SIM115
        self.unused: dict[int, list[int]] = defaultdict(list)
        self._end, self._lock = 0, threading.Lock()

    def place_for(self, room: int) -> int:
        with self._lock:
            if self.unused[room]:
                return self.unused[room].pop()
            self._end += room
            return self._end - room


_scratch_file = cache(_ScratchFile)
os.register_at_fork(after_in_child=_scratch_file.cache_clear)


class Scratch:
    """A copy of some bytes on the disk, for as long as this object lives."""

    def __init__(self, data: memoryview) -> None:
        self._shared, room = _scratch_file(), 1 << len(data).bit_length()
        self._start = self._shared.place_for(room)
        weakref.finalize(self, self._shared.unused[room].append, self._start)
        written = 0
        while written < len(data):
            written += os.pwrite(self._shared.file.fileno(), data[written:], self._start + written)

    def read(self, starts: Iterable[int], lengths: Iterable[int]) -> bytearray:
        """Returns these ranges of the bytes, joined."""
        file, base = self._shared.file.fileno(), self._start
        return bytearray().join([os.pread(file, length, base + start) for start, length in zip(starts, lengths)])
