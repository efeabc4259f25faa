"""Choosing tokens to mask in a whole batch at once, by each row's key and whatever the padding's width."""

from dataclasses import dataclass

import numpy as np

from loaderspec.specs._order import below, draw, uniform

# Each use of a row's key has its own range of counters.
_ACTION, _REPLACEMENT = 1 << 32, 2 << 32


def lowest(scores: np.ndarray, eligible: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Marks each row's `counts` eligible places with the lowest scores, and those that tie with the last."""
    scores = scores | -(~eligible).astype(scores.dtype)
    last = np.clip(counts - 1, 0, scores.shape[1] - 1)
    limits = np.sort(scores, axis=1)[np.arange(len(scores)), last]
    return (scores <= limits[:, None]) & eligible & (counts > 0)[:, None]


@dataclass
class Masker:
    """Masks as BERT does. For each id, `maskable` says if it may be chosen, and `continues` if it is mid-word."""

    mask_id: int
    maskable: np.ndarray
    continues: np.ndarray | None
    rate: float
    most: int
    longest: int

    def __post_init__(self) -> None:
        self.replacements = np.flatnonzero(self.maskable)

    def __call__(
        self, ids: np.ndarray, used: np.ndarray, keys: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Masks `ids` in place. Returns the chosen rows, columns and original ids, in position order."""
        counts = np.clip(np.rint(np.count_nonzero(used, axis=1) * self.rate).astype(np.int64), 1, self.most)
        eligible, width = self.maskable.take(ids) & used, ids.shape[1]
        # Each draw gives two 32-bit scores. Putting a score's place into its low bits makes it distinct.
        places, low_bits = np.arange(width, dtype=np.uint32), np.uint32(2 ** self.longest.bit_length() - 1)
        scores = draw(keys[:, None], places[: (width + 1) // 2]).view(np.uint32)[:, :width] & ~low_bits | places
        if self.continues is not None:
            # A word's pieces share its first piece's score, and so are chosen together.
            follows = self.continues.take(ids) & np.pad(eligible[:, :-1], ((0, 0), (1, 0)))
            scores = np.take_along_axis(scores, np.maximum.accumulate(np.where(follows, 0, places), axis=1), axis=1)
        chosen = lowest(scores, eligible, counts)
        while self.continues is not None and len(over := np.flatnonzero(chosen.sum(axis=1) > self.most)):
            last_word = np.where(chosen[over], scores[over], 0).max(axis=1)
            eligible[over] &= scores[over] != last_word[:, None]
            chosen[over] = lowest(scores[over], eligible[over], counts[over])
        rows, columns = np.divmod(np.flatnonzero(chosen), ids.shape[1])
        originals, row_keys = ids[rows, columns], keys[rows]
        action = uniform(row_keys, _ACTION + columns)
        others = self.replacements[below(row_keys, _REPLACEMENT + columns, len(self.replacements))]
        ids[rows, columns] = np.where(action < 0.8, self.mask_id, np.where(action < 0.9, others, originals))
        return rows, columns, originals
