"""Finding which rows of a Hugging Face dataset have a label, and the id that each label gets."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaderspec._errors import DataError
from loaderspec._formats import ArrowColumn
from loaderspec._labels import (
    NO_LABEL,
    LabelNames,
    Unlabelled,
    missing_labels,
    number_labels,
    refuse_doubtful_labels,
)
from loaderspec._records import NUMBER, is_list
from loaderspec.specs._batch import IGNORED

# Of these, the first that a dataset has becomes a batch's `labels`.
LABEL_COLUMNS = ("labels", "label", "label_ids")


class LabelOptions(NamedTuple):
    """The spec's `label_names`, `unlabelled` and `labelled`."""

    names: LabelNames
    unlabelled: Unlabelled
    labelled: bool


def label_column(columns: Collection[str]) -> str | None:
    return next((name for name in LABEL_COLUMNS if name in columns), None)


def stored_column(data: Any, name: str) -> pa.ChunkedArray:
    """Returns a column in the order of the dataset's rows, after any `select`, `shuffle` or `filter`."""
    column = data.data.column(name)
    column = column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column
    return column if data._indices is None else column.take(data._indices.column(0))


def is_null(value: Any) -> bool:
    return value is None or value != value


def _is_one_label(kind: pa.DataType) -> bool:
    """Returns whether a column of this type has one number or name in each row, and no list or picture."""
    return pa.types.is_null(kind) or (ArrowColumn.can_read(kind) and not is_list(kind))


