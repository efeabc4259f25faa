"""Counter-based hashing, the source of all order and augmentation. Its values are a stored format."""

import hashlib
import struct

import numpy as np

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_11, _27, _30, _31 = (np.uint64(bits) for bits in (11, 27, 30, 31))


def make_key(purpose: str, *numbers: int) -> int:
    """Hashes a purpose and some integers into 64 bits. Unlike a sum, this keeps (1, 0) apart from (0, 1)."""
    packed = struct.pack(f"<{len(numbers)}Q", *(int(number) % 2**64 for number in numbers))
    return int.from_bytes(hashlib.blake2b(purpose.encode() + b"\0" + packed, digest_size=8).digest(), "little")


def mix(values: np.ndarray) -> np.ndarray:
    """Applies SplitMix64's finaliser to a uint64 array, in place."""
    shifted = values >> _30
    values ^= shifted
    values *= _FIRST
    values ^= np.right_shift(values, _27, out=shifted)
    values *= _SECOND
    values ^= np.right_shift(values, _31, out=shifted)
    return values


def draw(keys: np.ndarray | int, counters: np.ndarray | int) -> np.ndarray:
    """Returns 64 random bits: number `counters` of each key's own stream. The arguments broadcast."""
    steps = (np.atleast_1d(counters).astype(np.uint64) + np.uint64(1)) * GOLDEN
    return mix(np.asarray(keys, dtype=np.uint64) + steps)


def uniform(keys: np.ndarray | int, counters: np.ndarray | int) -> np.ndarray:
    """Returns floats in [0, 1): number `counters` of each key's own stream. The arguments broadcast."""
    return (draw(keys, counters) >> _11).view(np.int64) * 2.0**-53


def below(keys: np.ndarray | int, counters: np.ndarray | int, limits: np.ndarray | int) -> np.ndarray:
    """Does what `uniform` does, but returns integers in [0, limits)."""
    return (uniform(keys, counters) * limits).astype(np.int64)
