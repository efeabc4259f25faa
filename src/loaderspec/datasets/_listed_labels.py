"""The labels in a table that lists pictures: one class a row, several, or numbers."""

import json
import re
from itertools import chain
from typing import Any

import numpy as np

from loaderspec import extend
from loaderspec.extend import DataError

# Each row's label or labels, and the names of the classes.
Labelling = tuple[np.ndarray | None, list[str] | None]
NO_LABELS: Labelling = None, None

_TRUTHS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
# An item of a list as Python prints it, which is how pandas writes one to CSV.
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,\[\]]+)""")


def labels_in(columns: dict[Any, Any], listing: extend.Listing, separator: str | None, label_names: Any) -> Labelling:
    """Reads one column of classes or of lists of them, or several columns of numbers."""
    if len(columns) > 1:
        values = [_numbers(cells, name, listing) for name, cells in columns.items()]
        return np.stack(values, axis=1), list(map(str, columns))
    [cells] = columns.values()
    distinct = set(cells.unique().to_pylist())
    if separator is None and not all(text.startswith("[") and text.endswith("]") for text in distinct if text):
        if label_names is None:
            _refuse_joined_labels(distinct, listing)
        return extend.number_classes(cells, listing.locate, label_names)
    lists = [_items(text, separator) for text in cells.to_pylist()]
    rows = np.repeat(np.arange(len(lists)), list(map(len, lists)))
    if not len(rows):
        raise DataError(f"{listing}: no row has a label. Check label_cols.")
    classes, names = extend.number_classes(list(chain(*lists)), lambda at: listing.locate(rows[at]), label_names)
    if classes.dtype.kind == "f" or classes.min() < 0:
        raise DataError(
            f"{listing}: the lists hold fractions or negative numbers, which are no classes. Give each a column."
        )
    if names is None and classes.max() == 1 and len(set(map(len, lists))) == 1 and len(lists[0]) > 2:
        # They are ones and zeros already.
        return classes.reshape(len(lists), -1).astype(np.uint8), list(map(str, range(len(lists[0]))))
    names = names or list(map(str, range(classes.max() + 1)))
    marks = np.zeros((len(lists), len(names)), np.uint8)
    marks[rows, classes] = 1
    return marks, names


def _items(text: str, separator: str | None) -> list[str]:
    if separator is not None:
        return list(filter(None, map(str.strip, text.split(separator))))
    try:
        return list(map(str, json.loads(text or "[]")))
    except (ValueError, RecursionError):
        return ["".join(groups) for groups in _ITEM.findall(text)]


def _refuse_joined_labels(labels: set[str], listing: extend.Listing) -> None:
    for label, mark in ((label, mark) for label in sorted(labels) for mark in "|;, " if mark in label):
        parts = _items(label, mark)
        if len(parts) > 1 and (mark == "|" or (labels.issuperset(parts) and not label.replace(",", "").isdecimal())):
            raise DataError(
                f"{listing}: {label!r} may be several labels. If so, set label_separator={mark!r}; if it is one class, "
                "list all in label_names."
            )


def _numbers(cells: Any, name: object, listing: extend.Listing) -> np.ndarray:
    encoded = cells.dictionary_encode()
    places, values = encoded.indices.to_numpy(), []
    for at, text in enumerate(encoded.dictionary.to_pylist()):
        try:
            values.append(float(_TRUTHS.get(text.lower(), text)))
        except ValueError:
            values.append(np.nan)
        if not np.isfinite(values[-1]):
            row = listing.locate(int((places == at).argmax()))
            raise DataError(f"{row}: {name!r} is {text!r}, but each of several label_cols needs a number. Fill it in.")
    return np.array(values, np.float32)[places]
