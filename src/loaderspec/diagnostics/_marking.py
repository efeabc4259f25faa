"""Showing which tokens of a causal model's row carry loss, and where its documents begin."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from loaderspec.diagnostics._comparing import as_array
from loaderspec.specs._batch import IGNORED, Sample, count_packed_tokens, is_dense
from loaderspec.specs._contract import Traits

Span = tuple[int, int]


class _Sequence(NamedTuple):
    """One sequence of tokens in a sample. `side` is the prefix of its fields' names, such as "chosen_" or ""."""

    side: str
    ids: torch.Tensor
    has_loss: np.ndarray
    documents: list[Span]

    def runs(self, start: int, stop: int) -> Iterator[Span]:
        """Yields the stretches between `start` and `stop` whose tokens all carry loss, or all carry none."""
        changes = start + 1 + np.flatnonzero(np.diff(self.has_loss[start:stop]))
        return pairwise([start, *changes.tolist(), stop])


def _sequences(sample: Sample, traits: Traits) -> Iterator[_Sequence]:
    fields = sample if isinstance(sample, Mapping) and not traits.masks_loss else {}
    for side in (str(name).removesuffix("input_ids") for name in fields if str(name).endswith("input_ids")):
        ids, labels = fields[f"{side}input_ids"], fields.get(f"{side}labels")
        if not (is_dense(ids) and is_dense(labels) and ids.ndim == 1 and labels.shape == ids.shape):
            continue
        # Only a causal model's labels repeat its ids.
        if ((labels != ids) & (labels != IGNORED)).any():
            continue
        if (positions := fields.get("position_ids")) is not None and traits.is_packed:
            stop = count_packed_tokens({"position_ids": positions[None]})
            bounds = [*np.flatnonzero(positions[:stop] == 0).tolist(), stop]
        else:
            real = np.flatnonzero(as_array(fields.get(f"{side}attention_mask", torch.ones_like(ids))))
            bounds = [int(real[0]), int(real[-1]) + 1] if len(real) else []
        yield _Sequence(side, ids, (labels != IGNORED).numpy(), list(pairwise(bounds)))


def spans_of(sample: Sample, traits: Traits) -> dict[str, Any]:
    found = {}
    for sequence in _sequences(sample, traits):
        runs = (run for document in sequence.documents for run in sequence.runs(*document))
        found[f"{sequence.side}documents"] = sequence.documents
        found[f"{sequence.side}loss"] = [run for run in runs if sequence.has_loss[run[0]]]
    return found


def marked_text(sample: Sample, traits: Traits) -> str | None:
    """Returns a line for each document, with `loss[...]` outside the quotes, where no text can imitate it."""
    sequences = list(_sequences(sample, traits))
    if not traits.is_packed and all(item.has_loss[slice(*span)].all() for item in sequences for span in item.documents):
        return None
    lines = []
    for sequence in sequences:
        for start, stop in sequence.documents:
            pieces = (_piece(sequence, run, traits) for run in sequence.runs(start, stop))
            lines.append(f"\n  {sequence.side.rstrip('_') or 'document'} at {start}: {' '.join(pieces)}")
    return "".join(lines)


def _piece(sequence: _Sequence, run: Span, traits: Traits) -> str:
    ids = sequence.ids[slice(*run)]
    text = repr((traits.decode and traits.decode({"input_ids": ids})) or ids.tolist())
    return f"loss[{text}]" if sequence.has_loss[run[0]] else text
