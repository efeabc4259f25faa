"""What callbacks see of a rank's batch when each of its microbatches was made on its own."""

from contextlib import suppress

import numpy as np
import torch

from loaderspec._errors import DataError
from loaderspec.specs._batch import Batch, PaddedFields, count_rows, join_batches, leaves
from loaderspec.specs._runtime import Microbatches


class WholeBatch:
    """`shown` is the microbatches joined, or their list if they do not join. Nothing trains on it."""

    def __init__(self, microbatches: Microbatches, padding: PaddedFields) -> None:
        self.microbatches = microbatches
        self.shown = _joined(microbatches, padding)
        self._fields = [field for _, field in leaves(self.shown)]
        self._marks = _marks(self.shown)

    def check_unchanged(self, batch: Batch) -> None:
        if _marks(batch) != self._marks:
            raise DataError(
                "bit_exact cannot be kept: a callback or an algorithm changed state.batch in after_dataloader or "
                "batch_start, where it is a rank's share and so depends on the ranks. Change it in before_forward or "
                "in the spec's prefetch_fn, or set bit_exact to false."
            )


def _joined(microbatches: Microbatches, padding: PaddedFields) -> Batch:
    if len(microbatches) == 1:
        return microbatches[0]
    with suppress(DataError):
        rows = sum(map(count_rows, microbatches))
        return join_batches(microbatches, np.arange(rows), padding)
    return list(microbatches)


def _marks(batch: Batch) -> list[tuple[str, int, int]]:
    """Changes when a tensor is replaced or written to, as long as the old one is kept alive."""
    return [(name, id(field), field._version) for name, field in leaves(batch) if isinstance(field, torch.Tensor)]
