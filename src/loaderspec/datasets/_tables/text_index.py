"""Finds texts among very many, in a time that depends on how many are looked for."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaderspec.specs._batch import ragged_places
from loaderspec.specs._order import draw

_TEXTS_HASHED_AT_ONCE = 1 << 13


class TextIndex:
    """Does what `pc.index_in` does, without hashing all of `known` again at each call. It takes only large strings."""

    def __init__(self, known: pa.Array) -> None:
        self._known, hashes = known, _hashes(known)
        self._places = hashes.argsort()
        self._hashes = hashes[self._places]
        self._has_ties = bool((self._hashes[1:] == self._hashes[:-1]).any())

    def places_of(self, texts: pa.Array) -> pa.Array:
        if self._has_ties:
            return pc.index_in(texts, self._known).cast(pa.int64())
        hashes, places = _hashes(texts), np.empty(len(texts), np.int64)
        # In ascending order, the search stays in the processor's cache.
        order = hashes.argsort()
        places[order] = self._places.take(self._hashes.searchsorted(hashes[order]), mode="clip")
        return pc.if_else(pc.equal(self._known.take(places), texts), places, None)


def _hashes(texts: pa.Array) -> np.ndarray:
    """Hashes each text, as the sum of a hash of each byte with its position."""
    offsets = np.frombuffer(texts.buffers()[1], np.int64)[texts.offset :][: len(texts) + 1]
    data, hashes = np.frombuffer(texts.buffers()[2] or b"", np.uint8), []
    for start in range(0, len(texts), _TEXTS_HASHED_AT_ONCE):
        bounds = offsets[start : start + _TEXTS_HASHED_AT_ONCE + 1]
        within, ends = ragged_places(np.zeros(len(bounds) - 1, np.int64), np.diff(bounds))
        sums = np.append(np.uint64(0), draw(data[bounds[0] : bounds[-1]], within).cumsum())
        hashes.append(np.diff(sums[ends]))
    return np.concatenate(hashes)
