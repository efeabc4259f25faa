"""Several specs drawn from by weight."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from loaderspec._errors import DataError, check_count
from loaderspec.datasets._operations import (
    MixedStream,
    check_specs,
    common_field,
    inherited_fields,
    sources_of,
    spec_over,
)
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import Schedule, Selection, plan_of
from loaderspec.specs._order import Plan, Stage, mixed

__all__ = ["spec"]


def spec(
    specs: Sequence[DataloaderSpec],
    *,
    weights: Sequence[float],
    stages: Sequence[Mapping[str, Any]] | None = None,
    num_samples: int | None = None,
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Batches whose rows come from `specs` in exact proportion. Each source goes through its own passes.

    Args:
        specs: Sources whose batches have the same fields. Their rows are numbered end to end.
        weights: One for each source; only their ratios matter.
        stages: Later weights, as `{"start": rows that this mixture has drawn in the run, "weights": [...]}`,
            ascending.
        num_samples: Rows in an epoch. Defaults to all the sources' rows together.
        shuffle: False reads every source in its stored order; True leaves that to the source's own spec.
    """
    check_specs(specs)
    schedule = _schedule([{"start": 0, "weights": weights}, *(stages or ())], len(specs))
    num_samples = None if num_samples is None else check_count("num_samples", num_samples)
    if not any(isinstance(item.dataset, IterableDataset) for item in specs):
        return spec_over(_Mixture(specs, schedule, num_samples), specs, shuffle, drop_last)
    if num_samples is not None:
        raise DataError("A mixture with a stream is endless. Leave out num_samples, and set max_duration.")
    stream = MixedStream(specs, schedule, shuffle)
    return DataloaderSpec(stream, drop_last, shuffle, common_field(specs, "collate_fn"), **inherited_fields(specs))


def _schedule(stages: Sequence[Mapping[str, Any]], sources: int) -> Schedule:
    schedule = Schedule()
    for stage in stages:
        if not isinstance(stage, Mapping) or set(stage) != {"start", "weights"}:
            raise DataError(f"A stage is {{start: rows, weights: [...]}}, not {stage!r}.")
        weights = stage["weights"]
        sound = np.ndim(weights) == 1 and np.asarray(weights).dtype.kind in "iuf"
        if not sound or len(weights) != sources or min(weights) < 0 or not 0 < sum(weights) < math.inf:
            raise DataError(f"weights must be {sources} finite numbers, none negative and not all 0, not {weights!r}.")
        start = check_count("A stage's start", stage["start"], least=schedule[-1].start + 1 if schedule else 0)
        schedule.append(Stage(start, tuple(map(float, weights))))
    return schedule


class _Mixture(Selection):
    def __init__(self, specs: Sequence[DataloaderSpec], stages: Schedule, num_samples: int | None) -> None:
        super().__init__(sources_of(specs))
        self.stages, self.num_samples, self.shuffles = stages, num_samples, [item.shuffle for item in specs]

    def plan(self) -> Plan:
        return mixed([plan_of(source.dataset) for source in self.sources], self.shuffles, self.stages, self.num_samples)

    def fingerprint(self) -> dict[str, Any]:
        return {**super().fingerprint(), "weights": self.stages, "num_samples": self.num_samples}
