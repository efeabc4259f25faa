"""A small causal transformer."""

from typing import Any, Literal

import torch
from composer.metrics import LanguageCrossEntropy
from composer.models import ComposerModel
from torch import nn
from torch.nn import functional

from loaderspec._errors import DataError
from loaderspec.models._predicting import Predictions, tokens_of
from loaderspec.specs._batch import IGNORED

__all__ = ["tiny_gpt"]


def tiny_gpt(
    *,
    vocab_size: int,
    max_seq_len: int,
    d_model: int = 96,
    n_heads: int = 4,
    n_layers: int = 2,
    dropout: float = 0.05,
    features: Literal["huggingface", "cerebras"] = "huggingface",
) -> ComposerModel:
    """Returns a small causal transformer, which keeps the documents of a packed row apart.

    Args:
        vocab_size, max_seq_len, features: In a YAML these default to the training data's.
        d_model, n_heads, n_layers: The model's width, its attention heads and its blocks.
        dropout: The share of each block's outputs that are dropped in training.
    """
    if d_model % n_heads:
        raise DataError(f"d_model ({d_model}) must be a multiple of n_heads ({n_heads}).")
    return _TinyGpt(vocab_size, max_seq_len, d_model, n_heads, n_layers, dropout, features)


class Positions(nn.Module):
    """Adds learned position embeddings. It has a `forward`, since FSDP gathers a child's weights only around that."""

    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.length, self.weight = length, nn.Parameter(torch.empty(length, width).normal_())

    def forward(self, hidden: torch.Tensor, positions: torch.Tensor | None = None) -> torch.Tensor:
        if positions is None:
            return hidden + self.weight[: hidden.shape[1]]
        return hidden + functional.embedding(positions, self.weight)


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        widen, narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mix = nn.Sequential(nn.LayerNorm(width), widen, nn.GELU(), narrow, nn.Dropout(dropout))

    def forward(self, hidden: torch.Tensor, visible: torch.Tensor | None = None) -> torch.Tensor:
        query, key, value = self.attend(hidden).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, visible, is_causal=visible is None)
        hidden = hidden + self.project(attended.transpose(1, 2).flatten(2))
        return hidden + self.mix(hidden)


class _Layers(nn.Sequential):
    """Runs the layers in a `forward` of its own, since FSDP gathers a child's weights only around that."""

    def forward(self, hidden: torch.Tensor, visible: torch.Tensor | None = None) -> torch.Tensor:
        for block in self:
            hidden = block(hidden, visible)
        return hidden


def _earlier_in_same_document(positions: torch.Tensor) -> torch.Tensor:
    """Returns which keys each query may attend to, as a mask of shape [rows, 1, queries, keys]."""
    documents = (positions == 0).cumsum(dim=1)
    return (documents[:, None, :, None] == documents[:, None, None, :]).tril()


class _TinyGpt(ComposerModel):
    def __init__(
        self, vocab_size: int, length: int, width: int, heads: int, layers: int, dropout: float, features: str
    ) -> None:
        super().__init__()
        self.features = features
        self.tokens, self.positions = nn.Embedding(vocab_size, width), Positions(length, width)
        for embedding in self.tokens, self.positions:
            nn.init.normal_(embedding.weight, std=0.1)
        self.blocks = _Layers(*(_Layer(width, heads, dropout) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size))

    def forward(self, batch: Any) -> torch.Tensor:
        ids = batch["input_ids"]
        if int(ids.max()) >= self.tokens.num_embeddings or ids.shape[1] > self.positions.length:
            raise DataError(
                f"The batch has rows of {ids.shape[1]} tokens with ids up to {int(ids.max())}, which do not fit "
                f"max_seq_len={self.positions.length} and vocab_size={self.tokens.num_embeddings}. Raise them."
            )
        positions = batch.get("position_ids")
        visible = None if positions is None else _earlier_in_same_document(positions)
        return self.head(self.blocks(self.positions(self.tokens(ids), positions), visible))

    def _targets(self, batch: Any) -> torch.Tensor:
        labels = batch["labels"]
        found = "cerebras" if labels.dtype == torch.int32 else "huggingface"
        if found != self.features:
            raise DataError(
                f"The model expects {self.features} features, but {labels.dtype} labels are {found}'s: they would "
                "not be shifted exactly once. Give the model and the dataset the same `features`."
            )
        if found == "cerebras":
            return labels.long().masked_fill(batch["attention_mask"] == 0, IGNORED)
        return functional.pad(labels[:, 1:], (0, 1), value=IGNORED)

    def count_loss_tokens(self, batch: Any) -> int:
        return int((self._targets(batch) != IGNORED).sum())

    def loss(self, outputs: torch.Tensor, batch: Any) -> torch.Tensor:
        return functional.cross_entropy(outputs.flatten(0, 1), self._targets(batch).flatten(), ignore_index=IGNORED)

    def eval_forward(self, batch: Any, outputs: Any = None) -> torch.Tensor:
        return self(batch) if outputs is None else outputs

    def predict_rows(self, batch: Any, max_new_tokens: int) -> Predictions:
        return tokens_of(self.forward(batch), batch.get("attention_mask") if self.features == "huggingface" else None)

    def get_metrics(self, is_train: bool = False) -> dict[str, Any]:
        return {} if is_train else {"LanguageCrossEntropy": LanguageCrossEntropy()}

    def update_metric(self, batch: Any, outputs: torch.Tensor, metric: Any) -> None:
        metric.update(outputs, self._targets(batch))
