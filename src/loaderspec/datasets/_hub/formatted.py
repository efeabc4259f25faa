"""Reading rows one by one as a Hugging Face dataset formats them: for transforms, pictures and streams."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from loaderspec._errors import DataError, FunctionError, calling, suggest, warn
from loaderspec._labels import NO_LABEL
from loaderspec.datasets._hub.fields import (
    BatchOptions,
    are_packed,
    content_of,
    find_groups,
    label_counter,
    loss_masks,
    masked,
)
from loaderspec.datasets._hub.labels import LABEL_COLUMNS, ColumnLabels, LabelOptions, label_column, stored_column
from loaderspec.specs._batch import PaddedFields
from loaderspec.specs._contract import BuiltIn, Traits, borrowed_generators

_ROWS_JUDGED = 8
_LABELS_TRIED = 64

Row = dict[str, Any]


def has_transform(data: Any) -> bool:
    """Returns whether a dataset has a transform from `with_transform`. A stream has none."""
    return hasattr(data, "select") and data.format["type"] == "custom"


def _is_one_value(cell: Any) -> bool:
    return cell is None or np.isscalar(cell) or getattr(cell, "ndim", None) == 0


def _plain(cell: Any) -> Any:
    return cell.item() if hasattr(cell, "item") else cell


class _Formatted(BuiltIn):
    """What indexed rows and a stream share: choosing a row's columns, numbering its label and tokenising its text."""

    def __init__(self, data: Any, columns: Sequence[str] | None, asked: BatchOptions) -> None:
        self.data, self.columns, self.sentences = data, columns, asked.sentences
        self.masks: list[str] = []
        facts: dict[str, Any] = {}
        with borrowed_generators():
            self.labels = self._labels(asked.labels)
            samples = self._first_rows(facts)
        stored = ColumnLabels(data, label_column(data.features or ()), asked.labels)
        self.meanings = {**asked.meanings(), "label_names": self.labels.names or stored.names}
        self.options = {"tokenizing": self.sentences and self.sentences.options}
        # A resumed run is given the names that it learned. If they are the dataset's own, they are no change.
        if self.labels.names is None or self.labels.names != self.labels.own_names:
            self.options = {**self.options, "label_names": self.labels.names}
        self.masks, mask_marks = loss_masks(samples)
        self.marks = self.labels.marks | mask_marks | facts.get("marks", {})
        self.padding = PaddedFields(tuple(find_groups(samples, asked)))
        self.is_packed, self.tokenizer = are_packed(samples), asked.tokenizer
        has_labels = asked.collate_fn is None and "labels" in self.padding.pad_values
        self.label_counter = label_counter(samples) if has_labels else None

    @property
    def traits(self) -> Traits:
        return Traits(
            count_tokens=self.padding.count_tokens if "input_ids" in self.padding.pad_values else None,
            count_loss_tokens=self.label_counter,
            padding=self.padding,
            is_packed=self.is_packed,
            tokenizer=lambda: self.tokenizer,
            learned={"label_names": self.labels.names},
            meanings=lambda: self.meanings,
        )

    def _labels(self, asked: LabelOptions) -> ColumnLabels:
        raise NotImplementedError

    def _first_rows(self, facts: dict[str, Any]) -> list[Row]:
        raise NotImplementedError

    def _chosen(self, row: Row) -> Row:
        """Returns the columns of a row that go into a batch as they are, without being tokenised."""
        for name in {*(self.columns or ()), *(self.sentences.columns if self.sentences else ())} - row.keys():
            if has_transform(self.data):
                raise FunctionError(f"The dataset's transform gives no {name!r}. {suggest(name, row)}")
            raise DataError(f"The dataset has no column {name!r}. {suggest(name, row)}")
        default = [name for name in row if name in LABEL_COLUMNS] if self.sentences else row
        return {name: row[name] for name in (default if self.columns is None else self.columns)}

    def _row(self, row: Row, facts: dict[str, Any], is_missing: bool = False) -> Row | None:
        """Returns a row as it goes into a batch, or None if it needs a label and has none."""
        kept = self._chosen(row)
        if (column := label_column(kept)) is not None:
            if (label := self._label(kept[column], is_missing)) is None:
                return None
            kept[column] = masked(label, [kept[name] for name in self.masks]) if self.masks else label
        if self.sentences is None:
            return kept
        notes: Counter[str] = Counter()
        encoded = self.sentences.encode([[row[str(name)] or ""] for name in self.sentences.columns], notes, facts)
        if notes.total():
            warn(f"Some rows are being truncated to {self.sentences.limit} tokens.")
        return {name: flat.values for name, flat in encoded.items()} | kept

    def _label(self, cell: Any, is_missing: bool) -> Any:
        """Returns a cell's label id, or None if it has none. A cell that needs no change keeps its type."""
        if not _is_one_value(cell):
            return self._listed_labels(cell)
        value = _plain(cell)
        found = None if is_missing else self.labels.id_of(value)
        if found is None and (is_missing or not self.labels.asked.labelled):
            return cell if isinstance(value, float) else NO_LABEL
        return cell if found is not None and found == value else found

    def _listed_labels(self, cell: Any) -> Any:
        is_flat = getattr(cell, "ndim", None) == 1 or isinstance(cell, list)
        first = _plain(cell[0]) if is_flat and len(cell) and _is_one_value(cell[0]) else None
        if not (isinstance(first, float) or (isinstance(first, int) and self.labels.renumbers)):
            return cell
        values = np.asarray(cell if isinstance(cell, list) else cell.tolist())
        return cell if values.dtype == object or (ids := self.labels.of_list(values)) is values else ids


