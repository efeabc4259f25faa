"""Direct preference optimisation (Rafailov et al., 2023)."""

import copy
import re
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, Self

import torch
from torch.nn import functional
from torchmetrics import MeanMetric

from loaderspec._errors import DataError
from loaderspec._weight_names import WRAPPERS
from loaderspec.models._adapters import add_copy_of_adapter, as_at_start, name_of_original
from loaderspec.models._predicting import Predictions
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
    """A causal model whose reward for an answer is `beta` times the rise in its log-likelihood since step 0."""

    def __init__(self, model: Any, tokenizer: Any, beta: float) -> None:
        if has_adapters := hasattr(model, "peft_config"):
            # The weights beneath adapters never change, so the reference needs a copy of the adapters alone.
            add_copy_of_adapter(model)
        metrics = [PreferenceLoss(), RewardAccuracy(), RewardMargin()]
        super().__init__(model, tokenizer, shift_labels=True, metrics=metrics)
        self.beta = beta
        self.reference = None if has_adapters else copy.deepcopy(model).requires_grad_(False)
        if has_adapters:
            self.begin_run()
        # The hook gets the reference's tensors now, since FSDP cannot give them in the middle of a load.
        own = {name: value for name, value in self.state_dict().items() if _original_of(name) != name}
        as_built = {name: value.clone() if has_adapters and not value.is_meta else None for name, value in own.items()}
        self.register_load_state_dict_pre_hook(partial(_with_a_reference, as_built))
        self.train()

    @torch.no_grad()
    def begin_run(self) -> None:
        """Copies the model's weights to the reference. The Trainer calls it at step 0, after loading any weights."""
        tensors = {WRAPPERS.sub("", name): tensor for name, tensor in (*self.named_parameters(), *self.named_buffers())}
        for name, tensor in tensors.items():
            if (original := _original_of(name)) != name:
                tensor.copy_(tensors[original])

    def train(self, mode: bool = True) -> Self:
        """Keeps dropout off in either mode, since its noise in a whole answer's likelihood would swamp the reward."""
        super().train(False)
        self.training = mode
        return self

    def forward(self, batch: Any) -> dict[str, torch.Tensor]:
        if not isinstance(batch, Mapping) or "chosen_input_ids" not in batch:
            raise DataError("hf_dpo trains on chosen and rejected answers. Give it the preference dataset.")
        with (
            torch.no_grad(),
            as_at_start(self.model) if self.reference is None else nullcontext(self.reference) as reference,
        ):
            before = [_log_likelihood(reference, batch, side) for side in _SIDES]
        now = [_log_likelihood(self.model, batch, side) for side in _SIDES]
        return {f"{side}_reward": self.beta * (new - old) for side, new, old in zip(_SIDES, now, before)}

    def loss(self, outputs: Any, batch: Any) -> torch.Tensor:
        return self.row_losses(outputs, batch).mean()

    def row_losses(self, outputs: Any, batch: Any) -> torch.Tensor:
        return PreferenceLoss.of(_margins(outputs))

    def eval_forward(self, batch: Any, outputs: Any = None) -> Any:
        return self(batch) if outputs is None else outputs

    def update_metric(self, batch: Any, outputs: Any, metric: Any) -> dict[str, Any]:
        metric.update(metric.of(_margins(outputs).detach()))
        return {}

    def predict_rows(self, batch: Any, max_new_tokens: int) -> Predictions:
        return Dpo.forward(self, batch) if "chosen_input_ids" in batch else super().predict_rows(batch, max_new_tokens)


def _margins(outputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
    return outputs["chosen_reward"] - outputs["rejected_reward"]


def _log_likelihood(model: Any, batch: Mapping[str, torch.Tensor], side: str) -> torch.Tensor:
    """Returns the log-likelihood of each row's labelled tokens, taken together."""
    ids, mask, labels = (batch[f"{side}_{name}"] for name in ("input_ids", "attention_mask", "labels"))
    logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits[:, :-1]
    losses = functional.cross_entropy(logits.flatten(0, 1).float(), labels[:, 1:].flatten(), reduction="none")
    return -losses.view(len(ids), -1).sum(dim=1)


def _original_of(name: str) -> str:
    """Returns the name that a tensor of the reference has in the model. Other names stay as they are."""
    return re.sub(r"^reference\.", "model.", name_of_original(name))


def _with_a_reference(as_built: dict[str, Any], _: Any, weights: dict[str, Any], prefix: str, *__: Any) -> None:
    """A load hook for a checkpoint with no reference: it gets the loaded weights, or with adapters stays as built."""
    for name, built in as_built.items():
        if (original := prefix + _original_of(name)) in weights:
            weights.setdefault(prefix + name, weights[original] if built is None else built)
