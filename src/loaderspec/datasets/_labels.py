"""Turning a column's labels into numbers."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from loaderspec._errors import DataError, suggest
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
        refuse_like_labels(found)
        names = _ENTAILMENT if _is_entailment(found) else distinct_labels(sorted(found))
    ids = {str(name): index for index, name in enumerate(names)}
    composed = {_composed(name): index for name, index in ids.items()}
    for label, place in found.items():
        if _composed(label) not in composed:
            remedy = "Or give label_names" if given is None else "label_names must spell every label as the data does"
            raise DataError(f"{place}: {label!r} is not one of the labels. {suggest(label, ids)} {remedy}.")
    return np.array([ids.get(label, composed[_composed(label)]) for label in found], np.int64), list(ids)


def _composed(label: str) -> str:
    return unicodedata.normalize("NFC", label)


def distinct_labels(labels: Iterable[str]) -> list[str]:
    """The labels in their order, less those that repeat an earlier one in another Unicode form."""
    spellings: dict[str, str] = {}
    for label in labels:
        spellings.setdefault(_composed(label), label)
    return list(spellings.values())


def refuse_like_labels(found: Mapping[str, str]) -> None:
    """Refuses two labels that may be one class spelt in two ways. `found` gives where each label first stands."""
    spellings: dict[str, str] = {}
    for label in distinct_labels(found):
        plain = re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", label).casefold()).strip()
        if (first := spellings.setdefault(plain, label)) != label:
            raise DataError(
                f"{found[label]}: the labels {label!r} and {first!r} differ only in case, spacing or encoding. Spell "
                "them alike, or if they are two classes, list all in label_names."
            )
