"""Embeddings and a small MLP, for tables."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from composer.models import ComposerModel
from torch import nn
from torch.nn import functional
from torchmetrics import MeanSquaredError
from torchmetrics.classification import BinaryAUROC

from loaderspec._errors import DataError, check_choice
from loaderspec.models._predicting import Predictions

__all__ = ["tabular_mlp"]


def tabular_mlp(
    *,
    cardinalities: dict[str, int],
    continuous: dict[str, int],
    task: Literal["regression", "binary"] = "regression",
    embedding_dim: int = 16,
    hidden: Sequence[int] = (64, 32),
    dropout: float = 0.1,
    num_classes: int | None = None,
) -> ComposerModel:
    """Returns a model that predicts one label from a table's columns. A feature that is NaN counts as 0.

    Args:
        cardinalities: The number of ids in each categorical column. In a YAML it comes from the training data.
        continuous: The number of values that each other column has in a row. That comes from the data too.
        task: "regression" predicts a number, and "binary" the probability of class 1.
        embedding_dim, hidden: The width of each categorical column's embedding, and of each hidden layer.
        dropout: The share of hidden activations that are dropped in training.
        num_classes: The data's, if its labels are text. More than two are refused.
    """
    check_choice("task", task, ("regression", "binary"))
    if num_classes is not None and num_classes > 2:
        raise DataError(
            f"tabular_mlp predicts a number or one of two classes, but the labels are {num_classes} classes. Name "
            "another column in labels, or use a model of your own."
        )
    bags = _Bags(cardinalities, embedding_dim)
    widths = [len(cardinalities) * embedding_dim + sum(continuous.values()), *hidden]
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU(), nn.Dropout(dropout))]
    return _TabularMlp(bags, list(continuous), nn.Sequential(*layers, nn.Linear(widths[-1], 1)), task == "binary")


class _Bags(nn.Module):
    """Embeds each categorical column. It has a `forward`, since FSDP gathers a child's weights only around that."""

    def __init__(self, sizes: dict[str, int], width: int) -> None:
        super().__init__()
        self.columns = list(sizes)
        for index, size in enumerate(sizes.values()):
            self.add_module(str(index), nn.EmbeddingBag(size, width))
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.05)

    def forward(self, features: Any) -> list[torch.Tensor]:
        return [
            bag(features[name].long().reshape(len(features[name]), -1))
            if name in features
            else bag(features[f"{name}__values"].long(), features[f"{name}__offsets"][:-1])
            for name, bag in zip(self.columns, self.children())
        ]


class _TabularMlp(ComposerModel):
    def __init__(self, bags: _Bags, continuous: list[str], mlp: nn.Module, is_binary: bool) -> None:
        super().__init__()
        self.bags, self.continuous, self.mlp, self.is_binary = bags, continuous, mlp, is_binary

    def forward(self, batch: Any) -> torch.Tensor:
        features = batch[0]
        parts = self.bags(features)
        for name in self.continuous:
            # A signed logarithm tames counts without needing statistics of the data.
            values = features[name].float().nan_to_num(0).reshape(len(features[name]), -1)
            parts.append(values.sign() * values.abs().log1p() / 4)
        return self.mlp(torch.cat(parts, dim=1)).squeeze(1)

    def _labels(self, batch: Any) -> torch.Tensor:
        if not torch.is_tensor(batch[1]) or batch[1].numel() != len(batch[1]):
            raise DataError("tabular_mlp predicts one number for each row. Name exactly one in the dataset's labels.")
        labels: torch.Tensor = batch[1].float().reshape(-1)
        is_usable = (labels >= 0) & (labels <= 1) if self.is_binary else labels.isfinite()
        if not is_usable.all():
            remedy = "Set the dataset's missing_labels to 'skip'"
            if labels.isfinite().all():
                remedy = "Binary labels are 0 and 1, which text becomes if no Categorify names its column"
            raise DataError(f"tabular_mlp cannot use the label {labels[~is_usable][0].item():g}. {remedy}.")
        return labels

    def loss(self, outputs: torch.Tensor, batch: Any) -> torch.Tensor:
        loss = functional.binary_cross_entropy_with_logits if self.is_binary else functional.mse_loss
        return loss(outputs, self._labels(batch))

    def eval_forward(self, batch: Any, outputs: Any = None) -> torch.Tensor:
        return self(batch) if outputs is None else outputs

    def predict_rows(self, batch: Any, max_new_tokens: int) -> Predictions:
        scores = self.forward(batch).float()
        return {"prediction": scores.sigmoid() if self.is_binary else scores}

    def get_metrics(self, is_train: bool = False) -> dict[str, Any]:
        metric = BinaryAUROC() if self.is_binary else MeanSquaredError()
        return {} if is_train else {type(metric).__name__: metric}

    def update_metric(self, batch: Any, outputs: torch.Tensor, metric: Any) -> None:
        labels = self._labels(batch)
        metric.update(*((outputs.sigmoid(), labels.long()) if self.is_binary else (outputs, labels)))
