"""A table's rows as `(features, labels)`."""

import copy
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from loaderspec._errors import (
    DataError,
    calling,
    check_choice,
    listing,
    suggest,
    warn,
)
from loaderspec._formats import Column, Columns, DecodedBlocks, Ordering
from loaderspec._labels import LABEL_FIELDS
from loaderspec._records import PARQUET_SUFFIXES, PLAIN_UTF8, TextOptions, unit_of
from loaderspec._storage import File, read_json
from loaderspec.datasets._tables.categories import Categorify
from loaderspec.datasets._tables.columns import Schema, plain_array, schema_of_columns, to_columns, to_tensors
from loaderspec.datasets._tables.decoding import Decoder
from loaderspec.datasets._tables.embeddings import EmbeddingOperator
from loaderspec.datasets._tables.labels import LabelColumns
from loaderspec.datasets._tables.sources import SomeRows, TableSource, open_source
from loaderspec.datasets._tables.steps import Learned
from loaderspec.datasets._tables.transforms import (
    BatchTransform,
    ColumnTransform,
    FillNull,
    Transform,
    column_names,
    leaf_type,
    settings_of,
)
from loaderspec.specs._batch import Batch, Ragged, collate_ragged
from loaderspec.specs._contract import Dataset, Fetch, Traits, digest, seed_host
from loaderspec.specs._order import Rows

Categories = Mapping[str, Sequence[Any]] | str | os.PathLike[str] | None
Statistics = Mapping[str, Mapping[str, Any]] | str | os.PathLike[str] | None
_BY_SIZE = Ordering(None, None)


def open_table(
    path: Any,
    columns: Sequence[str] | None,
    labels: Any,
    transforms: Sequence[Any] | None,
    *,
    categories: Categories = None,
    statistics: Statistics = None,
    ordering: Ordering = _BY_SIZE,
    decimal: str | None = None,
    reading: TextOptions = PLAIN_UTF8,
    labelled: bool = True,
    missing_labels: str = "refuse",
) -> "Table":
    """Opens a table. `tabular.spec` describes the arguments."""
    check_choice("missing_labels", missing_labels, ("refuse", "skip", "keep"))
    columns, labels = (None if names is None else column_names(names) for names in (columns, labels))
    transforms = [transforms] if isinstance(transforms, Transform) or callable(transforms) else transforms
    given = Learned(_by_column("categories", categories), _by_column("statistics", statistics))
    # Categories and ids in a text file stay as they are written: 7 and 007 differ.
    text = [name for item in transforms or () if isinstance(item, Categorify) for name in item.columns or ()]
    text += [item.key for item in transforms or () if isinstance(item, EmbeddingOperator) and item.numbering]
    named = [name for item in transforms or () if isinstance(item, ColumnTransform) for name in item.columns or ()]
    hints = list(dict.fromkeys([*(columns or ()), *(labels or ()), *text, *named]))
    hints = hints if labelled else [name for name in hints if name not in (labels or ())]
    text += given.categories
    source = open_source(path, hints, text, decimal, reading, ordering.order, are_chosen=columns is not None)
    return Table(
        source, columns, labels, transforms or (), given, ordering, labelled=labelled, missing_labels=missing_labels
    )


def _by_column(name: str, given: Categories | Statistics) -> Mapping[str, Any]:
    found = read_json(File(given)) if isinstance(given, (str, os.PathLike)) else given or {}
    inner = Mapping if name == "statistics" else Collection
    if not isinstance(found, Mapping) or not all(isinstance(item, inner) for item in found.values()):
        raise DataError(f"{name} must be a mapping by column, not {found!r:.60}. Give the training dataset's {name}.")
    return {str(column): item for column, item in found.items()}


