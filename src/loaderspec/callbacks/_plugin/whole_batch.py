"""What callbacks see of a rank's batch when each of its microbatches was made on its own."""

import zlib
from contextlib import suppress

import numpy as np
import torch

from loaderspec._errors import DataError
from loaderspec.specs._batch import Batch, PaddedFields, count_rows, join_batches, leaves, unmarked
from loaderspec.specs._runtime import Microbatches


def edit_mark(tensor: torch.Tensor, compares_values: bool) -> tuple[int, int]:
    """Returns a mark that changes with every write. One through `.data` or NumPy shows only with `compares_values`."""
    if not compares_values or tensor.layout != torch.strided:
        return tensor._version, 0
    return tensor._version, zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


class WholeBatch:
    """Shows callbacks the microbatches joined, or else listed, and notices edits: nothing trains on `shown`."""

    def __init__(self, microbatches: Microbatches, padding: PaddedFields, compares_values: bool) -> None:
        self.microbatches, self._compares_values = microbatches, compares_values
        self.shown = unmarked(_joined(microbatches, padding))
        # Kept alive, so that a replacement cannot get the id of what it replaces.
        self._fields = [field for _, field in leaves(self.shown)]
        self._marks = self._marks_of(self.shown)

    def _marks_of(self, batch: Batch) -> list[tuple[str, int, tuple[int, int]]]:
        tensors = ((name, field) for name, field in leaves(batch) if isinstance(field, torch.Tensor))
        return [(name, id(tensor), edit_mark(tensor, self._compares_values)) for name, tensor in tensors]

    def check_unchanged(self, batch: Batch) -> None:
        if self._marks_of(batch) != self._marks:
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
