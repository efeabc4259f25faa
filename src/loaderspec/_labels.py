"""Turning a column's labels into numbers."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from loaderspec._errors import DataError, suggest
from loaderspec._records import NUMBER
from loaderspec._storage import File, read_json
from loaderspec.specs._contract import Selection, stated_facts

# The label of every row in data that is read without its labels.
NO_LABEL = -1

LabelNames = Sequence[str] | str | os.PathLike[str] | None
Unlabelled = str | int | Sequence[str | int]
# The names by which users may refer to the labels of any dataset, whatever its column is called.
LABEL_FIELDS = ("label", "labels")
_ENTAILMENT = ["entailment", "neutral", "contradiction"]
# Labels that may be missing values, in any letter case. "None" and "?" are left out, since they are mostly classes.
_NULL_WORDS = {"nan", "na", "n/a", "#n/a", "<na>", "null", "\\n"}
_WHOLE_FLOAT = re.compile(r"(-?\d+)\.0+")
_NONE_OR_CLASS = "If it stands for no label, list it in unlabelled. If it is a class, list all in label_names"


def _names_in(given: LabelNames) -> list[str] | None:
    names = read_json(File(given)) if isinstance(given, (str, os.PathLike)) else given
    return None if names is None else list(map(str, names))


def _is_entailment(found: Collection[str]) -> bool:
    return ({"entailment", "neutral"} <= set(found) or set(found) <= set(_ENTAILMENT)) and "not_entailment" not in found


def _identity(label: str) -> str:
    """Returns one form for all spellings of a label: a word has two Unicode forms, and pandas may write 1 as 1.0."""
    return whole[1] if (whole := _WHOLE_FLOAT.fullmatch(label)) else unicodedata.normalize("NFC", label)


def missing_labels(found: Collection[str], given: LabelNames, unlabelled: Unlabelled) -> set[str]:
    """Returns the labels that mean "no label": empty ones, those in `unlabelled`, and marks that cannot be a class."""
    listed = {_identity(str(label)) for label in ([unlabelled] if np.ndim(unlabelled) == 0 else unlabelled)}  # type: ignore[union-attr]
    missing = {label for label in found if not label.strip() or _identity(label) in listed}
    names = _names_in(given)
    marks = {label for label in found if label == "-" or label.lower() in _NULL_WORDS}.difference(names or ())
    others = set(found) - missing - marks
    if all(map(NUMBER.fullmatch, others)):
        return missing | marks
    # SNLI writes "-" where its judges did not agree. Beside "+" or other names, it may be a class.
    return missing | (marks & {"-"} if names is not None or _is_entailment(others) else set())


def refuse_doubtful_labels(found: Mapping[str, str], way_out: str = _NONE_OR_CLASS) -> None:
    """Refuses a label such as -1 or "NA", which may be a class or may mark a row that has none."""
    if all(re.fullmatch(r"[-+]?\d+", _identity(label)) for label in found):
        negative = [label for label in found if int(_identity(label)) < 0]
        # Several negative numbers are a scale, such as -2 to 2. Losses pass over -100.
        doubtful = negative if len({int(_identity(label)) for label in negative} - {-100}) < 2 else []
    else:
        doubtful = [label for label in found if label.lower() in _NULL_WORDS]
    for label in doubtful:
        raise DataError(f"{found[label]}: the label {label} may or may not be a class. {way_out}.")


def number_labels(
    found: Mapping[str, str], given: LabelNames, way_out: str = _NONE_OR_CLASS
) -> tuple[np.ndarray, list[str] | None]:
    """Returns each label's value, and the classes' names unless they are numbers. `found` maps labels to places."""
    if (names := _names_in(given)) is None:
        numeric = [label for label in found if NUMBER.fullmatch(label)]
        if len(numeric) == len(found):
            values = np.array([label.replace(",", ".") for label in found], np.float64)
            return values.astype(np.float32 if (values % 1).any() else np.int64), None
        if numeric:
            label = next(label for label in found if label not in numeric)
            raise DataError(f"{found[label]}: the label {label!r} stands among numbers. {way_out}.")
        refuse_like_labels(found)
        names = _ENTAILMENT if _is_entailment(found) else distinct_labels(sorted(found))
    for name in (name for name, count in Counter(names).items() if count > 1):
        raise DataError(f"label_names has {name!r} twice. Name each class once.")
    ids = {_identity(name): index for index, name in enumerate(names)} | {n: at for at, n in enumerate(names)}
    for label, place in found.items():
        if _identity(label) not in ids:
            remedy = "Or give label_names"
            if given is not None:
                remedy = "Labels are matched by name, so label_names, or the training data, must have every one"
            raise DataError(f"{place}: {label!r} is not one of the labels. {suggest(label, names)} {remedy}.")
    return np.array([ids.get(label, ids[_identity(label)]) for label in found], np.int64), list(names)


def distinct_labels(labels: Iterable[str]) -> list[str]:
    """Returns the labels in order, less those that repeat an earlier one in another Unicode form."""
    spellings: dict[str, str] = {}
    for label in labels:
        spellings.setdefault(unicodedata.normalize("NFC", label), label)
    return list(spellings.values())


def refuse_like_labels(found: Mapping[str, str], option: str = "label_names") -> None:
    """Refuses two labels that may be one class spelt in two ways. `found` gives where each label first stands."""
    spellings: dict[str, str] = {}
    for label in distinct_labels(found):
        # A byte-order mark or a zero-width space cannot be seen.
        plain = re.sub(r"[\s_\u200b\ufeff]+", " ", unicodedata.normalize("NFKC", label).casefold()).strip()
        plain = re.sub(r"(?<=\w)\.$", "", plain)
        if (first := spellings.setdefault(plain, label)) != label:
            raise DataError(
                f"{found[label]}: the labels {label!r} and {first!r} differ only in case, spacing or encoding, or by "
                f"a full stop. Spell them alike, or if they are two classes, list all in {option}."
            )


class LabelledRows(Selection):
    """The rows of one source that have a label.

    A `split` deals out all of the source's rows, so that a row's part does not depend on which others have a label.
    """

    kept: np.ndarray

    def stored_rows(self, indices: np.ndarray) -> np.ndarray:
        return self.kept[indices]

    def fingerprint(self) -> dict[str, Any]:
        source = self.sources[0].dataset
        facts = stated_facts(getattr(source, "dataset", source))
        return {**facts, "rows without a label": len(source) - len(self)}
