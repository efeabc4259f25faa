"""Trying whether a model keeps the documents of a packed row apart."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from composer.core import Precision, State, get_precision_context

from loaderspec._errors import DataError
from loaderspec.callbacks._plugin.tokenizers import unwrapped_model
from loaderspec.specs._batch import IGNORED, copied, leaves, slice_rows
from loaderspec.specs._contract import restore_generators, save_generators

_PACKED_FIELDS = {"input_ids", "labels", "position_ids"}
# As a share of what a document's own tokens change. Kernels that route tokens to experts round by their neighbours.
_FLOAT32_NOISE, _HALF_NOISE = 1e-4, 2e-2


def check_documents_stay_apart(state: State) -> None:
    """Changes one document of the batch in hand, and refuses a model whose output for the next one follows.

    It always runs the model three times, since under FSDP all ranks must.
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
    with _without_a_trace(model, state):
        # A document's last token stays, since a model that shifts its inputs may well pass it on.
        plain, after_other, own = (
            _output_for(second, model, _altered(row, slice(part.start, part.stop - 1)))
            for part in (slice(0, 1), first, second)
        )
    is_float32 = state.precision == Precision.FP32 and all(item.element_size() > 2 for item in model.parameters())
    noise = (_FLOAT32_NOISE if is_float32 else _HALF_NOISE) * (own - plain).abs().max()
    if is_telling and (after_other - plain).abs().max() > noise:
        raise DataError(
            f"{type(getattr(model, 'model', model)).__name__} lets the documents of a packed row see each other: "
            "changing one changed its output for the next. It must attend only within a run of position_ids. A "
            "Hugging Face model that can needs use_cache=False and no attention_mask, as hf_causal_lm gives it. "
            "Otherwise, train without packing: use bucket=True."
        )


def _two_documents(batch: Mapping[str, Any]) -> tuple[dict[str, Any], slice, slice, bool]:
    """A row, two neighbours in it of which the second alone carries loss, and whether all its fields know of them."""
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
    """What the model gives at each of the document's positions, or else its loss."""
    shape, outputs = row["input_ids"].shape, model(row)
    for _, output in leaves(outputs):
        if torch.is_tensor(output) and output.is_floating_point() and output.shape[:2] == shape:
            return output[:, document].float()
    return torch.cat([part.float().flatten() for _, part in leaves(model.loss(outputs, row))])


@contextmanager
def _without_a_trace(model: torch.nn.Module, state: State) -> Iterator[None]:
    generators, modes = save_generators(device=True), [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), get_precision_context(state.precision, state.precision_config):
            yield
    finally:
        # Casts that autocast keeps from a pass without gradients would cut the next pass off from the weights.
        torch.clear_autocast_cache()
        restore_generators(generators)
        for module, was_training in modes:
            module.training = was_training
