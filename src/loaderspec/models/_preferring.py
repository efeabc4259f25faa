"""Direct preference optimisation (Rafailov et al., 2023)."""

import copy
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, Self

import torch
from torch.nn import functional
from torchmetrics import MeanMetric

from loaderspec._errors import DataError
from loaderspec.models._predicting import Columns
from loaderspec.models._wrapping import Wrapped

_SIDES = ("chosen", "rejected")


class PreferenceLoss(MeanMetric):
    @staticmethod
    def of(margins: torch.Tensor) -> torch.Tensor:
        return -functional.logsigmoid(margins)


class RewardAccuracy(MeanMetric):
    @staticmethod
    def of(margins: torch.Tensor) -> torch.Tensor:
        return (margins > 0).float()


class RewardMargin(MeanMetric):
    @staticmethod
    def of(margins: torch.Tensor) -> torch.Tensor:
        return margins


class Dpo(Wrapped):
    """An answer's reward is `beta` times how much likelier, in logarithms, it has become than it was at the start."""

    def __init__(self, model: Any, tokenizer: Any, beta: float) -> None:
        super().__init__(
            model, tokenizer, shift_labels=True, metrics=[PreferenceLoss(), RewardAccuracy(), RewardMargin()]
        )
        self.beta = beta
        # Beneath adapters, the starting weights are still there.
        self.reference = None if self.using_peft else copy.deepcopy(model).requires_grad_(False)
        if self.reference is not None:
            self.register_load_state_dict_pre_hook(_start_reference_from_model)
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Without dropout, whose noise in a whole answer's likelihood would swamp the reward."""
        super().train(False)
        self.training = mode
        return self

    def forward(self, batch: Any) -> dict[str, torch.Tensor]:
        if not isinstance(batch, Mapping) or "chosen_input_ids" not in batch:
            raise DataError("hf_dpo trains on chosen and rejected answers. Give it the preference dataset.")
        with torch.no_grad(), self.model.disable_adapter() if self.reference is None else nullcontext():
            before = [_log_likelihood(self.reference or self.model, batch, side) for side in _SIDES]
        now = [_log_likelihood(self.model, batch, side) for side in _SIDES]
        return {f"{side}_reward": self.beta * (new - old) for side, new, old in zip(_SIDES, now, before)}

    def loss(self, outputs: Any, batch: Any) -> torch.Tensor:
        return PreferenceLoss.of(_margins(outputs)).mean()

    def eval_forward(self, batch: Any, outputs: Any = None) -> Any:
        return self(batch) if outputs is None else outputs

    def update_metric(self, batch: Any, outputs: Any, metric: Any) -> dict[str, Any]:
        metric.update(metric.of(_margins(outputs).detach()))
        return {}

    def predict_rows(self, batch: Any, max_new_tokens: int) -> Columns:
        return Dpo.forward(self, batch) if "chosen_input_ids" in batch else super().predict_rows(batch, max_new_tokens)


def _margins(outputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
    return outputs["chosen_reward"] - outputs["rejected_reward"]


def _log_likelihood(model: Any, batch: Mapping[str, torch.Tensor], side: str) -> torch.Tensor:
    """Of each row's labelled tokens together."""
    ids, mask, labels = (batch[f"{side}_{name}"] for name in ("input_ids", "attention_mask", "labels"))
    logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits[:, :-1]
    losses = functional.cross_entropy(logits.flatten(0, 1).float(), labels[:, 1:].flatten(), reduction="none")
    return -losses.view(len(ids), -1).sum(dim=1)


def _start_reference_from_model(_: Any, weights: dict[str, Any], prefix: str, *__: Any) -> None:
    """For the checkpoint of a model that was fine-tuned without one."""
    if not any(name.startswith(f"{prefix}reference.") for name in weights):
        own = {name: value for name, value in weights.items() if name.startswith(f"{prefix}model.")}
        weights.update(
            {name.replace(f"{prefix}model.", f"{prefix}reference.", 1): value for name, value in own.items()}
        )
