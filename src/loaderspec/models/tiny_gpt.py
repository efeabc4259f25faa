"""A small causal transformer."""

from typing import Any, Literal

import torch
from composer.metrics import LanguageCrossEntropy
from composer.models import ComposerModel
from torch import nn
from torch.nn import functional

from loaderspec._errors import DataError
from loaderspec.models._positions import Positions
from loaderspec.models._predicting import Columns, tokens_of

__all__ = ["tiny_gpt"]

_IGNORED = -100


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
    """In a YAML, `vocab_size`, `max_seq_len` and `features` default to the training data's."""
    if d_model % n_heads:
        raise DataError(f"d_model ({d_model}) must be a multiple of n_heads ({n_heads}).")
    return _TinyGpt(vocab_size, max_seq_len, d_model, n_heads, n_layers, dropout, features)


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.mix = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, hidden: torch.Tensor, visible: torch.Tensor | None = None) -> torch.Tensor:
        query, key, value = self.attend(hidden).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, visible, is_causal=visible is None)
        hidden = hidden + self.project(attended.transpose(1, 2).flatten(2))
        return hidden + self.mix(hidden)


class _Blocks(nn.Sequential):
    """FSDP gathers a child's weights only when that child itself is called."""

    def forward(self, hidden: torch.Tensor, visible: torch.Tensor | None = None) -> torch.Tensor:
        for block in self:
            hidden = block(hidden, visible)
        return hidden


def _earlier_in_same_document(positions: torch.Tensor) -> torch.Tensor:
    """For each row, as [1, query, key]."""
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
        self.blocks = _Blocks(*(_Block(width, heads, dropout) for _ in range(layers)))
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
            return labels.long().masked_fill(batch["attention_mask"] == 0, _IGNORED)
        return functional.pad(labels[:, 1:], (0, 1), value=_IGNORED)

    def count_loss_tokens(self, batch: Any) -> int:
        return int((self._targets(batch) != _IGNORED).sum())

    def loss(self, outputs: torch.Tensor, batch: Any) -> torch.Tensor:
        return functional.cross_entropy(outputs.flatten(0, 1), self._targets(batch).flatten(), ignore_index=_IGNORED)

    def eval_forward(self, batch: Any, outputs: Any = None) -> torch.Tensor:
        return self(batch) if outputs is None else outputs

    def predict_rows(self, batch: Any, max_new_tokens: int) -> Columns:
        return tokens_of(self.forward(batch), batch.get("attention_mask") if self.features == "huggingface" else None)

    def get_metrics(self, is_train: bool = False) -> dict[str, Any]:
        return {} if is_train else {"LanguageCrossEntropy": LanguageCrossEntropy()}

    def update_metric(self, batch: Any, outputs: torch.Tensor, metric: Any) -> None:
        metric.update(outputs, self._targets(batch))
