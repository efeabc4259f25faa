"""A table's rows as `(features, labels)`."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from loaderspec._errors import DataError, check_count, listing, suggest
from loaderspec._storage import File, read_json
from loaderspec.datasets._labels import LABEL_FIELDS
from loaderspec.datasets._tables.batches import Schema, schema_of_columns, to_columns, to_tensors
from loaderspec.datasets._tables.columns import Columns
from loaderspec.datasets._tables.decoding import Decoder
from loaderspec.datasets._tables.sources import TableSource, open_source
from loaderspec.datasets._tables.transforms import FIRST_ID, BatchTransform, Categorify, ColumnTransform, settings_of
from loaderspec.datasets._tables.window import Window
from loaderspec.specs._batch import Batch, Ragged, collate_ragged
from loaderspec.specs._contract import BatchDataset, Traits, digest, seed_host
from loaderspec.specs._order import Blocks, Plan, Rows

WINDOW = 16
Categories = Mapping[str, Sequence[Any]] | str | os.PathLike[str] | None


def open_table(
    path: Any,
    columns: Sequence[str] | None,
    labels: str | Sequence[str] | None,
    transforms: Sequence[Any] | None,
    categories: Categories = None,
    window: int = WINDOW,
    decimal: str | None = None,
    encoding: str = "utf-8",
) -> "Table":
    columns, labels = ([names] if isinstance(names, str) else names for names in (columns, labels))
    # Categories in a text file stay as they are written: 7 and 007 differ.
    text = [name for item in transforms or () if isinstance(item, Categorify) for name in item.columns or ()]
    given = read_json(File(categories)) if isinstance(categories, (str, os.PathLike)) else categories
    hints = list(dict.fromkeys([*(columns or ()), *(labels or ()), *text]))
    source = open_source(path, hints, [*text, *(given or ())], decimal, encoding)
    return Table(source, columns, labels, transforms or (), given or {}, check_count("window", window))


class Table(BatchDataset):
    """An epoch is `passes` passes over the rows, as for Merlin's `epochs`."""

    collate_fn = staticmethod(collate_ragged)

    def __init__(
        self,
        source: TableSource,
        columns: Sequence[str] | None,
        labels: Sequence[str] | None,
        transforms: Sequence[Any],
        categories: Mapping[str, Sequence[Any]],
        window: int,
        passes: int = 1,
    ) -> None:
        self.source, self.transforms, self.passes = source, list(transforms), passes
        tagged = [name for name, found in source.described.items() if "target" in found.tags]
        self.label_columns = list(tagged if labels is None else labels)
        self.names = _checked_names(source, columns, self.label_columns)
        for item in transforms:
            if not (isinstance(item, (ColumnTransform, BatchTransform)) or callable(item)):
                raise TypeError(f"A transform is one of tabular's or a function of the features, not {item!r}.")
        self.batch_steps = [item for item in transforms if not isinstance(item, ColumnTransform)]
        column_steps = [item for item in transforms if isinstance(item, ColumnTransform)]
        self.decoder = Decoder(source, self.names, column_steps, categories)
        self.categories, self.window = self.decoder.categories, Window(source.bounds, self.decoder, window)
        self.options = {"labels": self.label_columns, "transforms": list(map(settings_of, transforms))}

    def like(self, source: TableSource | None = None, columns: Sequence[str] | None = None, **changes: Any) -> "Table":
        """This table with other arguments, but its own schema file, categories and labels."""
        source, columns = copy.copy(source or self.source), self.names if columns is None else columns
        source.described = self.source.described
        labels = [name for name in self.label_columns if name in columns]
        kept = {"transforms": self.transforms, "window": self.window.size, "passes": self.passes}
        return Table(source, columns, labels, categories=self.categories, **{**kept, **changes})

    def __len__(self) -> int:
        return int(self.source.bounds[-1])

    @property
    def runs_user_code(self) -> bool:
        return not all(isinstance(step, BatchTransform) for step in self.batch_steps)

    def read(self, rows: Rows) -> Batch:
        features = self.window.gather(rows)
        labels = to_tensors({name: features.pop(name) for name in self.label_columns})
        for step in self.batch_steps:
            features = step.apply(features) if isinstance(step, BatchTransform) else _call(step, features, rows)
        return to_tensors(features), next(iter(labels.values())) if len(labels) == 1 else labels or None

    @property
    def traits(self) -> Traits:
        blocks = Blocks(self.source.bounds, self.window.size)
        return Traits(
            learned={"categories": self.categories or None},
            model_options=self.model_options,
            stored_schema=self.stored_schema,
            batch_schema=self._batch_schema,
            label_columns=self.label_columns,
            plan=lambda: Plan(
                len(self), blocks=blocks, epoch_rows=None if self.passes == 1 else self.passes * len(self)
            ),
            values_of=self._values_of,
        )

    def stored_schema(self) -> Schema:
        return schema_of_columns(self.decoder.empty)

    def _batch_schema(self, batch: Batch) -> Schema:
        features, labels = batch
        labels = labels if isinstance(labels, dict) else dict(zip(self.label_columns, [labels]))
        return schema_of_columns(to_columns(features | labels))

    def _values_of(self, name: str) -> np.ndarray | None:
        """Also of a column that batches leave out, such as an id to group by."""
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
        return np.concatenate([array.to_numpy(zero_copy_only=False) for array in self.decoder.scan(name)])

    def model_options(self) -> dict[str, Any]:
        sizes = {name: found.cardinality for name, found in self.source.described.items() if found.cardinality}
        sizes |= {name: FIRST_ID + len(values) for name, values in self.categories.items()}
        features = to_columns(self.read(Rows.keyed_by_index(np.zeros(1, np.int64)))[0])
        dense = {name: column for name, column in features.items() if not isinstance(column, Ragged)}
        return {
            "cardinalities": {name: sizes[name] for name in features if name in sizes},
            "continuous": {name: int(column.size) for name, column in dense.items() if name not in sizes},
        }

    def fingerprint(self) -> dict[str, Any]:
        return {
            "content": self.source.fingerprint(),
            "columns": listing(self.names, 1000),
            "categories": digest(str(self.categories)),
        }

    def locate(self, index: int) -> str:
        return self.source.locate(index)


def _checked_names(source: TableSource, columns: Sequence[str] | None, labels: Sequence[str]) -> list[str]:
    stored = source.schema.names
    default = list(source.described) or [name for name in stored if not name.startswith("__index_level_")]
    names = list(dict.fromkeys([*(default if columns is None else columns), *labels]))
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
    seed_host(int(rows.keys[0]))
    result = function(to_tensors(features))
    if not isinstance(result, Mapping):
        raise DataError(f"The transform {function!r} returned {type(result).__name__}. Return the dict of features.")
    return to_columns(result)
