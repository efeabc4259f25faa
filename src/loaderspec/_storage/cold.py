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
# Asking for many ranges at once needs a mapping of the file, which costs more than it saves on fewer than this.
_FEWEST_RANGES_ASKED, _MOST_RANGES_ASKED = 64, 1024
_LIBC = ctypes.CDLL(None)
_madvise = _LIBC.madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_PROCESS_MADVISE = 440


def read_only_what_is_used(data: np.ndarray) -> np.ndarray:
    """Turns off the kernel's read-ahead for a mapped array, and returns that array."""
    skew = data.ctypes.data % mmap.PAGESIZE
    _madvise(data.ctypes.data - skew, data.nbytes + skew, mmap.MADV_RANDOM)
    return data


def ask_for(path: str, starts: np.ndarray | Sequence[int], stops: np.ndarray | Sequence[int]) -> None:
    """Asks the kernel to begin reading these ranges of a file. It is only a hint, so failures are ignored."""
    starts, stops = np.sort(starts) // mmap.PAGESIZE * mmap.PAGESIZE, np.sort(stops)
    is_apart = starts[1:] > stops[:-1]
    starts, stops = starts[np.append(True, is_apart)], stops[np.append(is_apart, True)]
    with suppress(OSError, AttributeError, ValueError), open(path, "rb", buffering=0) as file:
        descriptor = file.fileno()
        if len(starts) >= _FEWEST_RANGES_ASKED:
            with suppress(OSError, AttributeError):
                _ask_at_once(descriptor, _in_pieces(starts, stops))
                return
        # For a few ranges, this loop is quicker than the arrays of `_in_pieces`.
        for start, stop in zip(starts.tolist(), stops.tolist()):
            for first in range(start, stop, _MOST_BYTES_ASKED):
                os.posix_fadvise(descriptor, first, min(stop - first, _MOST_BYTES_ASKED), os.POSIX_FADV_WILLNEED)


def _in_pieces(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Returns a row with the start and the size of each piece of these ranges that can be asked for."""
    starts, stops = starts.astype(np.int64), stops.astype(np.int64)
    counts = -(-(stops - starts) // _MOST_BYTES_ASKED)
    place_in_range = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    firsts = np.repeat(starts, counts) + place_in_range * _MOST_BYTES_ASKED
    return np.stack([firsts, np.minimum(np.repeat(stops, counts) - firsts, _MOST_BYTES_ASKED)], axis=1)


def _ask_at_once(descriptor: int, ranges: np.ndarray) -> None:
    """Asks for a thousand ranges in each system call. Older kernels and some containers refuse that."""
    mapped = np.frombuffer(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ), np.uint8)
    starts, stops = ranges[:, 0], ranges.sum(axis=1).clip(max=len(mapped))
    vectors = np.stack([mapped.ctypes.data + starts, stops - starts], axis=1)[starts < stops]
    with open(os.pidfd_open(os.getpid()), "rb", buffering=0) as process:
        for first in range(0, len(vectors), _MOST_RANGES_ASKED):
            some = vectors[first : first + _MOST_RANGES_ASKED]
            arguments = _PROCESS_MADVISE, process.fileno(), some.ctypes.data, len(some), mmap.MADV_WILLNEED, 0
            if _LIBC.syscall(*map(ctypes.c_long, arguments)) < 0:
                raise OSError("process_madvise was refused")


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
