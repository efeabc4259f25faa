"""Turning a column's labels into numbers."""

import os
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from loaderspec._errors import DataError, suggest, warn
from loaderspec._formats import NUMBER
from loaderspec._storage import File, read_json

# What stands for a class in data that is read without its labels.
NO_LABEL = -1

LabelNames = Sequence[str] | str | os.PathLike[str] | None
# What users may call the labels of any dataset.
LABEL_FIELDS = ("label", "labels")
_ENTAILMENT = ["entailment", "neutral", "contradiction"]


def _names_in(given: LabelNames) -> Sequence[str] | None:
    return read_json(File(given)) if isinstance(given, (str, os.PathLike)) else given


def _is_entailment(found: Collection[str]) -> bool:
    return ({"entailment", "neutral"} <= set(found) or set(found) <= set(_ENTAILMENT)) and "not_entailment" not in found


def dash_is_no_label(found: Collection[str], given: LabelNames) -> bool:
    """SNLI writes "-" where its judges did not agree. Beside "+" or other names, it may be a class."""
    if (names := _names_in(given)) is not None:
        return "-" not in names
    others = [label for label in found if label != "-"]
    return _is_entailment(others) or all(map(NUMBER.fullmatch, others))


def number_labels(found: Mapping[str, str], given: LabelNames) -> tuple[np.ndarray, list[str] | None]:
    """The value of each label in `found` (which gives where it first stands), and the classes' names if not numbers."""
    if (names := _names_in(given)) is None:
        numeric = [label for label in found if NUMBER.fullmatch(label)]
        if len(numeric) == len(found):
            values = np.array([label.replace(",", ".") for label in found], np.float64)
            return values.astype(np.float32 if (values % 1).any() else np.int64), None
        if numeric:
            label = next(label for label in found if label not in numeric)
            raise DataError(f"{found[label]}: the label {label!r} stands among numbers. Mend it, or give label_names.")
        names = _ENTAILMENT if _is_entailment(found) else sorted(found)
        warn_of_like_labels(found)
    ids = {str(name): index for index, name in enumerate(names)}
    for label, place in found.items():
        if label not in ids:
            remedy = "Or give label_names" if given is None else "label_names must spell every label as the data does"
            raise DataError(f"{place}: {label!r} is not one of the labels. {suggest(label, ids)} {remedy}.")
    return np.array([ids[label] for label in found], np.int64), list(ids)


def warn_of_like_labels(found: Mapping[str, str]) -> None:
    spellings: dict[str, str] = {}
    for label, place in found.items():
        plain = re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", label).casefold()).strip()
        if (first := spellings.setdefault(plain, label)) != label:
            warn(
                f"{place}: the labels {label!r} and {first!r} differ only in case, spacing or encoding, and are two "
                "classes. Spell them alike, or give label_names to confirm."
            )
            return
