"""Turning a model's scores into the columns that `loaderspec predict` writes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from composer.models import ComposerClassifier

from loaderspec._errors import DataError
from loaderspec.specs._batch import leaves

# Columns by name, each with one value a row.
Predictions = dict[str, Any]


def predictions_of(model: Any, batch: Any, max_new_tokens: int) -> Predictions:
    """Returns what the model's `predict_rows` does, if it has that, or else the tensors that its `forward` does."""
    if hasattr(model, "predict_rows"):
        return model.predict_rows(batch, max_new_tokens)
    outputs = model.forward(batch)
    if isinstance(model, ComposerClassifier) and torch.is_tensor(outputs) and outputs.ndim == 2:
        return classes_of(outputs)
    named = [("prediction", outputs)] if torch.is_tensor(outputs) else leaves(outputs)
    columns = {name: value for name, value in named if torch.is_tensor(value) and value.ndim}
    if len(set(map(len, columns.values()))) == 1:
        return columns
    raise DataError(
        f"{type(model).__name__}.forward does not return tensors with one entry a row. Give it a method "
        "predict_rows(batch, max_new_tokens) that returns a dict of them."
    )


def classes_of(logits: torch.Tensor) -> Predictions:
    """Returns each row's likeliest class and all probabilities. With one score a row, it is a regression's value."""
    if logits.shape[1] == 1:
        return {"prediction": logits[:, 0].float()}
    return {"prediction": logits.argmax(dim=1), "probabilities": logits.float().softmax(dim=1)}


def tokens_of(logits: torch.Tensor, is_real: torch.Tensor | None) -> Predictions:
    """Returns the likeliest token at each position that is not padding."""
    ids = logits.argmax(dim=2).cpu().numpy()
    return {"token_ids": list(ids if is_real is None else map(np.compress, is_real.cpu().numpy() != 0, ids))}


def up_to_end(ids: np.ndarray, ends: Sequence[int | None]) -> np.ndarray:
    return ids[: next((at for at, token in enumerate(ids.tolist()) if token in ends), len(ids))]
