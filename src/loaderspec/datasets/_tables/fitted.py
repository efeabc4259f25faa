"""Column transforms that learn from the training data, and apply the same to any other."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from loaderspec._errors import DataError, check_count
from loaderspec.datasets._tables.transforms import ColumnTransform, as_floats, required
from loaderspec.specs._order import make_key, uniform

NULL_ID, UNKNOWN_ID, FIRST_ID = 1, 2, 3
_ROWS_FOR_QUANTILES = 1 << 20
_MOST_BUCKETS = 1 << 16


class Fitted(ColumnTransform):
    """A transform that depends on the data. `learn` gives values that JSON can hold, and `step` a transform of them."""

    changes_scale = True

    def learn(self, name: str, blocks: Iterator[pa.Array], rows: int) -> Any:
        raise NotImplementedError

    def step(self, learned: Any) -> ColumnTransform:
        raise NotImplementedError


class Normalize(Fitted):
    """Turns `columns` into (x - mean) / deviation as float32, by the training data's finite values. Nulls give NaN."""

    def __init__(self, columns: str | Sequence[str]) -> None:
        super().__init__(required(self, columns))

    def learn(self, name: str, blocks: Iterator[pa.Array], rows: int) -> dict[str, float]:
        # Combining each block's own mean and variance loses no digits to a large offset, as sums of squares would.
        parts = [(len(part), part.mean(), part.var()) for part in _finite_values(name, blocks)]
        counts, means, variances = np.array(parts).T
        mean = np.average(means, weights=counts)
        deviation = math.sqrt(np.average(variances + (means - mean) ** 2, weights=counts))
        # The last digits are rounded away, because they depend on the order in which the processor sums.
        return {"mean": float(f"{mean:.13g}"), "std": float(f"{deviation:.9g}") if deviation > 1e-13 * abs(mean) else 0}

    def step(self, learned: dict[str, float]) -> ColumnTransform:
        return _Scaling(float(learned["mean"]), float(learned["std"]) or 1)


def _finite_values(name: str, blocks: Iterator[pa.Array]) -> Iterator[np.ndarray]:
    """Yields the finite numbers of each block that has any, and refuses a column that has none."""
    has_any = False
    for numbers in (as_floats(name, values) for values in blocks):
        if len(finite := numbers[np.isfinite(numbers)]):
            has_any = True
            yield finite
    if not has_any:
        raise DataError(f"Column {name!r} has no numbers to learn from. Leave it out of the transform's columns.")


class _Scaling(ColumnTransform):
    def __init__(self, mean: float, deviation: float) -> None:
        self.mean, self.deviation = mean, deviation

    def convert(self, name: str, values: pa.Array) -> pa.Array:
        return pa.array(((as_floats(name, values) - self.mean) / self.deviation).astype(np.float32))


class Bucketize(Fitted):
    """Numbers ranges from 3, with 1 for a null, as `Categorify` does. A value on a boundary is in the range above.

    Args:
        buckets: How many ranges, each with an equal share of the training data; or the boundaries between them.
        columns: The columns of numbers to convert.
    """

    def __init__(self, buckets: int | Sequence[float], columns: str | Sequence[str]) -> None:
        super().__init__(required(self, columns))
        self.buckets = _ascending(buckets) if np.ndim(buckets) else check_count("buckets", buckets, least=2)
        if isinstance(self.buckets, int) and self.buckets > _MOST_BUCKETS:
            raise DataError(f"buckets must be at most {_MOST_BUCKETS}, not {buckets}.")

    def learn(self, name: str, blocks: Iterator[pa.Array], rows: int) -> list[float]:
        if not isinstance(self.buckets, int):
            return self.buckets
        sample, seen, key = [], 0, make_key("quantiles")
        for numbers in _finite_values(name, blocks):
            is_drawn = uniform(key, np.arange(seen, seen + len(numbers))) * rows < _ROWS_FOR_QUANTILES
            # A block gives at least one number, or a column that is mostly nulls might leave none.
            sample.append(numbers[is_drawn] if is_drawn.any() else numbers[:1])
            seen += len(numbers)
        shares = np.arange(1, self.buckets) / self.buckets
        drawn = np.concatenate(sample)
        quantiles, times = np.unique(np.quantile(drawn, shares, method="higher"), return_counts=True)
        # A value that fills a share or more, as 0 often does, gets a range to itself.
        distinct = np.unique(drawn)
        after = distinct.searchsorted(quantiles[(times > 1) | (quantiles == distinct[0])], "right")
        boundaries = np.union1d(quantiles, distinct[after[after < len(distinct)]])
        return boundaries[boundaries > distinct[0]].tolist() or [float(distinct[0])]

    def step(self, learned: Sequence[float]) -> ColumnTransform:
        return _Ranges(_ascending(learned))


def _ascending(given: Any) -> list[float]:
    boundaries = np.asarray(given)
    is_plain = boundaries.ndim == 1 and len(boundaries) and boundaries.dtype.kind in "iuf"
    if not is_plain or not np.isfinite(boundaries).all() or (boundaries[1:] <= boundaries[:-1]).any():
        raise DataError(f"The boundaries of buckets must be numbers that rise, not {given!r:.80}.")
    return boundaries.astype(np.float64).tolist()


class _Ranges(ColumnTransform):
    fills_nulls = True

    def __init__(self, boundaries: list[float]) -> None:
        self.boundaries, self.id_count = np.array(boundaries), FIRST_ID + len(boundaries) + 1

    def convert(self, name: str, values: pa.Array) -> pa.Array:
        numbers = as_floats(name, values)
        # A float32 0.7 is less than the boundary 0.7 until that is rounded alike.
        boundaries = self.boundaries.astype(np.float32) if values.type == pa.float32() else self.boundaries
        return pa.array(np.where(np.isnan(numbers), NULL_ID, FIRST_ID + boundaries.searchsorted(numbers, "right")))
