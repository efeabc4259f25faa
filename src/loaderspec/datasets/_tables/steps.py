"""Fits each column's transforms to a table's rows, or to what the training data has learned, and applies them."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from loaderspec._errors import DataError, NotTheRowsFaultError
from loaderspec._records import TIME_UNITS, is_text, ticks_of, unit_of
from loaderspec._storage import cached
from loaderspec.datasets._tables.categories import Categorify
from loaderspec.datasets._tables.columns import plain_array
from loaderspec.datasets._tables.fitted import Fitted
from loaderspec.datasets._tables.sources import TableSource
from loaderspec.datasets._tables.transforms import (
    USUAL_UNIT,
    Cast,
    ColumnTransform,
    FillNull,
    leaf_type,
    leaf_values,
    settings_of,
)

_FITTED_VERSION = 2
# Units of time are far enough apart that at most one brings two sizes within this factor of each other.
_NEAR = 30


class Learned(NamedTuple):
    """What was learned of each column: its categories, and the values of other fitted transforms by their names."""

    categories: Mapping[str, Sequence[Any]]
    statistics: Mapping[str, Mapping[str, Any]]


class _Step(NamedTuple):
    transform: ColumnTransform
    # The transform that really runs: the same one, or what fitting it or settling its unit of time has given.
    applied: ColumnTransform
    learned: Any = None


class Steps:
    """Holds each column's chain of transforms, which `add` extends. What is not `given` is learned from `source`."""

    def __init__(self, source: TableSource, chains: Mapping[str, Sequence[ColumnTransform]], given: Learned) -> None:
        self.source, self.given = source, given
        self._steps: dict[str, list[_Step]] = {name: [] for name in chains}
        self.categories: dict[str, list[str]] = {}
        self.statistics: dict[str, dict[str, Any]] = {}
        self.id_counts: dict[str, int] = {}
        for name, chain in chains.items():
            for transform in chain:
                self.add(transform, name)

    def add(self, transform: ColumnTransform, name: str) -> None:
        """Puts a transform at the end of a column's steps, and fits it."""
        step = _Step(transform, transform)
        if isinstance(transform, Categorify):
            is_given = name in self.given.categories
            learned = list(map(str, self.given.categories[name])) if is_given else self._learn(transform, name)
            self.categories[name], step = learned, _Step(transform, transform.step(learned), learned)
        elif isinstance(transform, Fitted):
            step = self._fit_statistics(transform, name)
        elif isinstance(transform, Cast) and unit_of(leaf_type(self.no_rows(name).type)):
            statistics = self.given.statistics.get(name) or {}
            unit = _unit_for(transform, name, statistics, lambda: leaf_values(next(self.scan(name))))
            step = _Step(transform, transform.in_unit(unit), unit)
        self._steps[name].append(step)
        if step.applied.id_count:
            self.id_counts[name] = step.applied.id_count

    def scan(self, name: str) -> Iterator[pa.Array]:
        """Yields one column block by block, after the transforms that it has so far."""
        for block in range(len(self.source.bounds) - 1):
            yield self.transformed(name, self.source.read(block, [name])[name])

    def transformed(self, name: str, array: pa.Array | pa.ChunkedArray) -> pa.Array:
        array = plain_array(array)
        for step in self._steps.get(name, ()):
            try:
                array = step.applied.apply(name, array)
            except pa.ArrowException as error:
                kind = type(step.transform).__name__
                hint = ". It reads numbers, and times as 2024-12-31 or 2024-12-31T23:59:59" * (
                    isinstance(step.transform, Cast) and is_text(leaf_type(array.type))
                )
                # Every row of the block would fail alike, and the transform may be what is wrong.
                raise NotTheRowsFaultError(
                    f"{kind} cannot take column {name!r} of {array.type}: {error}{hint}"
                ) from error
        return array

    def no_rows(self, name: str) -> pa.Array:
        return self.transformed(name, pa.nulls(0, self.source.schema.field(name).type))

    def odd(self, name: str) -> str:
        """Returns a space and a sentence naming the cell that made text of this CSV column, or "" if none did."""
        odd = (self.source.schema.field(name).metadata or {}).get(b"odd", b"").decode()
        return odd and f" {odd}"

    @property
    def time_units(self) -> dict[str, str]:
        """The unit of each column whose times are counted."""
        steps = ((name, step) for name, own in self._steps.items() for step in own)
        return {name: step.learned for name, step in steps if isinstance(step.transform, Cast) and step.learned}

    def meanings(self) -> dict[str, Any]:
        """Returns what two tables must agree on, beyond what they learn, for a number to mean the same in both."""
        found: dict[str, Any] = {f"unit of {name!r}": unit for name, unit in self.time_units.items()}
        for name, steps in self._steps.items():
            found[f"transforms of {name!r}"] = self.scale_changes(name)
            if fills := [step.transform.value for step in steps if isinstance(step.transform, FillNull)]:
                found[f"filling of {name!r}"] = str(float(fills[0]) if isinstance(fills[0], int) else fills[0])
        return found

    def _fit_statistics(self, transform: Fitted, name: str) -> _Step:
        kind, own, given = type(transform).__name__, self.statistics.setdefault(name, {}), self.given.statistics
        if kind in own:
            raise DataError(f"Two {kind} transforms name {name!r}. Leave one out.")
        own[kind] = None if given else self._learn(transform, name)
        if earlier := self.scale_changes(name):
            own[f"{kind} after"] = earlier
        try:
            own[kind] = given[name][kind] if given else own[kind]
            step = _Step(transform, transform.step(own[kind]), own[kind])
        except (KeyError, TypeError, ValueError) as error:
            raise DataError(
                f"statistics has nothing that {kind} could use for {name!r}. Give those of training data that had the "
                "same transforms."
            ) from error
        if unit := given[name].get("unit") if given else self.time_units.get(name):
            own["unit"] = unit
        if isinstance(stated := getattr(transform, "buckets", None), list):
            self._check_boundaries(name, stated, own[kind])
        return step

    def _check_boundaries(self, name: str, stated: list[float], learned: Sequence[float]) -> None:
        if stated != list(learned):
            raise DataError(f"{name!r} has the boundaries {stated} here, but {learned} in statistics. Give the same.")
        stored = unit_of(leaf_type(self.source.schema.field(name).type))
        has_unit = any(isinstance(step.transform, Cast) and step.transform.unit for step in self._steps[name])
        if stored not in (None, USUAL_UNIT) and not has_unit and not self.given.statistics:
            raise DataError(
                f"The boundaries of {name!r} could be in {stored!r}, as it is stored, or in {USUAL_UNIT!r}, as Cast "
                "counts times. Give Cast their unit."
            )

    def _learn(self, transform: Fitted, name: str) -> Any:
        def learn() -> Any:
            try:
                return transform.learn(name, map(leaf_values, self.scan(name)), int(self.source.bounds[-1]))
            except (NotTheRowsFaultError, MemoryError):
                raise
            except (DataError, pa.ArrowException) as error:
                cause = f"{type(transform).__name__} cannot learn from column {name!r}: {error}"
                raise DataError(f"{self.source.place}: {cause}{self.odd(name)}") from error

        steps = [*self._steps[name], _Step(transform, transform)]
        if (column := self.source.cache_key(name)) is None:
            return learn()
        key = [_FITTED_VERSION, column, [(settings_of(step.transform), step.learned) for step in steps]]
        folder = cached("fitted", key, lambda new: new.file("learned.json").write_text(json.dumps(learn())))
        return json.loads(folder.file("learned.json").read())

    def transforms_of(self, name: str) -> list[ColumnTransform]:
        return [step.transform for step in self._steps.get(name, ())]

    def scale_changes(self, name: str) -> list[str]:
        """Returns the names of a column's transforms that change what its numbers mean."""
        return [type(item).__name__ for item in self.transforms_of(name) if item.changes_scale]


