"""From a table's stored blocks to arrays, through the column transforms."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from loaderspec._errors import DataError, NotTheRowsFaultError, listing, refuse_idle_options, suggest, warn
from loaderspec._storage import cached
from loaderspec.datasets._tables.columns import Column, Columns, nulls_error, plain_array, to_column
from loaderspec.datasets._tables.fitted import UNKNOWN_ID, Categorify, Fitted, Numbering
from loaderspec.datasets._tables.sources import TableSource
from loaderspec.datasets._tables.transforms import ColumnTransform, leaf_values, settings_of

_FEWEST_JUDGED, _VALUES_JUDGED = 16, 1024


class Learned(NamedTuple):
    """By column: its categories, and what each other fitted transform has learned, by that transform's name."""

    categories: Mapping[str, Sequence[Any]]
    statistics: Mapping[str, Mapping[str, Any]]


class _Step(NamedTuple):
    transform: ColumnTransform
    # For a fitted transform, what it has made of the column's data.
    applied: ColumnTransform
    learned: Any = None


class Decoder:
    """Decodes the columns `names`. Fitted transforms learn whatever is not `given`, and pass over `unread`."""

    def __init__(
        self,
        source: TableSource,
        names: Sequence[str],
        transforms: Sequence[ColumnTransform],
        given: Learned,
        unread: Sequence[str] = (),
    ) -> None:
        self.source, self.names, self._unread = source, list(names), unread
        self._steps: dict[str, list[_Step]] = {name: [] for name in names}
        self.categories: dict[str, list[str]] = {}
        self.statistics: dict[str, dict[str, Any]] = {}
        for transform in transforms:
            for name in self._columns_of(transform, given):
                is_fitted = isinstance(transform, Fitted)
                self._steps[name].append(
                    self._fit(transform, name, given) if is_fitted else _Step(transform, transform)
                )
        refuse_idle_options("without a Categorify transform", categories=given.categories and not self.categories)
        refuse_idle_options("without Normalize or Bucketize", statistics=given.statistics and not self.statistics)
        self._warn_of_other_transforms(given)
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

    def transforms_of(self, name: str) -> list[ColumnTransform]:
        return [step.transform for step in self._steps[name]]

    @property
    def id_counts(self) -> dict[str, int]:
        """For each column that a transform numbers."""
        steps = ((name, step.applied) for name, own in self._steps.items() for step in own)
        return {name: step.size for name, step in steps if isinstance(step, Numbering)}

    def _columns_of(self, transform: ColumnTransform, given: Learned) -> list[str]:
        kind = type(transform).__name__
        for name in set(transform.columns or ()) - {*self.names, *self._unread}:
            raise DataError(f"{kind} names {name!r}, which is not read. {suggest(name, self.names)}")
        if transform.columns:
            return [name for name in transform.columns if name not in self._unread]
        if isinstance(transform, Categorify) and given.categories:
            # The training data's columns: here one of them may look like numbers.
            return [name for name in self.names if name in given.categories and name not in self.categories]
        if not (names := [name for name in self.names if transform.suits(self._no_rows(name).type)]):
            warn(f"{kind} suits no column of {self.source.place}, so it does nothing. Name some.")
        for name in filter(self._numbers_hint, names if isinstance(transform, Categorify) else ()):
            hint = self._numbers_hint(name)
            warn(f"Categorify takes {name!r} as text.{hint} Name it to confirm.")
        return names

    def _fit(self, transform: Any, name: str, given: Learned) -> _Step:
        fit = self._fit_categories if isinstance(transform, Categorify) else self._fit_statistics
        return fit(transform, name, given)

    def _fit_categories(self, transform: Categorify, name: str, given: Learned) -> _Step:
        is_given = name in given.categories
        learned = list(map(str, given.categories[name])) if is_given else self._learn(transform, name)
        self.categories[name], step = learned, _Step(transform, transform.step(learned), learned)
        if is_given:
            self._warn_if_all_are_unseen(name, step)
        elif transform.freq_threshold and not learned:
            warn(f"No category of {name!r} occurs {transform.freq_threshold} times. Lower freq_threshold.")
        return step

    def _warn_if_all_are_unseen(self, name: str, step: _Step) -> None:
        values = leaf_values(next(self.scan(name)))[:_VALUES_JUDGED].drop_null()
        if (
            len(values) >= _FEWEST_JUDGED
            and step.learned
            and step.applied.apply(name, values).unique().to_pylist() == [UNKNOWN_ID]
        ):
            warn(
                f"{self.source.place}: none of the first {len(values)} values of {name!r}, such as "
                f"{values[0].as_py()!r}, is among its categories, such as {step.learned[0]!r}. Check that the training "
                "data spells them alike."
            )

    def _fit_statistics(self, transform: Fitted, name: str, given: Learned) -> _Step:
        kind, own = type(transform).__name__, self.statistics.setdefault(name, {})
        if kind in own:
            raise DataError(f"Two {kind} transforms name {name!r}. Leave one out.")
        own[kind] = None if given.statistics else self._learn(transform, name)
        if earlier := [type(step.transform).__name__ for step in self._steps[name] if step.transform.changes_scale]:
            own[f"{kind} after"] = earlier
        try:
            own[kind] = given.statistics[name][kind] if given.statistics else own[kind]
            step = _Step(transform, transform.step(own[kind]), own[kind])
        except (KeyError, TypeError, ValueError) as error:
            raise DataError(
                f"statistics has nothing that {kind} could use for {name!r}. Give those of training data that had the "
                "same transforms."
            ) from error
        if isinstance(stated := getattr(transform, "buckets", None), list) and stated != list(own[kind]):
            raise DataError(f"{name!r} has the boundaries {stated} here, but {own[kind]} in statistics. Give the same.")
        return step

    def _warn_of_other_transforms(self, given: Learned) -> None:
        for name in self.names:
            theirs, own = given.statistics.get(name), self.statistics.get(name, {})
            if self.statistics and theirs and _chain(theirs) != _chain(own):
                warn(
                    f"The training data's {name!r} went through {_chain(theirs)}, and this goes through "
                    f"{_chain(own)}. Give both the same transforms."
                )

    def _learn(self, transform: Fitted, name: str) -> Any:
        def learn() -> Any:
            try:
                return transform.learn(name, map(leaf_values, self.scan(name)), int(self.source.bounds[-1]))
            except (NotTheRowsFaultError, MemoryError):
                raise
            except (DataError, pa.ArrowException) as error:
                cause = f"{type(transform).__name__} cannot learn from column {name!r}: {error}"
                raise DataError(f"{self.source.place}: {cause}{self._numbers_hint(name)}") from error

        steps = [*self._steps[name], _Step(transform, transform)]
        if (column := self.source.cache_key(name)) is None:
            return learn()
        key = [column, [(settings_of(step.transform), step.learned) for step in steps]]
        folder = cached("fitted", key, lambda new: new.file("learned.json").write_text(json.dumps(learn())))
        return json.loads(folder.file("learned.json").read())

    def _transformed(self, name: str, array: pa.Array | pa.ChunkedArray) -> pa.Array:
        array = plain_array(array)
        for step in self._steps.get(name, ()):
            try:
                array = step.applied.apply(name, array)
            except pa.ArrowException as error:
                kind = type(step.transform).__name__
                raise DataError(f"{kind} cannot take column {name!r} of {array.type}: {error}") from error
        return array

    def _no_rows(self, name: str) -> pa.Array:
        return self._transformed(name, pa.array([], self.source.schema.field(name).type))

    def _shape(self, name: str) -> tuple[int, ...] | None:
        return self.source.described[name].shape if name in self.source.described else None

    def _checked(self, name: str) -> Column:
        try:
            column = to_column(name, self._no_rows(name), self._shape(name))
            is_filled = any(step.applied.fills_nulls for step in self._steps[name])
            takes_no_nulls = isinstance(column, np.ndarray) and column.dtype.kind != "f" and not is_filled
            if takes_no_nulls and self.source.has_nulls(name):
                raise nulls_error(name)
        except DataError as error:
            raise DataError(f"{self.source.place}: {error}{self._numbers_hint(name)}") from None
        return column

    def _numbers_hint(self, name: str) -> str:
        odd = (self.source.schema.field(name).metadata or {}).get(b"odd", b"").decode()
        return odd and f" It looks like numbers, but {odd}."


def _chain(statistics: Mapping[str, Any]) -> str:
    """The transforms that one column's statistics tell of."""
    kinds = [kind for kind in statistics if not kind.endswith(" after")]
    longest = max(([*statistics.get(f"{kind} after", ()), kind] for kind in kinds), key=len, default=[])
    return listing(dict.fromkeys([*longest, *kinds]))
