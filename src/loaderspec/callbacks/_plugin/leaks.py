"""Trying whether a model keeps the documents of a packed row apart."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from composer.core import Precision, State

from loaderspec._errors import DataError
from loaderspec.callbacks._plugin.model import unwrapped_model, without_a_trace
from loaderspec.specs._batch import IGNORED, PaddedFields, copied, join_batches, leaves, slice_rows

_PACKED_FIELDS = {"input_ids", "labels", "position_ids"}
# These are shares of what a document's own tokens change. Experts' kernels round a token by its neighbours.
_LEAST_NOISE, _MOST_NOISE = 1e-4, 2e-2
_NOISE_MARGIN = 4


def check_documents_stay_apart(state: State, rows: int) -> None:
    """Changes one document, in a batch of `rows` rows, and refuses a model whose output for the next one follows.

    It runs the model as often whatever it finds, since under FSDP all ranks must.
    """
    batch = state.batch
    if not isinstance(batch, Mapping) or not all(
        torch.is_tensor(batch.get(name)) for name in _PACKED_FIELDS - {"labels"}
    ):
        return
    if batch["input_ids"].ndim != 2 or batch["input_ids"].shape[1] < 4:
        return
    row, first, second, is_telling = _two_documents(batch)
    # A compiled model would be compiled again for these shapes.
    model = unwrapped_model(state)
    # A document's last token stays, since a model that shifts its inputs may well pass it on.
    changed = [_altered(row, slice(part.start, part.stop - 1)) for part in (first, second)]
    is_float32 = state.precision == Precision.FP32 and all(item.element_size() > 2 for item in model.parameters())

    def gaps(batches: list[list[dict[str, Any]]]) -> list[float]:
        """Returns, for each later batch, how far the output for the second document is from the first batch's."""
        plain, *others = (
            _output_for(second, model, join_batches(each, np.arange(len(each)), PaddedFields())) for each in batches
        )
        return [float((other - plain).abs().max()) for other in others]

    with without_a_trace(model, state):
        after_other, own = gaps([[each, *[row] * (rows - 1)] for each in (row, *changed)])
        # Rounding is measured, by changing another row, since a fixed allowance for it would hide small leaks.
        rounding = 0 if is_float32 else max(gaps([[row, each] for each in (row, *changed, _altered(row, slice(None)))]))
    noise = max(_LEAST_NOISE * own, min(_NOISE_MARGIN * rounding, _MOST_NOISE * own))
    if is_telling and after_other > noise:
        raise DataError(
            f"{type(getattr(model, 'model', model)).__name__} lets the documents of a packed row see each other: "
            "changing one changed its output for the next. It must attend only within a run of position_ids. A "
            "Hugging Face model that can needs use_cache=False and no attention_mask, as hf_causal_lm gives it. "
            "Otherwise, train without packing: use bucket=True."
        )


def _two_documents(batch: Mapping[str, Any]) -> tuple[dict[str, Any], slice, slice, bool]:
    """Returns a row, two neighbouring documents in it, and whether a leak between them would be the model's fault.

    Only the second carries loss. If no row has two, one is cut in half, which other fields would not know of.
    """
    rows, width = batch["input_ids"].shape
    found = next(_neighbours(batch["position_ids"]), None)
    at, first, second = found or (0, slice(0, width // 2), slice(width // 2, width))
    row = dict(copied(slice_rows(batch, at, at + 1, rows)))
    if found is None:
        row["position_ids"][0] = torch.cat([torch.arange(part.stop - part.start) for part in (first, second)])
        row.pop("attention_mask", None)
    if "labels" in row and row["labels"].shape == row["input_ids"].shape:
        row["labels"] = torch.full_like(row["labels"], IGNORED)
        row["labels"][:, second.start + 1 : second.stop] = row["input_ids"][:, second.start + 1 : second.stop]
    return row, first, second, found is not None or row.keys() <= _PACKED_FIELDS


def _neighbours(positions: torch.Tensor) -> Iterator[tuple[int, slice, slice]]:
    for at, row in enumerate(positions):
        starts = [*(row == 0).nonzero().flatten().tolist(), len(row)]
        for first, second in pairwise(slice(start, stop) for start, stop in pairwise(starts)):
            if first.stop - first.start > 1 and second.stop - second.start > 1:
                yield at, first, second


def _altered(row: dict[str, Any], part: slice) -> dict[str, Any]:
    row = dict(copied(row))
    ids = row["input_ids"]
    largest = max(1, int(ids.max()))
    ids[:, part] = torch.where(ids[:, part] == largest, 0, largest)
    return row


def _output_for(document: slice, model: Any, row: dict[str, Any]) -> torch.Tensor:
    """Returns the model's output at each of the document's positions in the first row, or else its loss."""
    shape, outputs = row["input_ids"].shape, model(row)
    for _, output in leaves(outputs):
        if torch.is_tensor(output) and output.is_floating_point() and output.shape[:2] == shape:
            return output[0, document].float()
    return torch.cat([part.float().flatten() for _, part in leaves(model.loss(outputs, row))])