class Table(Dataset):
    """The rows of a `TableSource`, transformed. An epoch is `passes` passes over them, as for Merlin's `epochs`."""

    collate_fn = staticmethod(collate_ragged)

    def __init__(
        self,
        source: TableSource,
        columns: Sequence[str] | None,
        labels: Sequence[str] | None,
        transforms: Sequence[Any],
        given: Learned,
        ordering: Ordering,
        passes: int = 1,
        labelled: bool = True,
        missing_labels: str = "refuse",
    ) -> None:
        self.labelled, self.missing_labels = labelled, missing_labels
        self.transforms, self.passes, self.given_ordering = list(transforms), passes, ordering
        unread = [] if labelled else list(_targets(source) if labels is None else labels)
        self.label_columns = [] if not labelled else _tagged_labels(source) if labels is None else list(labels)
        self.names = _checked_names(source, columns, self.label_columns, unread)
        for item in transforms:
            if not (isinstance(item, (ColumnTransform, BatchTransform)) or callable(item)):
                raise TypeError(f"A transform is one of tabular's or a function of the features, not {item!r}.")
        self.batch_steps = [item for item in transforms if not isinstance(item, ColumnTransform)]
        filled = [name for item in transforms if isinstance(item, FillNull) for name in item.columns or ()]
        required = [] if missing_labels == "keep" else self.label_columns
        targets = LabelColumns(self.label_columns, unread, required, filled)
        if missing_labels == "skip":
            source = targets.rows_with_labels(source)
        else:
            targets.check_at_once(source)
        self.source = source
        self.decoder = Decoder(source, self.names, _column_steps(self.transforms), given, targets)
        self.categories = self.decoder.categories
        ranges_of = partial(source.ranges, columns=self.names) if source.is_fetched else None
        self.reader = DecodedBlocks(source.bounds, self.decoder, ranges_of, ordering, source.bytes_of(self.names))
        self.options = {"labels": self.label_columns, "transforms": list(map(settings_of, transforms))}

    def like(self, source: TableSource | None = None, columns: Sequence[str] | None = None, **changes: Any) -> "Table":
        """Returns this table with some arguments changed. It keeps its schema file, labels and what it has learned."""
        source, columns = copy.copy(source or self.source), self.names if columns is None else columns
        source.described = self.source.described
        labels = [name for name in self.label_columns if name in columns] or self.decoder.labels.unread
        categories = {name: item for name, item in self.categories.items() if name in columns}
        statistics = {name: item for name, item in self.decoder.statistics.items() if name in columns}
        kept: dict[str, Any] = {"transforms": self.transforms, "ordering": self.given_ordering, "passes": self.passes}
        kept |= {"labelled": self.labelled, "missing_labels": self.missing_labels}
        return Table(source, columns, labels, given=Learned(categories, statistics), **kept | changes)

    def learn(self, indices: np.ndarray) -> dict[str, Any]:
        decoder, given = self.decoder, self.decoder.given
        is_lacking = {
            "categories": decoder.categories.keys() - given.categories.keys(),
            "statistics": decoder.statistics and not given.statistics,
        }
        if not len(indices) or not any(is_lacking.values()):
            return {}
        return {
            option: found for option, found in _by_option(decoder.learned_from(indices)).items() if is_lacking[option]
        }

    def stored_files(self) -> Sequence[File]:
        return self.source.originals

    def begin_pass(self) -> None:
        """Refuses a Parquet file that has changed, although its rows may all be in memory."""
        for file in () if self.reader.ordering.is_by_blocks else self.stored_files():
            if file.suffix in PARQUET_SUFFIXES:
                file.check_unchanged()

    def stored_rows(self, indices: np.ndarray) -> np.ndarray:
        return self.source.kept[indices] if isinstance(self.source, SomeRows) else indices

    def __len__(self) -> int:
        return int(self.source.bounds[-1])

    @property
    def runs_user_code(self) -> bool:
        return not all(isinstance(step, BatchTransform) for step in self.batch_steps)

    def read(self, rows: Rows) -> Batch:
        features = self.reader.gather(rows)
        labels = self._labels_from(features)
        for step in self.batch_steps:
            features = step.apply(features) if isinstance(step, BatchTransform) else _call(step, features, rows)
        return to_tensors(features), labels

    def read_runs(self, starts: np.ndarray, length: int) -> Batch | None:
        if self.batch_steps or (features := self.reader.runs(starts, length)) is None:
            return None
        labels = self._labels_from(features)
        return to_tensors(features), labels

    def _labels_from(self, columns: Columns) -> Any:
        labels = to_tensors({name: _own(columns.pop(name)) for name in self.label_columns})
        return next(iter(labels.values())) if len(labels) == 1 else labels or None

    def file_bounds(self) -> np.ndarray | None:
        return self.source.file_bounds()

    @property
    def is_fetched(self) -> bool:
        return self.source.is_fetched

    def fetches(self, indices: np.ndarray) -> Iterable[Fetch]:
        return self.reader.fetches(indices)

    @property
    def traits(self) -> Traits:
        return Traits(
            learned=_by_option(Learned(self.categories, self.decoder.statistics)),
            meanings=self.decoder.meanings,
            model_options=self.model_options,
            stored_schema=self.stored_schema,
            batch_schema=self._batch_schema,
            label_columns=self.label_columns,
            plan=lambda: replace(self.reader.plan(), epoch_rows=None if self.passes == 1 else self.passes * len(self)),
            values_of=self._values_of,
            stored_values_of=self._stored_values_of,
        )

    def stored_schema(self) -> Schema:
        return schema_of_columns(self.decoder.empty)

    def _batch_schema(self, batch: Batch) -> Schema:
        features, labels = batch
        labels = labels if isinstance(labels, dict) else dict(zip(self.label_columns, [labels]))
        return schema_of_columns(to_columns(features | labels))

    def _values_of(self, name: str) -> np.ndarray | None:
        """Returns a whole column, even one that batches leave out, such as an id to group by."""
        stored = self.source.schema
        if name in (*LABEL_FIELDS, "1") and len(self.label_columns) == 1 and name not in self.names:
            [label] = self.label_columns
            if name in stored.names:
                remedy = f"Say {label!r}, or list {name!r} in columns."
                raise DataError(f"{name!r} could be the labels or the column of that name. {remedy}")
            name = label
        if name not in stored.names and "." not in name and not self.batch_steps:
            raise DataError(f"{self.source.place} has no column {name!r}. {suggest(name, stored.names)}")
        if stored.names.count(name) != 1 or pa.types.is_nested(stored.field(name).type):
            return None
        self.source.check([name], chosen=True)
        return self.decoder.values_of(name)

    def _stored_values_of(self, name: str) -> np.ndarray | None:
        stored = self.source.schema
        if stored.names.count(name) != 1 or pa.types.is_nested(stored.field(name).type):
            return self._values_of(name)
        self.source.check([name], chosen=True)
        blocks = (plain_array(self.source.read(block, [name])[name]) for block in range(len(self.source.bounds) - 1))
        return np.concatenate([block.to_numpy(zero_copy_only=False) for block in blocks])

    def model_options(self) -> dict[str, Any]:
        sizes = {name: found.cardinality for name, found in self.source.described.items() if found.cardinality}
        sizes |= self.decoder.id_counts
        features = to_columns(self.read(Rows.keyed_by_index(np.zeros(1, np.int64)))[0])
        dense = {name: column for name, column in features.items() if not isinstance(column, Ragged)}
        classes = [len(self.categories[name]) for name in self.decoder.classes]
        return {
            **({"num_classes": classes[0]} if len(classes) == len(self.label_columns) == 1 else {}),
            "cardinalities": {name: sizes[name] for name in features if name in sizes},
            "continuous": {name: int(column.size) for name, column in dense.items() if name not in sizes},
        }

    def fingerprint(self) -> dict[str, Any]:
        decoder, schema, units = self.decoder, self.source.schema, self.decoder.time_units
        statistics = {name: {key: own[key] for key in own if key != "unit"} for name, own in decoder.statistics.items()}
        stored_units = {name: unit_of(leaf_type(schema.field(name).type)) for name in units}
        if_any = {
            "statistics": statistics and digest(statistics),
            "times counted in": {name: unit for name, unit in units.items() if unit != stored_units[name]},
            "classes from 0": decoder.classes,
        }
        return {
            "content": self.source.fingerprint(),
            "columns": listing(self.names, 1000),
            "categories": digest(str(self.categories)),
            **{key: value for key, value in if_any.items() if value},
        }

    def locate(self, index: int) -> str:
        return self.source.locate(index)


