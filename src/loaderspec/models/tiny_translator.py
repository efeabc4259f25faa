"""A small encoder-decoder transformer."""

from typing import Any

import torch
from composer.metrics import LanguageCrossEntropy
from composer.models import ComposerModel
from torch import nn

from loaderspec.models._predicting import Predictions, up_to_end
from loaderspec.models.tiny_gpt import Positions

__all__ = ["tiny_translator"]


def tiny_translator(
    *,
    src_vocab_size: int,
    tgt_vocab_size: int,
    max_seq_len: int,
    pad_idx: int = 0,
    d_model: int = 64,
    n_heads: int = 4,
    n_layers: int = 1,
    dropout: float = 0.1,
) -> ComposerModel:
    """Returns a small encoder-decoder transformer for the batches of `translation.spec`.

    Args:
        src_vocab_size, tgt_vocab_size, max_seq_len, pad_idx: In a YAML these default to the training data's.
        d_model, n_heads, n_layers: The width, the attention heads, and the layers of the encoder and of the decoder.
        dropout: The share of activations that are dropped in training.
    """
    transformer = nn.Transformer(d_model, n_heads, n_layers, n_layers, 4 * d_model, dropout, batch_first=True)
    transformer.encoder.use_nested_tensor = False
    return _Translator(transformer, src_vocab_size, tgt_vocab_size, max_seq_len, pad_idx)


class _Translator(ComposerModel):
    def __init__(self, transformer: nn.Transformer, source_size: int, target_size: int, length: int, pad: int) -> None:
        super().__init__()
        self.transformer, self.pad, width = transformer, pad, transformer.d_model
        self.source, self.target = nn.Embedding(source_size, width), nn.Embedding(target_size, width)
        self.positions = Positions(length, width)
        self.head = nn.Linear(width, target_size)

    def forward(self, batch: Any) -> torch.Tensor:
        source, target = batch[0], batch[1][:, :-1]
        future = torch.ones(target.shape[1], target.shape[1], dtype=torch.bool, device=target.device).triu(1)
        hidden = self.transformer(
            self.positions(self.source(source)),
            self.positions(self.target(target)),
            tgt_mask=future,
            src_key_padding_mask=source == self.pad,
            memory_key_padding_mask=source == self.pad,
        )
        return self.head(hidden)

    def count_loss_tokens(self, batch: Any) -> int:
        return int((batch[1][:, 1:] != self.pad).sum())

    def loss(self, outputs: torch.Tensor, batch: Any) -> torch.Tensor:
        return nn.functional.cross_entropy(outputs.flatten(0, 1), batch[1][:, 1:].flatten(), ignore_index=self.pad)

    def eval_forward(self, batch: Any, outputs: Any = None) -> torch.Tensor:
        return self(batch) if outputs is None else outputs

    def predict_rows(self, batch: Any, max_new_tokens: int) -> Predictions:
        """Translates greedily. Of the batch's target it reads only the start and end tokens."""
        source, target = batch
        end, made = int(target[0][target[0] != self.pad][-1]), target[:, :1]
        while made.shape[1] <= min(max_new_tokens, self.positions.length) and not (made == end).any(dim=1).all():
            # `forward` leaves out the target's last token.
            scores = self.forward((source, nn.functional.pad(made, (0, 1))))
            made = torch.cat([made, scores[:, -1:].argmax(dim=2)], dim=1)
        return {"token_ids": [up_to_end(ids[1:], [end]) for ids in made.cpu().numpy()]}

    def get_metrics(self, is_train: bool = False) -> dict[str, Any]:
        return {} if is_train else {"LanguageCrossEntropy": LanguageCrossEntropy(ignore_index=self.pad)}

    def update_metric(self, batch: Any, outputs: torch.Tensor, metric: Any) -> None:
        metric.update(outputs, batch[1][:, 1:].contiguous())
