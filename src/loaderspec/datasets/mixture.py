"""Several specs drawn from by weight."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from loaderspec._errors import DataError, check_count, listing, suggest
from loaderspec._operations import (
    check_specs,
    common_field,
    inherited_fields,
    source_of,
    spec_over,
)
from loaderspec.datasets._mixed_stream import MixedStream
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import Mixture, Schedule, Selection, plan_of
from loaderspec.specs._order import Plan, Stage, mixed
from loaderspec.specs._steering import checked_start

__all__ = ["spec"]

_LONGEST_NAME = 100


def spec(
    specs: Mapping[str, DataloaderSpec] | Sequence[DataloaderSpec],
    *,
    weights: Mapping[str, float] | Sequence[float],
    stages: Sequence[Mapping[str, Any]] | None = None,
    num_samples: int | None = None,
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Batches whose rows come from `specs` in exact proportion. Each source goes through its own passes.

    Args:
        specs: Sources whose batches have the same fields, by name. Those of a list are named 0, 1 and so on.
        weights: One for each source, by name or in a list; only their ratios matter.
        stages: Later weights, in order, as `{"start": ..., "weights": ...}`. A start is the number of rows that this
            mixture has drawn in the run, or a time such as "200ba", "3ep", "2e9tok" or "0.9dur".
        num_samples: Rows in an epoch. Defaults to all the sources' rows together.
        shuffle: False reads every source in its stored order; True leaves that to the source's own spec.
    """
    named = _by_name(specs)
    schedule, sources = _schedule([{"start": 0, "weights": weights}, *(stages or ())], list(named)), [*named.values()]
    num_samples = None if num_samples is None else check_count("num_samples", num_samples)
    if not any(isinstance(item.dataset, IterableDataset) for item in sources):
        return spec_over(_Mixture(named, schedule, num_samples), sources, shuffle, drop_last)
    if num_samples is not None:
        raise DataError("A mixture with a stream is endless. Leave out num_samples, and set max_duration.")
    stream = MixedStream(named, schedule, shuffle)
    return DataloaderSpec(stream, drop_last, shuffle, common_field(sources, "collate_fn"), **inherited_fields(sources))


def _by_name(specs: Any) -> dict[str, DataloaderSpec]:
    if not isinstance(specs, Mapping):
        check_specs(specs)
        return {str(place): item for place, item in enumerate(specs)}
    check_specs(list(specs.values()))
    for name in specs:
        is_text = isinstance(name, str) and name.isprintable() and name == name.strip()
        if not (type(name) is int or (is_text and 0 < len(name) <= _LONGEST_NAME)) or (
            type(name) is int and str(name) in specs
        ):
            raise DataError(f"A source cannot be named {name!r:.60}. Give each a word of its own, such as web or code.")
    return {str(name): item for name, item in specs.items()}


def _schedule(stages: Sequence[Mapping[str, Any]], names: list[str]) -> Schedule:
    schedule = Schedule()
    for stage in stages:
        if not isinstance(stage, Mapping) or set(stage) != {"start", "weights"}:
            raise DataError(f"A stage is {{start: rows or a time, weights: ...}}, not {stage!r}.")
        weights = _in_order(stage["weights"], names) if isinstance(stage["weights"], Mapping) else stage["weights"]
        sound = np.ndim(weights) == 1 and np.asarray(weights).dtype.kind in "iuf"
        if not sound or len(weights) != len(names) or min(weights) < 0 or not 0 < sum(weights) < math.inf:
            raise DataError(
                f"weights must be {len(names)} finite numbers, none negative and not all 0, not {stage['weights']!r}."
            )
        schedule.append(Stage(checked_start(stage["start"], schedule), tuple(map(float, weights))))
    return schedule


def _in_order(weights: Mapping[Any, Any], names: list[str]) -> list[Any]:
    """Lists weights that are given by name. None stands for a name that a YAML's override has taken out."""
    by_name = {str(name): weight for name, weight in weights.items() if weight is not None}
    for name in by_name.keys() - names:
        raise DataError(f"weights has {name!r}, which is no source. {suggest(name, names)}")
    if lacking := [name for name in names if name not in by_name]:
        raise DataError(
            f"weights has none for {listing(lacking)}. Give every source one, and 0 to draw nothing from it."
        )
    return [by_name[name] for name in names]


class _Mixture(Selection, Mixture):
    def __init__(self, specs: Mapping[str, DataloaderSpec], stages: Schedule, num_samples: int | None) -> None:
        self.names, self.stages, self.num_samples = list(specs), stages, num_samples
        super().__init__([source_of(item, f"Source {name}") for name, item in specs.items()])
        self.shuffles = [item.shuffle for item in specs.values()]

    @property
    def datasets(self) -> list[Any]:
        return self.given_datasets

    def name_of(self, source: int) -> str:
        return self.names[source]

    def plan(self) -> Plan:
        parts = {name: plan_of(source.dataset) for name, source in zip(self.names, self.sources)}
        return mixed(parts, self.shuffles, self.stages, self.num_samples)

    def fingerprint(self) -> dict[str, Any]:
        return {**super().fingerprint(), "weights": self.stages, "num_samples": self.num_samples}
