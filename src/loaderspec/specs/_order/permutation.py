"""A keyed permutation of range(size) that is evaluated anywhere in constant time and memory."""

from collections.abc import Iterator

import numpy as np

from loaderspec.specs._order.hashing import draw, mix

# A Feistel network mixes poorly when its halves have few bits. Up to this size, sorting hashes is uniform and as quick.
_SORTED_UP_TO = 4096
_ROUNDS = 6
_CHUNK_ROWS = 1 << 18


def permuted_range(size: int, key: int) -> np.ndarray:
    return permute(np.arange(size), size, key)


def permute(positions: np.ndarray, size: int, key: int) -> np.ndarray:
    """Returns where the permutation named by `key` sends `positions`. Thousands at a call cost least each."""
    if size <= _SORTED_UP_TO:
        return np.argsort(draw(key, np.arange(size)), kind="stable")[positions]
    round_keys = draw(key, np.arange(_ROUNDS))
    width = (size - 1).bit_length()
    values = _feistel(positions.astype(np.uint64), width, round_keys)
    # The network permutes the next power of two, so values beyond `size` go through it again.
    outside = np.flatnonzero(values >= size)
    while len(outside):
        again = _feistel(values[outside], width, round_keys)
        values[outside] = again
        outside = outside[again >= size]
    return values.view(np.int64)


def _feistel(values: np.ndarray, width: int, round_keys: np.ndarray) -> np.ndarray:
    low_bits = width // 2
    low_mask, high_mask = np.uint64(2**low_bits - 1), np.uint64(2 ** (width - low_bits) - 1)
    low, high = values & low_mask, values >> np.uint64(low_bits)
    # Adding, unlike XOR, reaches odd permutations too.
    for first, second in zip(round_keys[::2], round_keys[1::2]):
        high += mix(low + first)
        high &= high_mask
        low += mix(high + second)
        low &= low_mask
    return high << np.uint64(low_bits) | low


def in_chunks(size: int) -> Iterator[slice]:
    """Yields slices that cover `size` rows, each short enough for the arrays made of it to cost little memory."""
    return (slice(start, min(size, start + _CHUNK_ROWS)) for start in range(0, size, _CHUNK_ROWS))


def sorted_permutation(size: int, key: int) -> np.ndarray:
    """Returns another permutation than `permute`'s, which is several times cheaper when all of it is wanted."""
    # With its own number in the low bits, each hash is distinct, so every sorting algorithm agrees.
    low_bits, tagged = np.uint64(2 ** (size - 1).bit_length() - 1), np.empty(size, np.uint64)
    for part in in_chunks(size):
        numbers = np.arange(part.start, part.stop, dtype=np.uint64)
        tagged[part] = draw(key, numbers) & ~low_bits | numbers
    tagged.sort()
    tagged &= low_bits
    return tagged.view(np.int64)


def lined_up(size: int, key: int, ranks: np.ndarray | None) -> np.ndarray:
    """Returns `sorted_permutation` as uint32, sorted stably by `ranks` below 2^32. Its peak is 12 bytes a row."""
    line = sorted_permutation(size, key).astype(np.uint32)
    if ranks is None:
        return line
    tagged = np.empty(size, np.uint64)
    for part in in_chunks(size):
        tagged[part] = ranks[line[part]].astype(np.uint64) << 32 | np.arange(part.start, part.stop, dtype=np.uint64)
    tagged.sort()
    for part in in_chunks(size):
        tagged[part] = line[tagged[part].astype(np.uint32)]
    line[:] = tagged
    return line