class ColumnLabels:
    """Numbers the labels in one column or, with no `column`, those that the dataset's transform makes.

    Attributes:
        names: The classes in the order of their ids, if they have names.
        is_missing: For each row, whether it has no label. None if all have one, or if the rows were not surveyed.
        ids: Each row's id, if the rows were surveyed and their stored values will not do.
    """

    def __init__(self, data: Any, column: str | None, asked: LabelOptions) -> None:
        self.column, self.asked = column, asked
        self.place = "The dataset's transform" if column is None else f"Column {column!r}"
        feature = (data.features or {}).get(column)
        self.own_names: list[str] | None = getattr(getattr(feature, "feature", feature), "names", None)
        self.given = None if asked.names is None else number_labels({}, asked.names)[1]
        self.names = self.given or self.own_names
        self.is_missing: np.ndarray | None = None
        self.ids: np.ndarray | None = None
        self._id_by_value: dict[Any, Any] = {}
        self._is_surveyed = False

    @property
    def renumbers(self) -> bool:
        """Whether stored numbers are replaced by their names' places in `label_names`."""
        if self.given is None or self.column is None:
            return False
        if self.own_names is not None:
            return self.given[: len(self.own_names)] != self.own_names
        return any(not isinstance(value, str) and value != found for value, found in self._id_by_value.items())

    @property
    def marks(self) -> dict[str, Any]:
        """The fact that a dataset's fingerprint gains if its classes are renumbered."""
        return {"classes numbered by name": self.given} if self.renumbers else {}

    def find_missing(self, data: Any) -> None:
        """Sets `is_missing` from the stored values. The dataset must not be a stream."""
        if self.column is None or not _is_one_label(data.data.schema.field(self.column).type):
            return
        stored = stored_column(data, self.column)
        if pa.types.is_floating(stored.type):
            numbers = stored.to_numpy()
            listed = [float(label) for label in np.ravel(self.asked.unlabelled) if NUMBER.fullmatch(str(label))]
            # GLUE's test scores are all -1.
            is_missing = np.isnan(numbers) | np.isin(numbers, listed) | (numbers == NO_LABEL).all()
        elif pa.types.is_null(stored.type):
            is_missing = np.ones(len(stored), bool)
        else:
            missing = self._missing_among(pc.unique(stored).to_pylist())
            is_missing = pc.is_in(stored, pa.array(missing, stored.type)).to_numpy()
        if is_missing.all() and self.asked.labelled:
            raise DataError(f"{self.place} has no label in any row. To read the rows without, set labelled=False.")
        self.is_missing = is_missing if is_missing.any() else None

    def survey(self, data: Any) -> None:
        """Numbers all stored labels and sets `ids`, or refuses them. `find_missing` must have run before."""
        self._is_surveyed = True
        if self.column is None:
            return
        if not _is_one_label(kind := data.data.schema.field(self.column).type):
            if is_list(kind) and pa.types.is_floating(kind.value_type):
                self.of_list(pc.list_flatten(stored_column(data, self.column)).to_numpy())
            return
        stored = stored_column(data, self.column)
        if pa.types.is_floating(kind) and self.given is None:
            return
        values = pc.unique(stored if self.is_missing is None else stored.filter(~self.is_missing))
        self._number(values.to_pylist())
        if self.is_missing is not None or any(value != found for value, found in self._id_by_value.items()):
            table = np.array([*(self._id_by_value[value] for value in values.to_pylist()), NO_LABEL])
            places = pc.index_in(stored, values).fill_null(-1).to_numpy() if len(values) else np.full(len(stored), -1)
            self.ids = table[places]

    def id_of(self, value: Any) -> Any:
        """Returns a label's id, or the label itself if it is a score. Returns None if it stands for no label."""
        if value in self._id_by_value:
            return self._id_by_value[value]
        may_be_missing = not isinstance(value, float) or self.own_names or np.size(self.asked.unlabelled)
        if is_null(value) or (may_be_missing and self._missing_among([value])):
            return None
        if isinstance(value, float) and (self.given is None or self.column is None):
            return value
        if isinstance(value, str) and self.names is None:
            raise DataError(f"{self.place} gives text, such as {value!r}. Give the classes as label_names.")
        self._number([value])
        return self._id_by_value[value]

    def of_list(self, values: np.ndarray) -> np.ndarray:
        """Returns the ids of labels that come several to a row, such as one for each token."""
        if values.dtype.kind == "f" and self.asked.labelled and np.isnan(values).any():
            raise DataError(
                f"{self.place} gives a list with NaN in it, which a loss would spread to every weight. Filter out "
                "those rows, or if your loss passes over NaN, set labelled=False."
            )
        if self.own_names is None or not self.renumbers:
            return values
        table = number_labels(dict.fromkeys(self.own_names, self.place), self.given)[0]
        return np.where(values < 0, values, table.take(values, mode="clip"))

    def _spelling(self, value: Any) -> str:
        """Returns a label's name, which is empty for a null and for the -1 that a `ClassLabel` stores for none."""
        if is_null(value):
            return ""
        if self.own_names is None or isinstance(value, str):
            return str(value)
        if value >= len(self.own_names):
            raise DataError(f"{self.place} has the label {value}, but {len(self.own_names)} classes. Mend either.")
        return "" if value < 0 else self.own_names[int(value)]

    def _missing_among(self, values: Iterable[Any]) -> list[Any]:
        spellings = {value: self._spelling(value) for value in values}
        known = [*(self.given or ()), *(self.own_names or ())]
        missing = missing_labels([*spellings.values(), *known], known or None, self.asked.unlabelled)
        return [value for value, spelling in spellings.items() if spelling in missing]

    def _number(self, values: list[Any]) -> None:
        """Finds the ids of labels that are not missing."""
        is_text = any(isinstance(value, str) for value in values)
        places = dict.fromkeys(map(self._spelling, values), self.place)
        # A stream or a transform shows one number at a time, from which a scale cannot be told from missing labels.
        may_be_none = self._is_surveyed or is_text or values[0] in (NO_LABEL, IGNORED)
        has_names = self.names is not None and (is_text or self.column is not None)
        if may_be_none and not has_names and self.asked.labelled:
            refuse_doubtful_labels(places)
        if not (is_text or has_names):
            self._id_by_value |= zip(values, values)
            return
        if self.names is not None and not self.asked.labelled:
            # For predicting, a class that the model lacks is as good as no label.
            self._id_by_value |= {value: self._id_if_known(value) for value in values}
            return
        ids, self.names = number_labels(places, self.names)
        self._id_by_value |= zip(values, ids.tolist() if ids.dtype.kind == "i" else ids)

    def _id_if_known(self, value: Any) -> int:
        try:
            return int(number_labels({self._spelling(value): self.place}, self.names)[0][0])
        except DataError:
            return NO_LABEL
