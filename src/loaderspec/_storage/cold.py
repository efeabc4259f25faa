"""Reading scattered rows of mapped files that are not in memory.

Left alone, the kernel reads far around each row, and waits for one after another. So it is told to read nothing
unasked, and while reads go to the disk, it is asked for all of a read's rows at once.
"""

import ctypes
import mmap
import os
import resource
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

_Result = TypeVar("_Result")
# A local path, with the starts and stops of the bytes that are wanted.
Spans = tuple[str, np.ndarray, np.ndarray]

# The kernel cuts a larger request short.
_MOST_BYTES_ASKED = 128 << 10
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def read_only_what_is_used(data: np.ndarray) -> np.ndarray:
    """Turns off the kernel's read-ahead for a mapped array, and returns that array."""
    skew = data.ctypes.data % mmap.PAGESIZE
    _madvise(data.ctypes.data - skew, data.nbytes + skew, mmap.MADV_RANDOM)
    return data


def ask_for(path: str, starts: np.ndarray | Sequence[int], stops: np.ndarray | Sequence[int]) -> None:
    """Asks the kernel to begin reading these ranges of a file. It is only a hint, so failures are ignored."""
    starts, stops = np.sort(starts) // mmap.PAGESIZE * mmap.PAGESIZE, np.sort(stops)
    is_apart = starts[1:] > stops[:-1]
    with suppress(OSError, AttributeError), open(path, "rb", buffering=0) as file:
        descriptor = file.fileno()
        for start, stop in zip(starts[np.append(True, is_apart)].tolist(), stops[np.append(is_apart, True)].tolist()):
            while start < stop:
                os.posix_fadvise(descriptor, start, min(stop - start, _MOST_BYTES_ASKED), os.POSIX_FADV_WILLNEED)
                start += _MOST_BYTES_ASKED


def _disk_reads() -> int:
    usage = resource.getrusage(_THIS_THREAD)
    return usage.ru_inblock + usage.ru_majflt


class ColdReads:
    """Runs a read, after asking the kernel for all its bytes at once if the read before went to the disk.

    Asking costs as much as reading a row that is in memory. If it `reads_around`, it also asks for each row's
    neighbours, which an order by blocks will soon want.
    """

    def __init__(self, reads_around: bool = False) -> None:
        self.reads_around, self.is_cold = reads_around, True

    def __call__(self, spans: Callable[[], Iterable[Spans]], read: Callable[[], _Result]) -> _Result:
        before, unit = _disk_reads(), _MOST_BYTES_ASKED if self.reads_around else 1
        for path, starts, stops in spans() if self.is_cold else ():
            if len(starts):
                ask_for(path, starts // unit * unit, -(-stops.astype(np.int64) // unit) * unit)
        result = read()
        self.is_cold = _disk_reads() > before
        return result