def _unit_for(cast: Cast, name: str, statistics: Mapping[str, Any], some_times: Callable[[], pa.Array]) -> str:
    """Returns the unit in which to count a column's times so that they fit its `statistics`, which may be empty."""
    stated = statistics.get("unit")
    if stated not in (None, *TIME_UNITS) or (stated and cast.unit and stated != cast.unit):
        raise DataError(f"The statistics of {name!r} are in {stated!r}, unlike this Cast. Give both the same unit.")
    if stated or cast.unit or not statistics:
        return stated or cast.unit or USUAL_UNIT
    times, size = some_times().drop_null(), _size_in(statistics)
    stored = unit_of(times.type) or ""
    nanoseconds = np.abs(ticks_of(times, stored, True).to_numpy().astype(np.float64)) * TIME_UNITS[stored]
    for unit, length in TIME_UNITS.items():
        if len(times) and size / _NEAR < nanoseconds.mean() / length < size * _NEAR:
            return unit
    raise DataError(
        f"The statistics of {name!r} do not say in which unit its times were counted. Give Cast the unit in which the "
        "training data's files store them."
    )


def _size_in(statistics: Mapping[str, Any]) -> float:
    """Returns roughly how large the ticks were that these statistics were learned from, or NaN if they do not tell."""
    for kind in "Normalize", "Bucketize":
        if kind not in statistics or (earlier := statistics.get(f"{kind} after", [])) not in ([], ["Log1p"]):
            continue
        learned = statistics[kind]
        size = np.hypot(learned["mean"], learned["std"]) if kind == "Normalize" else np.median(np.abs(learned))
        return float(np.expm1(size) if earlier else size)
    return np.nan
