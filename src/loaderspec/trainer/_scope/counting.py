"""What a model's loss averages over, where the model knows that better than the data does."""

from collections.abc import Mapping
from typing import Any

import torch
from composer.models import HuggingFaceModel
from composer.models.huggingface import maybe_get_underlying_model

from loaderspec.callbacks._plugin import LoaderData
from loaderspec.specs._batch import IGNORED, Batch, count_shifted_labels
from loaderspec.specs._contract import Counter


def models_counter(model: Any, data: LoaderData, batch: Batch) -> Counter | None:
    """None where the data's own count, or its rows, should stand. `batch` shows which fields there are."""
    if data.was_given_a_counter:
        return None
    if callable(own := getattr(model, "count_loss_tokens", None)):
        return None if data.token_counter else own
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not isinstance(model, HuggingFaceModel) or not torch.is_tensor(labels) or labels.is_floating_point():
        return None
    if data.token_counter and not _has_transformers_loss(model):
        return None
    return count_shifted_labels if model.shift_labels and labels.ndim > 1 else _count_labels


def _count_labels(batch: Batch) -> int:
    return int((batch["labels"] != IGNORED).sum())


def _has_transformers_loss(model: HuggingFaceModel) -> bool:
    inner = maybe_get_underlying_model(getattr(model.model, "_fsdp_wrapped_module", model.model))
    is_theirs = inner.forward.__module__.startswith("transformers.")
    return is_theirs and getattr(model.loss, "__func__", None) is HuggingFaceModel.loss
