"""Turning a column's labels into numbers."""

import os
import re
from collections.abc import Mapping, Sequence

import numpy as np

from loaderspec._errors import DataError, suggest
from loaderspec._storage import File, read_json

LabelNames = Sequence[str] | str | os.PathLike[str] | None
# What users may call the labels of any dataset.
LABEL_FIELDS = ("label", "labels")
_ENTAILMENT = ["entailment", "neutral", "contradiction"]


def number_labels(found: Mapping[str, str], given: LabelNames) -> tuple[np.ndarray, list[str] | None]:
    """The value of each label in `found` (which gives where it first stands), and the classes' names if not numbers."""
    names = read_json(File(given)) if isinstance(given, (str, os.PathLike)) else given
    if names is None:
        numeric = [label for label in found if re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", label)]
        if len(numeric) == len(found):
            values = np.array([label.replace(",", ".") for label in found], np.float64)
            return values.astype(np.float32 if (values % 1).any() else np.int64), None
        if numeric:
            label = next(label for label in found if label not in numeric)
            raise DataError(f"{found[label]}: the label {label!r} stands among numbers. Mend it, or give label_names.")
        is_entailment = {"entailment", "neutral"} <= found.keys() or found.keys() <= set(_ENTAILMENT)
        names = _ENTAILMENT if is_entailment and "not_entailment" not in found else sorted(found)
    ids = {str(name): index for index, name in enumerate(names)}
    for label, place in found.items():
        if label not in ids:
            raise DataError(f"{place}: {label!r} is not one of the labels. {suggest(label, ids)} Or give label_names.")
    return np.array([ids[label] for label in found], np.int64), list(ids)
