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
from loaderspec.models._predicting import Columns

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
    """Predicts one label. In a YAML, each categorical column's ids and each other's width come from the data.

    So does `num_classes`, if the labels are text. A feature that is NaN counts as 0.
    """
    check_choice("task", task, ("regression", "binary"))
    if num_classes is not None and num_classes > 2:
        raise DataError(
            f"tabular_mlp predicts a number or one of two classes, but the labels are {num_classes} classes. Name "
            "another column in labels, or use a model of your own."
        )
    return _TabularMlp(cardinalities, continuous, task, embedding_dim, hidden, dropout)


class _Bags(nn.Module):
    """Called as one module: FSDP gathers a child's weights only around that child's own `forward`."""

    def __init__(self, sizes: dict[str, int], width: int) -> None:
        super().__init__()
        self.columns = list(sizes)
        for index, size in enumerate(sizes.values()):
            self.add_module(str(index), nn.EmbeddingBag(size, width))

    def forward(self, features: Any) -> list[torch.Tensor]:
        return [
            bag(features[name].long().reshape(len(features[name]), -1))
            if name in features
            else bag(features[f"{name}__values"].long(), features[f"{name}__offsets"][:-1])
            for name, bag in zip(self.columns, self.children())
        ]


class _TabularMlp(ComposerModel):
    def __init__(
        self,
        sizes: dict[str, int],
        continuous: dict[str, int],
        task: str,
        width: int,
        hidden: Sequence[int],
        dropout: float,
    ) -> None:
        super().__init__()
        self.continuous, self.is_binary = list(continuous), task == "binary"
        self.bags = _Bags(sizes, width)
        for parameter in self.bags.parameters():
            nn.init.normal_(parameter, std=0.05)
        widths = [len(sizes) * width + sum(continuous.values()), *hidden]
        layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU(), nn.Dropout(dropout))]
        self.mlp = nn.Sequential(*layers, nn.Linear(widths[-1], 1))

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

    def predict_rows(self, batch: Any, max_new_tokens: int) -> Columns:
        scores = self.forward(batch).float()
        return {"prediction": scores.sigmoid() if self.is_binary else scores}

    def get_metrics(self, is_train: bool = False) -> dict[str, Any]:
        metric = BinaryAUROC() if self.is_binary else MeanSquaredError()
        return {} if is_train else {type(metric).__name__: metric}

    def update_metric(self, batch: Any, outputs: torch.Tensor, metric: Any) -> None:
        labels = self._labels(batch)
        metric.update(*((outputs.sigmoid(), labels.long()) if self.is_binary else (outputs, labels)))