def _own(labels: Column) -> Column:
    """Copies labels out of the array that a batch's columns share, or collecting them would keep all of it alive."""
    return labels.copy() if isinstance(labels, np.ndarray) else labels


def _by_option(learned: Learned) -> dict[str, Any]:
    """Returns what was learned as the spec's options, sorted by column so that two tables agree on the order."""
    categories, statistics = (dict(sorted(by_column.items())) for by_column in learned)
    return {"categories": categories or None, **({"statistics": statistics} if statistics else {})}


def _column_steps(transforms: list[Any]) -> list[ColumnTransform]:
    """Returns the column transforms. Embeddings' text ids are numbered first, so that no other step takes them."""
    steps = [item for item in transforms if isinstance(item, ColumnTransform)]
    numberings: list[ColumnTransform] = []
    for at, lookup in enumerate(transforms):
        if not isinstance(lookup, EmbeddingOperator):
            continue
        if lookup.numbering is not None:
            others = [*steps, *numberings]
            if any(lookup.key in (step.columns or ()) for step in others):
                raise DataError(
                    f"EmbeddingOperator makes row numbers of the text in {lookup.key!r}, so no other transform can "
                    "take that column. Give each a copy of it."
                )
            numberings.append(lookup.numbering)
        elif any(isinstance(item, Categorify) and lookup.key in (item.columns or ()) for item in transforms[at:]):
            raise DataError(
                f"Categorify runs first wherever it is listed, so EmbeddingOperator would look up its ids for "
                f"{lookup.key!r}, not the stored ones. If that is meant, list it first."
            )
    return [*numberings, *steps]


