"""A small network that forecasts the future of `windows` from their past."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from composer.models import ComposerModel
from torch import nn
from torchmetrics import MeanAbsoluteError, MeanSquaredError

from loaderspec._errors import DataError, listing
from loaderspec.models._predicting import Predictions
from loaderspec.specs._batch import leaves

__all__ = ["forecaster"]

# How many numbers sum up all the inputs at one step.
_CONTEXT_WIDTH = 8


def forecaster(
    *, past: int, future: int, inputs: Mapping[str, int], targets: Sequence[str], hidden: int = 128
) -> ComposerModel:
    """Returns a model that forecasts each target from its own past and a summary of all inputs.

    Each window is scaled by its own past. The loss is the squared error in the data's units, and skips any NaN.

    Args:
        past, future: The windows' numbers of steps. In a YAML they come from the training data, as the next two do.
        inputs: For each field that is measured, by its dotted name, how many numbers it has at one step.
        targets: The inputs to forecast, by their names or the ends of those. A table's labels, or else all, by default.
        hidden: The width of the hidden layer.
    """
    if future < 1:
        raise DataError("The windows have no future to forecast. Give windows a future of at least 1.")
    return _Forecaster(past, future, dict(inputs), [_full_name(name, inputs) for name in targets], hidden)


def _full_name(name: str, inputs: Mapping[str, int]) -> str:
    found = [full for full in inputs if name in (full, full.partition(".")[2])]
    if len(found) != 1:
        raise DataError(f"The target {name!r} is none of the inputs, which are {listing(inputs)}.")
    return found[0]


def _values(side: Any, names: Sequence[str]) -> torch.Tensor:
    """Returns these fields of a past or a future as [rows, steps, channels]."""
    fields = dict(leaves(side))
    if lacking := [name for name in names if not torch.is_tensor(fields.get(name))]:
        raise DataError(f"The forecaster needs {lacking[0]!r}, and the windows have {listing(fields)}.")
    return torch.cat([fields[name].float().reshape(*fields[name].shape[:2], -1) for name in names], dim=2)


def _standardised(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns each channel with a mean of 0 and a spread of 1 over the steps, then that mean and that spread."""
    mean = values.nanmean(dim=1, keepdim=True).nan_to_num(0)
    spread = (values - mean).square().nanmean(dim=1, keepdim=True).nan_to_num(0).sqrt()
    # A past that is flat may still have a future that is not.
    spread = torch.where(spread > 1e-6 * mean.abs(), spread, mean.abs().clamp(min=1) / 100)
    return ((values - mean) / spread).nan_to_num(0), mean, spread


class _Forecaster(ComposerModel):
    def __init__(self, past: int, future: int, inputs: dict[str, int], targets: list[str], hidden: int) -> None:
        super().__init__()
        self.inputs, self.targets = inputs, targets
        self.linear, self.own = nn.Linear(past, future), nn.Linear(past, hidden)
        self.context = nn.Sequential(
            nn.Linear(sum(inputs.values()), _CONTEXT_WIDTH), nn.Flatten(), nn.Linear(past * _CONTEXT_WIDTH, hidden)
        )
        self.of_channel = nn.Parameter(torch.zeros(sum(inputs[name] for name in targets), hidden))
        self.head = nn.Sequential(nn.GELU(), nn.Linear(hidden, future))

    def forward(self, batch: Any) -> torch.Tensor:
        own, mean, spread = _standardised(_values(batch[0], self.targets))
        by_channel, context = own.transpose(1, 2), self.context(_standardised(_values(batch[0], list(self.inputs)))[0])
        forecast = self.linear(by_channel) + self.head(self.own(by_channel) + context[:, None] + self.of_channel)
        return forecast.transpose(1, 2).float() * spread + mean

    def loss(self, outputs: torch.Tensor, batch: Any) -> torch.Tensor:
        truth = _values(batch[1], self.targets)
        is_known = ~truth.isnan()
        errors = ((outputs - truth.nan_to_num(0)) * is_known).square()
        return (errors.sum(dim=(1, 2)) / is_known.sum(dim=(1, 2)).clamp(min=1)).mean()

    def eval_forward(self, batch: Any, outputs: Any = None) -> torch.Tensor:
        return self(batch) if outputs is None else outputs

    def get_metrics(self, is_train: bool = False) -> dict[str, Any]:
        return {} if is_train else {"MeanSquaredError": MeanSquaredError(), "MeanAbsoluteError": MeanAbsoluteError()}

    def update_metric(self, batch: Any, outputs: torch.Tensor, metric: Any) -> None:
        truth = _values(batch[1], self.targets).to(outputs.device)
        metric.update(outputs[~truth.isnan()], truth[~truth.isnan()])

    def predict_rows(self, batch: Any, max_new_tokens: int) -> Predictions:
        parts, past = self.forward(batch).split([self.inputs[name] for name in self.targets], 2), dict(leaves(batch[0]))
        shaped = [part.reshape(*part.shape[:2], *past[name].shape[2:]) for name, part in zip(self.targets, parts)]
        if len(shaped) == 1:
            return {"prediction": shaped[0]}
        return {f"predicted_{name.rpartition('.')[2]}": part for name, part in zip(self.targets, shaped)}
