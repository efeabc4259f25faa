"""Some of the rows of any spec."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loaderspec._errors import DataError
from loaderspec._operations import as_array, row_values, source_of, spec_over
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import Selection, compared_on_resume

__all__ = ["spec"]


@compared_on_resume(but=("keep",))
def spec(
    spec: DataloaderSpec,
    *,
    keep: Callable[[Any], Any] | str | Sequence[bool] | Sequence[int],
    shuffle: bool | None = None,
    drop_last: bool | None = None,
) -> DataloaderSpec:
    """The rows that `keep` picks, in their stored order.

    Args:
        keep: A function of a sample, which runs once on every row, here and now; a field of booleans; a mask of one
            boolean a row; or the indices of the rows.
    """
    source = source_of(spec)
    if callable(keep) or isinstance(keep, str) or as_array(keep, "keep").dtype == bool:
        kept = np.flatnonzero(_checked_mask(row_values(source.dataset, keep, "keep"), callable(keep)))
    else:
        kept = _checked_indices(as_array(keep, "keep"), len(source.dataset))
    if not len(kept):
        raise DataError(f"keep leaves none of the {len(source.dataset)} rows. Check it.")
    return spec_over(Selection([source], kept), [spec], shuffle, drop_last)


def _checked_mask(values: np.ndarray, is_from_function: bool) -> np.ndarray:
    """A function's result counts as it would in an `if`, but a stored "false" or null must not be guessed at."""
    if values.dtype.kind not in "biuf" and not is_from_function:
        odd = next((row for row, value in enumerate(values) if not isinstance(value, bool)), 0)
        raise DataError(f"keep is {values[odd]!r:.40} for row {odd}. Name a field of booleans, or give a function.")
    if values.dtype.kind == "f" and np.isnan(values).any():
        raise DataError(f"keep is null or NaN for row {np.isnan(values).argmax()}. Make it True or False.")
    return values.astype(bool)


def _checked_indices(indices: np.ndarray, size: int) -> np.ndarray:
    if indices.ndim != 1 or (len(indices) and indices.dtype.kind not in "iu"):
        raise DataError(f"keep must be a function, a field, booleans or indices, not {indices.tolist()!r:.60}.")
    kept, counts = np.unique(indices.astype(np.int64), return_counts=True)
    if len(outside := kept[(kept < 0) | (kept >= size)]):
        raise DataError(f"keep names row {outside[0]}, but the rows are 0 to {size - 1}. Check it.")
    if (counts > 1).any():
        raise DataError(
            f"keep names row {kept[counts.argmax()]} more than once. If it is a mask, make it of booleans; to draw a "
            "row more often, use weighted.spec."
        )
    return kept
