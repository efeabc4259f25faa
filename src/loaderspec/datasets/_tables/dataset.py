"""A table's rows as `(features, labels)`."""

import copy
import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaderspec._errors import DataError, check_count, listing, suggest
from loaderspec._formats.arrays import group_by
from loaderspec._storage.cache import cached
from loaderspec._storage.finding import cache_key
from loaderspec._storage.memo import Memo
from loaderspec._storage.text import read_json
from loaderspec.datasets._tables.batches import Schema, collate_rows, schema_of_columns, to_columns, to_tensors
from loaderspec.datasets._tables.columns import Column, Lists, joined, nulls_error, plain_array, take, to_column
from loaderspec.datasets._tables.merlin_schema import Described
from loaderspec.datasets._tables.sources import open_table
from loaderspec.datasets._tables.transforms import (
    FIRST_ID,
    BatchTransform,
    Categorify,
    ColumnTransform,
    FillNull,
    leaf_values,
)
from loaderspec.datasets._tables.window import Lazy, PieceRows, WindowOrder
from loaderspec.specs._batch.trees import ragged_pairs, row_of, slice_rows
from loaderspec.specs._contract.dataset import BatchDataset
from loaderspec.specs._contract.fingerprint import digest
from loaderspec.specs._contract.seeding import seed_host
from loaderspec.specs._order.base import Order, OrderRequest, ResizedOrder, Rows
from loaderspec.specs._order.hashing import draw

WINDOW = 16
Categories = Mapping[str, Sequence[Any]] | str | os.PathLike[str] | None


