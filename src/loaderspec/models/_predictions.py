"""A model's scores as the columns that `loaderspec predict` writes."""

from typing import Any

import torch

# For each name, one value a row.
Columns = dict[str, Any]


def classes_of(logits: torch.Tensor) -> Columns:
    """One score a row is a regression's."""
    if logits.shape[1] == 1:
        return {"prediction": logits[:, 0].float()}
    return {"prediction": logits.argmax(dim=1), "probabilities": logits.float().softmax(dim=1)}


def tokens_of(logits: torch.Tensor, is_real: torch.Tensor | None) -> Columns:
    """The likeliest token at each position that is not padding."""
    ids = logits.argmax(dim=2)
    return {
        "token_ids": ids.tolist() if is_real is None else [row[real != 0].tolist() for row, real in zip(ids, is_real)]
    }
