"""Noticing text that its vocabulary cannot spell."""

import numpy as np

from loaderspec._errors import warn

_STRETCHES, _STRETCH = 64, 1024
_FEWEST_JUDGED = 100
_DOUBTFUL_SHARE = 0.4


def sample_of(ids: np.ndarray) -> np.ndarray:
    """Stretches from all along, so that few pages of a mapped file are read."""
    starts = range(0, len(ids), max(_STRETCH, len(ids) // _STRETCHES))
    return np.concatenate([ids[:0], *(ids[start : start + _STRETCH] for start in starts)])


def warn_of_unknown_tokens(place: str, sample: np.ndarray, unknown_id: int | None, remedy: str) -> None:
    if len(sample) >= _FEWEST_JUDGED and (share := np.mean(sample == unknown_id)) > _DOUBTFUL_SHARE:
        warn(f"{place}: about {share:.0%} of the tokens are <unk>, from which a model learns nothing. {remedy}.")
