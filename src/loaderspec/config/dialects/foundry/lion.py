"""The Lion optimizer (Chen et al., 2023), with weight decay as LLM Foundry scales it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch


class DecoupledLionW(torch.optim.Optimizer):
    """Lion, which moves each weight by `lr` in the direction of the sign of its smoothed gradient.

    Args:
        params: The parameters to update, or groups of them.
        betas: The share of the momentum that is kept in a step's direction, and in the momentum itself.
        weight_decay: The share of each weight that a step removes. It follows the schedule, but is not scaled by `lr`.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
    ) -> None:
        if lr <= 0 or not all(0 <= beta <= 1 for beta in betas):
            raise ValueError(f"lr must be positive and betas from 0 to 1, not {lr} and {betas}.")
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})
        for group in self.param_groups:
            group["initial_lr"] = group["lr"]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            kept = 1 - group["lr"] / group["initial_lr"] * group["weight_decay"]
            for weights in (item for item in group["params"] if item.grad is not None):
                if "exp_avg" not in (state := self.state[weights]):
                    state["exp_avg"] = torch.zeros_like(weights)
                direction = state["exp_avg"].lerp(weights.grad, 1 - group["betas"][0]).sign()
                weights.mul_(kept).sub_(direction, alpha=group["lr"])
                state["exp_avg"].lerp_(weights.grad, 1 - group["betas"][1])
        return loss
