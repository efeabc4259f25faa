"""From a table's stored blocks to arrays, through the column transforms."""

import copy
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaderspec._errors import DataError, suggest
from loaderspec._storage import cached
from loaderspec.datasets._tables.columns import Column, Columns, nulls_error, plain_array, to_column
from loaderspec.datasets._tables.sources import TableSource
from loaderspec.datasets._tables.transforms import Categorify, ColumnTransform, FillNull, leaf_values


class Decoder:
    """Decodes the columns `names`. `Categorify` learns whatever categories are not `given`."""

    def __init__(
        self,
        source: TableSource,
        names: Sequence[str],
        transforms: Sequence[ColumnTransform],
        given: Mapping[str, Sequence[Any]],
    ) -> None:
        self.source, self.names = source, list(names)
        self.steps: dict[str, list[ColumnTransform]] = {name: [] for name in names}
        self.categories: dict[str, list[str]] = {}
        for transform in transforms:
            self._add(transform, given)
        # The columns with no rows, which show at once whether they can be read.
        self.empty = {name: self._checked(name) for name in names}

    def __call__(self, block: int) -> Columns:
        arrays = self.source.read(block, self.names)
        try:
            return {name: to_column(name, self._transformed(name, arrays[name]), self._shape(name)) for name in arrays}
        except DataError as error:
            raise DataError(f"{self.source.locate(int(self.source.bounds[block]))} onward: {error}") from error

    def scan(self, name: str) -> Iterator[pa.Array]:
        """Any one column, block by block, after its transforms."""
        for block in range(len(self.source.bounds) - 1):
            yield self._transformed(name, self.source.read(block, [name])[name])

    def _add(self, transform: ColumnTransform, given: Mapping[str, Sequence[Any]]) -> None:
        for name in set(transform.columns or ()) - set(self.names):
            raise DataError(
                f"{type(transform).__name__} names {name!r}, which is not read. {suggest(name, self.names)}"
            )
        names = transform.columns or [name for name in self.names if transform.suits(self._no_rows(name).type)]
        if isinstance(transform, Categorify):
            if transform.columns is None and given:
                # The training data's columns: here one of them may look like numbers.
                names = [name for name in self.names if name in given and name not in self.categories]
            elif transform.columns is None:
                for name in filter(self._numbers_hint, names):
                    hint = self._numbers_hint(name)
                    warnings.warn(f"Categorify takes {name!r} as text.{hint} Name it to confirm.", stacklevel=1)
            found = {name: list(map(str, given[name])) if name in given else self._learn(name) for name in names}
            self.categories |= found
            transform = copy.copy(transform)
            transform.categories = {name: pa.array(values, pa.large_string()) for name, values in found.items()}
        for name in names:
            self.steps[name].append(transform)

    def _learn(self, name: str) -> list[str]:
        def distinct() -> list[str]:
            found: set[str] = set()
            for values in map(leaf_values, self.scan(name)):
                present = values.filter(pc.invert(values.is_null(nan_is_null=True)))
                found.update(Categorify.comparable(pc.unique(present)).to_pylist())
            return sorted(found)

        if self.steps[name] or (key := self.source.cache_key(name)) is None:
            return distinct()
        folder = cached("categories", key, lambda new: new.file("values.json").write_text(json.dumps(distinct())))
        return json.loads(folder.file("values.json").read())

    def _transformed(self, name: str, array: pa.Array | pa.ChunkedArray) -> pa.Array:
        array = plain_array(array)
        for step in self.steps.get(name, ()):
            try:
                array = step.apply(name, array)
            except pa.ArrowException as error:
                raise DataError(
                    f"{type(step).__name__} cannot take column {name!r} of {array.type}: {error}"
                ) from error
        return array

    def _no_rows(self, name: str) -> pa.Array:
        return self._transformed(name, pa.array([], self.source.schema.field(name).type))

    def _shape(self, name: str) -> tuple[int, ...] | None:
        return self.source.described[name].shape if name in self.source.described else None

    def _checked(self, name: str) -> Column:
        try:
            column = to_column(name, self._no_rows(name), self._shape(name))
            is_filled = any(isinstance(step, (FillNull, Categorify)) for step in self.steps[name])
            takes_no_nulls = isinstance(column, np.ndarray) and column.dtype.kind != "f" and not is_filled
            if takes_no_nulls and self.source.has_nulls(name):
                raise nulls_error(name)
        except DataError as error:
            raise DataError(f"{self.source.place}: {error}{self._numbers_hint(name)}") from None
        return column

    def _numbers_hint(self, name: str) -> str:
        odd = (self.source.schema.field(name).metadata or {}).get(b"odd", b"").decode()
        return odd and f" It looks like numbers, but {odd}."