def _targets(source: TableSource) -> list[str]:
    return [name for name, found in source.described.items() if "target" in found.tags]


def _tagged_labels(source: TableSource) -> list[str]:
    """Returns the schema file's labels, or none if the table lacks them all, as a test set may."""
    tagged = _targets(source)
    if tagged and not set(tagged) & set(source.schema.names):
        warn(f"{source.place} lacks the schema's labels ({listing(tagged)}), so it gives none.")
        return []
    return tagged


def _checked_names(
    source: TableSource, columns: Sequence[str] | None, labels: Sequence[str], unread: Sequence[str]
) -> list[str]:
    stored = source.schema.names
    described = [name for name, found in source.described.items() if name in stored or "target" not in found.tags]
    default = described or [name for name in stored if not name.startswith("__index_level_")]
    names = [
        name for name in dict.fromkeys([*(default if columns is None else columns), *labels]) if name not in unread
    ]
    for name in names:
        if name not in stored:
            raise DataError(f"{source.place} has no column {name!r}. {suggest(name, stored)}")
        if stored.count(name) > 1:
            raise DataError(f"{source.place} repeats {name!r}.")
    if not names or not source.bounds[-1]:
        raise DataError(f"{source.place} has {source.bounds[-1]} rows and {len(names)} columns to read. Check it.")
    source.check(names, chosen=columns is not None or bool(source.described))
    return names


def _call(function: Callable[[Any], Any], features: Columns, rows: Rows) -> Columns:
    seed_host(int(rows.keys[0]), function)
    tensors = to_tensors(features)
    with calling(f"The transform {getattr(function, '__name__', type(function).__name__)}"):
        result = function(tensors)
    if not isinstance(result, Mapping):
        raise DataError(f"The transform {function!r} returned {type(result).__name__}. Return the dict of features.")
    return to_columns(result)