class FormattedRows(_Formatted):
    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Row:
        return self._labelled_row(index, {})

    def _labelled_row(self, index: int, facts: dict[str, Any]) -> Row:
        # A row whose stored label is missing is read only to predict, or for `split` to find its stratum or group.
        is_missing = self.labels.is_missing is not None and self.labels.is_missing[index]
        if (row := self._row(self._formatted(index), facts, is_missing)) is None:
            raise FunctionError("The dataset's transform gives a row no label. Filter out such rows before it.")
        return row

    def _formatted(self, index: int) -> Row:
        try:
            return self.data[index]
        except Exception:
            if not has_transform(self.data):
                raise
            # If the stored row is at fault and not the transform, reading it without the transform raises too.
            self.data.with_format(None)[index]
            with calling("The dataset's transform"):
                raise

    def _labels(self, asked: LabelOptions) -> ColumnLabels:
        """Finds the labels: the stored ones, unless the dataset's transform makes others of them."""
        if not has_transform(self.data):
            labels = ColumnLabels(self.data, label_column(self._chosen(self._formatted(0))), asked)
            labels.find_missing(self.data)
            labels.survey(self.data)
            return labels
        stored = ColumnLabels(self.data, label_column(self.data.column_names), asked._replace(labelled=False))
        stored.find_missing(self.data)
        first = self._chosen(self._formatted(0 if stored.is_missing is None else int(stored.is_missing.argmin())))
        made = ColumnLabels(self.data, None, asked)
        if (column := label_column(first)) is None or stored.column is None:
            return made
        labels = ColumnLabels(self.data, stored.column, asked)
        if not _is_one_value(first[column]):
            return made if _is_one_value(self.data.data.column(stored.column)[0].as_py()) else labels
        labels.find_missing(self.data)
        if self._passes_on(labels):
            labels.survey(self.data)
            return labels
        if labels.renumbers and set(labels.given or ()) & set(labels.own_names or ()):
            raise DataError(
                "The dataset numbers its classes otherwise than label_names, and its transform changes those numbers. "
                "Call align_labels_with_mapping before with_transform."
            )
        made.is_missing = labels.is_missing
        return made

    def _passes_on(self, labels: ColumnLabels) -> bool:
        """Returns whether the transform leaves the stored labels as they are, tried on one row with each label."""
        rows_by_label: dict[Any, int] = {}
        stored = stored_column(self.data, str(labels.column))
        if not _is_one_value(stored[0].as_py()):
            return False
        for index, value in enumerate(stored.to_pylist()):
            if len(rows_by_label) == _LABELS_TRIED:
                break
            if labels.is_missing is None or not labels.is_missing[index]:
                rows_by_label.setdefault(value, index)
        rows = ((value, self._chosen(self._formatted(index))) for value, index in rows_by_label.items())
        return all(_plain(row[str(label_column(row))]) == value for value, row in rows)

    def _first_rows(self, facts: dict[str, Any]) -> list[Row]:
        is_missing = self.labels.is_missing
        skips = is_missing is not None and self.labels.asked.labelled
        rows = (index for index in range(len(self)) if not (skips and is_missing[index]))  # type: ignore[index]
        return [self._labelled_row(index, facts) for index in islice(rows, _ROWS_JUDGED)]

    def fingerprint(self) -> dict[str, Any]:
        return {"content": content_of(self.data), **self.marks}


class FormattedStream(_Formatted):
    def __iter__(self) -> Iterator[Row]:
        return self._labelled(self.data, {})

    def _labelled(self, rows: Iterable[Row], facts: dict[str, Any]) -> Iterator[Row]:
        for row in rows:
            if (labelled := self._row(row, facts)) is None:
                warn("Rows of the stream that have no label are being skipped.")
            else:
                yield labelled

    def __getattr__(self, name: str) -> Any:
        """Passes on the attributes that `Stream` looks for in its source."""
        if name in ("state_dict", "load_state_dict", "set_epoch", "cast_column", "_ex_iterable"):
            return getattr(self.data, name)
        raise AttributeError(name)

    def _labels(self, asked: LabelOptions) -> ColumnLabels:
        for row in self.data.take(1):
            return ColumnLabels(self.data, label_column(self._chosen(row)), asked)
        raise DataError("The stream has no rows. Check its split and filters.")

    def _first_rows(self, facts: dict[str, Any]) -> list[Row]:
        # `take` makes a stream of its own, and so leaves this one's state alone.
        if not (rows := list(islice(self._labelled(self.data.take(sys.maxsize), facts), _ROWS_JUDGED))):
            raise DataError("No row of the stream has a label. To read the rows without, set labelled=False.")
        return rows

    def fingerprint(self) -> dict[str, Any]:
        return self.marks
