"""Detects text of which too many tokens are unknown to its vocabulary."""

from contextlib import suppress

import numpy as np

from loaderspec._errors import DataError
from loaderspec.datasets._text.tokenizers import Encoder

_STRETCHES, _STRETCH = 64, 1024
_FEWEST_JUDGED = 100
# A tokenizer gives one <unk> for a whole run of letters, so text in another script comes to less than half.
_TOO_MANY = 0.4


def sample_of(ids: np.ndarray) -> np.ndarray:
    """Returns a sample of ids in evenly spaced stretches, so that few pages of a mapped file are read."""
    starts = range(0, len(ids), max(_STRETCH, len(ids) // _STRETCHES))
    return np.concatenate([ids[:0], *(ids[start : start + _STRETCH] for start in starts)])


def unknown_share(sample: np.ndarray, unknown_id: int | None) -> float:
    """Returns the share of these ids that are <unk>, or 0 if they are too few to judge."""
    return float(np.mean(sample == unknown_id)) if len(sample) >= _FEWEST_JUDGED else 0.0


def describe_unknown(place: str, share: float) -> str:
    return f"{place}: about {share:.0%} of the tokens are <unk>, from which a model learns nothing."


def refuse_unknown_tokens(place: str, sample: np.ndarray, unknown_id: int | None, remedy: str) -> None:
    """Refuses a tokenizer's ids if so many are <unk> that it cannot have been made for this text."""
    if (share := unknown_share(sample, unknown_id)) > _TOO_MANY:
        raise DataError(f"{describe_unknown(place, share)} {remedy}.")


def refuse_unsuited_tokenizer(place: str, ids: np.ndarray, encoder: Encoder) -> None:
    """Refuses the `encoder` that made these ids, if it cannot spell their text."""
    unknown_id = None
    with suppress(DataError):
        unknown_id = encoder.special("unk", "[UNK]", "<unk>")
    # GPT-2's unknown token is also its end token, and no text is unknown to it.
    if unknown_id != getattr(encoder.source, "eos_token_id", None):
        remedy = f"Use a tokenizer for this text's language, in place of {encoder.name}"
        refuse_unknown_tokens(place, sample_of(ids), unknown_id, remedy)