class Table(BatchDataset):
    collate_fn = staticmethod(collate_rows)
    # Merlin's `epochs`: passes that are joined into one.
    passes = 1

    def __init__(self, table: Any, columns: Sequence[str] | None, labels: Sequence[str] | None, window: int) -> None:
        self.table, self.window = table, window
        self.described: dict[str, Described] = table.described or {}
        stored = table.schema.names
        tagged = [name for name, found in self.described.items() if "target" in found.tags]
        self.label_names = list(tagged if labels is None else labels)
        default = list(self.described) or [name for name in stored if not name.startswith("__index_level_")]
        self.names = list(dict.fromkeys([*(default if columns is None else columns), *self.label_names]))
        for name in self.names:
            if stored.count(name) != 1:
                problem = (
                    f"has no column {name!r}. {suggest(name, stored)}" if name not in stored else f"repeats {name!r}."
                )
                raise DataError(f"{table.place} {problem}")
        if not self.names or not len(self):
            raise DataError(f"{table.place} has {len(self)} rows and {len(self.names)} columns to read. Check it.")
        table.check(self.names, chosen=columns is not None or bool(self.described))
        self.blocks = Memo(4)

    def __len__(self) -> int:
        return int(self.table.bounds[-1])

    def use_transforms(self, transforms: Sequence[Any], given: Mapping[str, Sequence[Any]] | None) -> None:
        if wrong := [
            item for item in transforms if not (isinstance(item, (ColumnTransform, BatchTransform)) or callable(item))
        ]:
            raise TypeError(f"A transform is one of tabular's or a function of the features, not {wrong[0]!r}.")
        self.transforms = list(transforms)
        self.steps: dict[str, list[ColumnTransform]] = {name: [] for name in self.names}
        self.categories: dict[str, list[str]] = {}
        for transform in (copy.copy(item) for item in transforms if isinstance(item, ColumnTransform)):
            for name in set(transform.columns or ()) - set(self.names):
                raise DataError(
                    f"{type(transform).__name__} names {name!r}, which is not read. {suggest(name, self.names)}"
                )
            names = transform.columns or [name for name in self.names if transform.suits(self._empty(name).type)]
            if isinstance(transform, Categorify):
                if given and transform.columns is None:
                    # The training data's columns: here one of them may look like numbers.
                    names = [name for name in self.names if name in given and name not in self.categories]
                for name in names if not given and transform.columns is None else ():
                    if hint := self._numbers_hint(name):
                        warnings.warn(f"Categorify takes {name!r} as text.{hint} Name it to confirm.", stacklevel=4)
                found = {
                    name: list(map(str, given[name])) if given and name in given else self._learn(name)
                    for name in names
                }
                transform.categories = {name: pa.array(values, pa.large_string()) for name, values in found.items()}
                self.categories |= found
            for name in names:
                self.steps[name].append(transform)
        self.batch_steps = [item for item in transforms if not isinstance(item, ColumnTransform)]
        self.learned = {"categories": self.categories or None}
        self.empty = {name: self._checked(name) for name in self.names}

    def like(self, table: Any, names: Sequence[str], transforms: Sequence[Any]) -> "Table":
        """Other rows, columns or transforms, with this table's schema file, categories and labels."""
        table = copy.copy(table)
        table.described = self.described
        other = Table(table, names, [name for name in self.label_names if name in names], self.window)
        other.use_transforms(transforms, self.categories)
        other.passes = self.passes
        return other

    def _transformed(self, name: str, array: Any) -> Any:
        array = plain_array(array)
        for step in self.steps[name]:
            try:
                array = step.apply(name, array)
            except pa.ArrowException as error:
                raise DataError(
                    f"{type(step).__name__} cannot take column {name!r} of {array.type}: {error}"
                ) from error
        return array

    def _empty(self, name: str) -> Any:
        return self._transformed(name, pa.array([], self.table.schema.field(name).type))

    def _shape(self, name: str) -> tuple[int, ...] | None:
        return self.described[name].shape if name in self.described else None

    def _checked(self, name: str) -> Column:
        """The column with no rows, which shows at once whether it can be read."""
        try:
            column = to_column(name, self._empty(name), self._shape(name))
            is_filled = any(isinstance(step, (FillNull, Categorify)) for step in self.steps[name])
            if (
                isinstance(column, np.ndarray)
                and column.dtype.kind != "f"
                and not is_filled
                and self.table.has_nulls(name)
            ):
                raise nulls_error(name)
        except DataError as error:
            raise DataError(f"{self.table.place}: {error}{self._numbers_hint(name)}") from None
        return column

    def _numbers_hint(self, name: str) -> str:
        odd = (self.table.schema.field(name).metadata or {}).get(b"odd", b"").decode()
        return odd and f" It looks like numbers, but {odd}."

    def _learn(self, name: str) -> list[str]:
        def scan() -> list[str]:
            found: set[str] = set()
            for block in range(len(self.table.bounds) - 1):
                values = leaf_values(self._transformed(name, self.table.read(block, [name])[name]))
                distinct = pc.unique(values.filter(pc.invert(values.is_null(nan_is_null=True))))
                found.update(Categorify.comparable(distinct).to_pylist())
            return sorted(found)

        if not hasattr(self.table, "files") or self.steps[name] or name in self.table.partitions:
            return scan()

        def build(folder: Path) -> None:
            (folder / "values.json").write_text(json.dumps(scan()))

        folder = cached("categories", [cache_key(self.table.files), name], build)
        return json.loads((folder / "values.json").read_text())

    def decode_block(self, block: int) -> dict[str, Column]:
        arrays = self.table.read(block, self.names)
        try:
            return {name: to_column(name, self._transformed(name, arrays[name]), self._shape(name)) for name in arrays}
        except DataError as error:
            raise DataError(f"{self.table.locate(int(self.table.bounds[block]))} onward: {error}") from error

    def make_order(self, request: OrderRequest) -> Order:
        order = Order(len(self), request)
        if request.shuffle and len(self.table.bounds) > 2:
            order = WindowOrder(self.table.bounds, self.window, request, self.decode_block)
            # For reads by index, as a mixture or a worker makes them.
            self.blocks.capacity = 2 * self.window + 2
        return order if self.passes == 1 else ResizedOrder(order, self.passes * len(self))

    def _block(self, block: int) -> Lazy:
        return self.blocks.get(block, lambda: Lazy(partial(self.decode_block, block)))

    def _gather(self, rows: Rows) -> dict[str, Column]:
        if isinstance(rows, PieceRows) and "indices" not in vars(rows):
            for piece in [piece for piece, _, _ in rows.stretches[1:]] + rows.upcoming:
                piece.start()
            stretches = [(piece.get(), start, stop) for piece, start, stop in rows.stretches]
            return {name: joined([(piece[name], a, b) for piece, a, b in stretches]) for name in self.names}
        bounds, indices = self.table.bounds, rows.indices
        groups = group_by(bounds.searchsorted(indices, "right") - 1)
        if len(indices) > 1 and (np.diff(indices) == 1).all():
            if groups[-1][0] + 2 < len(bounds):
                self._block(groups[-1][0] + 1).start()
            spans = [(self._block(at).get(), *(indices[slots[[0, -1]]] - bounds[at] + [0, 1])) for at, slots in groups]
            return {name: joined([(block[name], a, b) for block, a, b in spans]) for name in self.names}
        parts = []
        for at, slots in groups:
            block, within = self._block(at).get(), indices[slots] - bounds[at]
            parts.append(({name: take(column, within) for name, column in block.items()}, len(slots)))
        if len(parts) == 1:
            return parts[0][0]
        order = np.concatenate([slots for _, slots in groups]).argsort()
        return {name: take(joined([(part[name], 0, size) for part, size in parts]), order) for name in self.names}

    @property
    def runs_user_code(self) -> bool:
        return not all(isinstance(step, BatchTransform) for step in self.batch_steps)

    is_random = runs_user_code  # type: ignore[assignment]

    def read(self, rows: Rows) -> tuple[dict[str, Any], Any]:
        features = self._gather(rows)
        labels = to_tensors({name: features.pop(name) for name in self.label_names})
        for step in self.batch_steps:
            features = step.apply(features) if isinstance(step, BatchTransform) else _call(step, features, rows)
        return to_tensors(features), next(iter(labels.values())) if len(labels) == 1 else labels or None

    def samples(self, rows: Rows) -> list[Any]:
        def sample(part: Any) -> Any:
            if not isinstance(part, dict):
                return row_of(part, 0)
            return {
                key: value if key.endswith("__values") else value[0]
                for key, value in part.items()
                if key not in ragged_pairs(part)
            }

        batch = self.read(rows)
        return [tuple(map(sample, slice_rows(batch, at, at + 1, len(rows)))) for at in range(len(rows))]

    def stored_schema(self) -> Schema:
        return schema_of_columns(self.empty)

    def batch_schema(self, batch: Any) -> Schema:
        features, labels = batch
        return schema_of_columns(
            to_columns(features | (labels if isinstance(labels, dict) else dict(zip(self.label_names, [labels]))))
        )

    def tagged(self, tag: str) -> list[str]:
        return [name for name in self.names if name in self.described and tag in self.described[name].tags]

    def fingerprint(self) -> dict[str, Any]:
        return {
            "content": self.table.content(),
            "columns": listing(self.names, 1000),
            "categories": digest(str(self.categories)),
        }

    def locate(self, index: int) -> str:
        return self.table.locate(index)

    def model_options(self) -> dict[str, Any]:
        sizes = {name: found.cardinality for name, found in self.described.items() if found.cardinality}
        sizes |= {name: FIRST_ID + len(values) for name, values in self.categories.items()}
        first = np.zeros(1, np.int64)
        features = to_columns(self.read(Rows(first, first, 0))[0])
        dense = {
            name: column for name, column in features.items() if name not in sizes and not isinstance(column, Lists)
        }
        return {
            "cardinalities": {name: sizes[name] for name in features if name in sizes},
            "continuous": {name: int(column.size) for name, column in dense.items()},
        }


