"""Learned position embeddings."""

import torch
from torch import nn


class Positions(nn.Module):
    """Adds them in a `forward` of its own: FSDP gathers a child's weights only around that."""

    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.length, self.weight = length, nn.Parameter(torch.empty(length, width).normal_())

    def forward(self, hidden: torch.Tensor, positions: torch.Tensor | None = None) -> torch.Tensor:
        if positions is None:
            return hidden + self.weight[: hidden.shape[1]]
        return hidden + nn.functional.embedding(positions, self.weight)
