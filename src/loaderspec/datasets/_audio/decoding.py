"""Decoding a clip into mono samples at one rate, and telling one that is cut short, as libsndfile does not."""

import io
import re
import struct
from typing import Any

import numpy as np

from loaderspec import extend
from loaderspec.extend import DataError

_CUT_SHORT = "it is cut short: {}. Copy or write it again"
# What a writer that cannot seek puts for the length of a WAV's samples.
_UNKNOWN_SIZES = (0, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF)
_LARGEST_OGG_PAGE, _OGG_HEADER = 65_307, 27
_FIRST_OGG_PAGE = re.compile(rb"OggS\0\x02\0{8}")
_LONGEST_MP3_TAIL = 2048
_MOST_SAMPLES = 1 << 30


def decode(data: Any, rate: int, start: float = 0, stop: float | None = None) -> np.ndarray:
    """Returns the samples of a file's bytes between two times in seconds: float32, or int16 if they lie there so."""
    if (plain := _plain_wav(data)) is not None:
        frames, stored_rate = plain
        first, last = _bounds(len(frames), stored_rate, start, stop)
        is_final = frames.shape[1] == 1 and stored_rate == rate
        samples = frames[first:last] if is_final else as_floats(frames[first:last])
    else:
        samples, stored_rate = _by_libsndfile(data, start, stop)
    if not len(samples):
        raise DataError("it holds no sound")
    mono = samples[:, 0] if samples.shape[1] == 1 else samples.mean(axis=1)
    return mono if stored_rate == rate else extend.import_extra("soxr", "audio").resample(mono, stored_rate, rate)


def as_floats(samples: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Returns a copy of samples as float32, on which full scale is 1."""
    return np.multiply(samples, np.float32(1 / 32768 if samples.dtype.kind == "i" else 1), out, dtype=np.float32)


def seconds_of(data: Any) -> float:
    """Returns a file's length by its header, or 0 if it has none: reading its row will name the fault."""
    soundfile = extend.import_extra("soundfile", "audio")
    try:
        with soundfile.SoundFile(_Stream(data)) as file:
            return file.frames / file.samplerate if file.frames < 1 << 62 else 0
    except (soundfile.SoundFileError, TypeError):
        return 0


class _Stream(io.RawIOBase):
    """Bytes as a file, without a copy. libsndfile may seek past their end, as it may in a real one."""

    def __init__(self, data: Any) -> None:
        self._view, self._at = memoryview(data), 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, len(self._view))[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        found = self._view[self._at :][: len(buffer)]
        buffer[: len(found)], self._at = found, self._at + len(found)
        return len(found)


def _bounds(frames: int, rate: int, start: float, stop: float | None) -> tuple[int, int]:
    # Manifests round their times.
    if max(start, stop or 0) > frames / rate + 0.1:
        raise DataError(f"it is to be read up to {max(start, stop or 0):g} s, but has only {frames / rate:g} s")
    first, last = round(start * rate), frames if stop is None else min(frames, round(stop * rate))
    if last - first > _MOST_SAMPLES:
        raise DataError(
            f"it says that it has {last - first} samples, which is over 2^30. Cut it with start_col and end_col"
        )
    return first, max(first, last)


def _plain_wav(data: Any) -> tuple[np.ndarray, int] | None:
    """Returns the frames and the rate of a WAV of 16 bits, which need no decoding. Any WAV must be whole."""
    view = memoryview(data)
    if view[:4] not in (b"RIFF", b"RF64") or view[8:12] != b"WAVE":
        return None
    at, form, long_size = 12, (0, 0, 0, 0), 0
    while at + 8 <= len(view):
        name, size = struct.unpack_from("<4sI", view, at)
        at += 8
        if name == b"fmt " and at + 16 <= len(view):
            form = struct.unpack_from("<HHI6xH", view, at)
        if name == b"ds64" and at + 16 <= len(view):
            [long_size] = struct.unpack_from("<8xQ", view, at)
        if name == b"data" and (size := long_size or size) not in _UNKNOWN_SIZES:
            if size > len(view) - at:
                raise DataError(
                    _CUT_SHORT.format(f"its header gives {size} bytes of sound, and {len(view) - at} follow")
                )
            coding, channels, rate, bits = form
            if (coding, bits) != (1, 16) or not channels or not rate:
                return None
            return np.frombuffer(view, "<i2", size // (2 * channels) * channels, at).reshape(-1, channels), rate
        if name == b"data":
            break
        at += size + size % 2
    return None


def _by_libsndfile(data: Any, start: float, stop: float | None) -> tuple[np.ndarray, int]:
    soundfile, view = extend.import_extra("soundfile", "audio"), memoryview(data)
    if view[:4] == b"OggS" and not _has_last_page(bytes(view[-_LARGEST_OGG_PAGE:])):
        raise DataError(_CUT_SHORT.format("its last page is missing"))
    try:
        with soundfile.SoundFile(stream := _Stream(data)) as file:
            first, last = _bounds(file.frames, file.samplerate, start, stop)
            if first:
                file.seek(first)
            samples = file.read(last - first, "float32", always_2d=True)
            # Only an MP3 with one of these marks knows its length.
            head = bytes(view[: 1 << 20]) if file.format == "MP3" else b"Xing"
            if len(samples) < last - first and (b"Xing" in head or b"Info" in head):
                raise DataError(
                    _CUT_SHORT.format(f"its header gives {last - first} samples, and it has {len(samples)}")
                )
            if stop is None and _has_more_sound(view, file.format, stream.tell()):
                raise DataError(
                    f"only its first {file.frames / file.samplerate:.1f} s can be decoded, since it is several files "
                    "joined, or its header lacks its length. Convert it with FFmpeg"
                )
            return samples, file.samplerate
    except soundfile.LibsndfileError as error:
        raise DataError(
            f"it is cut short, or is not WAV, FLAC, Ogg or MP3 ({error.error_string.rstrip('.')})"
        ) from None


def _has_more_sound(view: memoryview, kind: str, read_up_to: int) -> bool:
    """Whether sound follows where libsndfile has stopped, which it does at the length that it found at the start."""
    if kind == "OGG":
        return len(_FIRST_OGG_PAGE.findall(view)) > 1
    rest = view[read_up_to:]
    # The tags that may end an MP3 are short, unless they hold a picture.
    return kind == "MP3" and len(rest) > _LONGEST_MP3_TAIL and b"APETAGEX" not in bytes(rest[:_LONGEST_MP3_TAIL])


def _has_last_page(tail: bytes) -> bool:
    """Whether these bytes end with a whole page of Ogg that is marked as the last."""
    at = len(tail)
    while (at := tail.rfind(b"OggS\0", 0, at)) >= 0:
        header = tail[at : at + _OGG_HEADER]
        if len(header) == _OGG_HEADER and header[5] & 4:
            sizes = tail[at + _OGG_HEADER :][: header[-1]]
            return at + _OGG_HEADER + header[-1] + sum(sizes) <= len(tail)
    return False