def _call(function: Callable[[Any], Any], features: dict[str, Column], rows: Rows) -> dict[str, Column]:
    seed_host(int(draw(rows.epoch_key, rows.positions[:1])[0]))
    result = function(to_tensors(features))
    if not isinstance(result, Mapping):
        raise DataError(f"The transform {function!r} returned {type(result).__name__}. Return the dict of features.")
    return to_columns(result)


def open_dataset(
    path: Any,
    columns: Sequence[str] | None,
    labels: str | Sequence[str] | None,
    transforms: Sequence[Any] | None,
    categories: Categories = None,
    window: int = WINDOW,
    decimal: str | None = None,
    encoding: str = "utf-8",
) -> Table:
    columns, labels = ([names] if isinstance(names, str) else names for names in (columns, labels))
    # Categories in a text file stay as they are written: 7 and 007 differ.
    text = [name for item in transforms or () if isinstance(item, Categorify) for name in item.columns or ()]
    given = read_json(Path(categories)) if isinstance(categories, (str, os.PathLike)) else categories
    hints = list(dict.fromkeys([*(columns or ()), *(labels or ()), *text]))
    table = open_table(path, hints, [*text, *(given or ())], decimal, encoding)
    dataset = Table(table, columns, labels, check_count("window", window))
    dataset.use_transforms(transforms or (), given)
    return dataset
