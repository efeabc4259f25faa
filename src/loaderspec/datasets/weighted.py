"""Drawing the rows of any spec by weight, or evenly over classes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from loaderspec._errors import DataError, check_count, refuse_idle_options
from loaderspec._operations import (
    check_not_too_many,
    row_classes,
    row_values,
    shared,
    shared_copy,
    source_of,
    spec_over,
)
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import ROW_WEIGHTS, Reader, Selection, Widened, compared_on_resume, digest
from loaderspec.specs._order import Plan, RowWeights, drawn_together, in_chunks, with_weights

__all__ = ["spec"]


@compared_on_resume(but=("weights", "balance_by", "together", "num_samples"))
def spec(
    spec: DataloaderSpec,
    *,
    weights: str | int | Callable[[Any], Any] | Sequence[float] | None = None,
    balance_by: str | int | Callable[[Any], Any] | Sequence[Any] | None = None,
    together: int | None = None,
    num_samples: int | None = None,
    shuffle: bool | None = None,
    drop_last: bool | None = None,
) -> DataloaderSpec:
    """In training, each row comes its expected number of times an epoch, rounded up or down. Evaluation sees each once.

    Args:
        weights: A field, a function of a sample, or an array that gives each row's weight. Only ratios matter.
        balance_by: Instead, a field, function or array whose values are all drawn equally often.
        together: With `balance_by`, draw so many rows of a class side by side, as metric learning needs. They differ
            if the class has enough. The batch size must be a multiple.
        num_samples: Rows in an epoch. Defaults to the source's.
    """
    source, size = source_of(spec), len(spec.dataset)
    if weights is not None and balance_by is not None:
        raise DataError("Give either weights or balance_by. For both, put a balanced spec around a weighted one.")
    if weights is None and balance_by is None and num_samples is None:
        raise DataError("Give weights, balance_by or num_samples.")
    refuse_idle_options("without balance_by", together=together is not None and balance_by is None)
    check_not_too_many(source.dataset, "weighted")
    rows = RowWeights(np.broadcast_to(np.float32(1), size), share=shared)
    if weights is not None:
        rows = rows._replace(weights=shared_copy(_relative(row_values(source.dataset, weights, "weights"))))
    if balance_by is not None:
        rows = rows._replace(classes=shared_copy(row_classes(source.dataset, balance_by, "balance_by")))
    view = _Weighted(source, rows, None if num_samples is None else check_count("num_samples", num_samples))
    view.together = None if together is None else check_count("together", together, least=2)
    return spec_over(view, [spec], shuffle, drop_last)


def _relative(weights: np.ndarray) -> np.ndarray:
    """Each weight over the largest, rounded so that equal weights draw the same rows however they are written."""
    if weights.dtype.kind not in "biuf":
        raise DataError(f"weights must be numbers, not such as {weights[0]!r:.40}. For classes, use balance_by.")
    if len(unsound := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise DataError(
            f"weights must be finite and not negative, but row {unsound[0]} has {float(weights[unsound[0]])}."
        )
    if not (largest := float(weights.max())):
        raise DataError("weights are all 0, so no row can be drawn. Check them.")
    relative = np.empty(len(weights), np.float32)
    for part in in_chunks(len(weights)):
        relative[part] = weights[part].astype(np.float64) / largest
    return relative


class _Weighted(Selection):
    together: int | None = None

    def __init__(self, source: Reader, rows: RowWeights, num_samples: int | None) -> None:
        super().__init__([source])
        self.rows, self.num_samples = rows, num_samples

    def plan(self) -> Plan:
        if self.together is not None and self.rows.classes is not None:
            return drawn_together(super().plan(), self.rows.classes, self.together, self.num_samples)
        plan = with_weights(super().plan(), self.rows)
        return replace(plan, epoch_rows=self.num_samples or plan.epoch_rows)

    def fingerprint(self) -> dict[str, Any]:
        classes = None if self.rows.classes is None else Widened(self.rows.classes, np.int64)
        hashed = digest({"weights": Widened(self.rows.weights, np.float64), "classes": classes})
        return {**super().fingerprint(), ROW_WEIGHTS: hashed}
