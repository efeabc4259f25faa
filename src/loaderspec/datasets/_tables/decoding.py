"""Decodes a table's stored blocks into arrays, through the column transforms."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from loaderspec._errors import DataError, listing, refuse_idle_options, suggest, warn
from loaderspec._formats import Column, Columns
from loaderspec._labels import refuse_like_labels
from loaderspec._records import is_text, unit_of
from loaderspec.datasets._tables.categories import Categorify, warn_of_like_categories
from loaderspec.datasets._tables.columns import nulls_error, to_column
from loaderspec.datasets._tables.fitted import UNKNOWN_ID
from loaderspec.datasets._tables.labels import Classes, LabelColumns
from loaderspec.datasets._tables.sources import SomeRows, TableSource
from loaderspec.datasets._tables.steps import Learned, Steps
from loaderspec.datasets._tables.transforms import (
    Cast,
    ColumnTransform,
    FillNull,
    leaf_type,
    leaf_values,
)

_FEWEST_JUDGED, _VALUES_JUDGED = 16, 1024


class Decoder(Steps):
    """Gives the columns `names` the user's transforms, and checks those. Calling it decodes one block."""

    def __init__(
        self,
        source: TableSource,
        names: Sequence[str],
        transforms: Sequence[ColumnTransform],
        given: Learned,
        labels: LabelColumns,
    ) -> None:
        super().__init__(source, dict.fromkeys(names, ()), given)
        self.names, self.labels = list(names), labels
        for transform in transforms:
            for name in self._columns_of(transform, transforms):
                self._add_checked(transform, name)
        for name in labels.read:
            self._number_classes(name)
        self._refuse_other_transforms()
        # Decoding no rows shows at once whether each column can be read.
        self.empty = {name: self._checked(name) for name in names}

    def __call__(self, block: int) -> Columns:
        arrays = self.source.read(block, self.names)
        self.labels.check(self.source, block, arrays)
        try:
            return {name: to_column(name, self.transformed(name, arrays[name]), self._shape(name)) for name in arrays}
        except DataError as error:
            raise type(error)(f"{self.source.locate(int(self.source.bounds[block]))} onward: {error}") from error

    def learned_from(self, rows: np.ndarray) -> Learned:
        """Fits the transforms to these rows alone. It keeps all classes, since held-out rows need their numbers too."""
        classes = {name: self.categories[name] for name in self.classes}
        given = self.given._replace(categories={**self.given.categories, **classes})
        other = Steps(SomeRows(self.source, rows), {name: self.transforms_of(name) for name in self.names}, given)
        return Learned(other.categories, other.statistics)

    def values_of(self, name: str) -> np.ndarray:
        """Returns one column after its transforms, to split or weigh the rows by.

        A partition must not depend on which rows have taught the transforms, so here they learn from all. Nor may it
        depend on how cells are interpreted, so each spelling is a value of its own.
        """
        chain = self.transforms_of(name)
        is_as_stored = all(isinstance(item, FillNull) for item in chain)
        if is_as_stored and (written := self.source.as_written(name)) is not self.source:
            other = Steps(written, {name: [FillNull("")] * (name in self.names)}, self.given)
        else:
            chain = [item.as_spelled() if isinstance(item, Categorify) else item for item in chain]
            # What is learned is sorted, so any other list is the user's own.
            listed = list(map(str, self.given.categories.get(name, ())))
            own = {name: listed} if listed != sorted(listed) else {}
            other = Steps(self.source, {name: chain}, Learned(own, {}))
        return np.concatenate([array.to_numpy(zero_copy_only=False) for array in other.scan(name)])

    @property
    def classes(self) -> list[str]:
        """The columns of labels that are numbered from 0."""
        return [name for name in self.names if any(isinstance(item, Classes) for item in self.transforms_of(name))]

    def _columns_of(self, transform: ColumnTransform, transforms: Sequence[ColumnTransform]) -> list[str]:
        kind, labels = type(transform).__name__, {*self.labels.read, *self.labels.unread}
        for name in set(transform.columns or ()) - {*self.names, *labels}:
            raise DataError(f"{kind} names {name!r}, which is not read. {suggest(name, self.names)}")
        if transform.columns:
            return [name for name in transform.columns if name not in self.labels.unread]
        # These two would invent labels, so they take one only if it is named.
        passed_over = labels if isinstance(transform, (FillNull, Categorify)) else set()
        if isinstance(transform, Categorify):
            named = (name for item in transforms if isinstance(item, Categorify) for name in item.columns or ())
            passed_over = {*labels, *named, *self.categories}
            if self.given.categories.keys() - passed_over:
                # Take the same columns as the training data did, since here one of them may look like numbers.
                return [name for name in self.names if name in self.given.categories and name not in passed_over]
        suited = [name for name in self.names if transform.suits(self.no_rows(name).type)]
        if not suited and not self.labels.unread:
            warn(f"{kind} suits no column of {self.source.place}, so it does nothing. Name some.")
        return [name for name in suited if name not in passed_over]

    def _number_classes(self, name: str) -> None:
        is_given = name in self.given.categories and name not in self.categories
        if is_given or Classes().suits(self.no_rows(name).type):
            self._add_checked(Classes(), name)
            if not is_given:
                places = dict.fromkeys(self.categories[name], f"{self.source.place}, column {name!r}")
                refuse_like_labels(places, option="categories")

    def _add_checked(self, transform: ColumnTransform, name: str) -> None:
        """Adds a step, and refuses at once what it would spoil or fail on."""
        stored, is_given = leaf_type(self.no_rows(name).type), name in self.given.categories
        if isinstance(transform, Categorify) and not (transform.columns or is_given) and (odd := self.odd(name)):
            raise DataError(f"Column {name!r} would become categories.{odd} Mend that, or name it in a Categorify.")
        if isinstance(transform, Cast) and transform.unit and not (unit_of(stored) or is_text(stored)):
            raise DataError(f"Cast's unit does nothing to {name!r}, which holds {stored} and no times. Leave it out.")
        self.add(transform, name)
        if isinstance(transform, Cast) and (is_text(stored) or unit_of(stored)) and not self.source.is_fetched:
            try:
                next(self.scan(name))
            except DataError as error:
                raise DataError(f"{self.source.place}: {str(error).rstrip('.')}.{self.odd(name)}") from None
        if isinstance(transform, Categorify) and not isinstance(transform, Classes):
            if is_given:
                self._warn_if_all_are_unseen(name)
            elif transform.freq_threshold and not self.categories[name]:
                raise DataError(
                    f"No category of {name!r} occurs {transform.freq_threshold} times. Lower freq_threshold."
                )
            else:
                warn_of_like_categories(self.categories[name], f"{self.source.place}, column {name!r}")

    def _warn_if_all_are_unseen(self, name: str) -> None:
        if self.source.is_fetched or not self.categories[name]:
            return
        stored = self.source.read(0, [name])[name][:_VALUES_JUDGED]
        values, ids = leaf_values(stored).drop_null(), np.asarray(leaf_values(self.transformed(name, stored)))
        if len(values) >= _FEWEST_JUDGED and (ids <= UNKNOWN_ID).all():
            warn(
                f"{self.source.place}: none of the first {len(values)} values of {name!r}, such as "
                f"{values[0].as_py()!r}, is among its categories, such as {self.categories[name][0]!r}. Check that the "
                "training data spells them alike."
            )

    def _refuse_other_transforms(self) -> None:
        """Refuses given categories or statistics that would go unused, or were learned after other transforms."""
        given, unread = self.given, set(self.labels.unread)
        refuse_idle_options(
            "without a Categorify transform", categories=given.categories.keys() - unread and not self.categories
        )
        refuse_idle_options(
            "without Normalize or Bucketize", statistics=given.statistics.keys() - unread and not self.statistics
        )
        for name in self.names:
            theirs, own = (_chain(statistics.get(name) or {}) for statistics in (given.statistics, self.statistics))
            if name in given.categories and name not in self.categories:
                theirs, own = ["Categorify"], self.scale_changes(name)
            if theirs and theirs != own:
                raise DataError(
                    f"The training data's {name!r} went through {listing(theirs)}, and this goes through "
                    f"{listing(own)}. Give both the same transforms."
                )

    def _shape(self, name: str) -> tuple[int, ...] | None:
        return self.source.described[name].shape if name in self.source.described else None

    def _checked(self, name: str) -> Column:
        try:
            column = to_column(name, self.no_rows(name), self._shape(name))
            is_filled = any(step.applied.fills_nulls for step in self._steps[name])
            takes_no_nulls = isinstance(column, np.ndarray) and column.dtype.kind != "f" and not is_filled
            if takes_no_nulls and self.source.has_nulls(name):
                raise nulls_error(name)
        except DataError as error:
            raise DataError(f"{self.source.place}: {error}{self.odd(name)}") from None
        return column


def _chain(statistics: Mapping[str, Any]) -> list[str]:
    """Returns the names of the transforms that one column's statistics were learned with, in their order."""
    kinds = [kind for kind in statistics if kind != "unit" and not kind.endswith(" after")]
    return max(([*statistics.get(f"{kind} after", ()), kind] for kind in kinds), key=len, default=[])
