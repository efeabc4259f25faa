"""The unit in which a column of times is counted, so that its numbers fit the statistics that it is given."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from loaderspec._errors import DataError
from loaderspec._formats import TIME_UNITS, ticks_of, unit_of
from loaderspec.datasets._tables.transforms import USUAL_UNIT, Cast

# Units are at least 1000 times apart, so at most one brings two sizes this near each other.
_NEAR = 30


def unit_for(cast: Cast, name: str, statistics: Mapping[str, Any], some_times: Callable[[], pa.Array]) -> str:
    """The unit for a column that was given these `statistics`, which may be empty."""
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
    """Roughly how large the ticks were that these statistics were learned from, or NaN if they do not tell."""
    for kind in "Normalize", "Bucketize":
        if kind not in statistics or (earlier := statistics.get(f"{kind} after", [])) not in ([], ["Log1p"]):
            continue
        learned = statistics[kind]
        size = np.hypot(learned["mean"], learned["std"]) if kind == "Normalize" else np.median(np.abs(learned))
        return float(np.expm1(size) if earlier else size)
    return np.nan
