"""One step's gradients, buffers and losses, gathered microbatch by microbatch."""

from collections import defaultdict
from typing import NamedTuple

import torch
from composer.core import State
from composer.utils import dist

from loaderspec.callbacks._plugin import edit_mark
from loaderspec.specs._runtime import microbatches_of
from loaderspec.trainer._exact.buffers import OtherBuffers, Statistics
from loaderspec.trainer._exact.exchange import Terms, add_terms, sum_over_ranks
from loaderspec.trainer._exact.refusals import refusal
from loaderspec.trainer._exact.tree import PartialSums

Losses = dict[str, torch.Tensor]


class _Report(NamedTuple):
    """What a rank tells the others, besides its sums."""

    # For each term that it could have, whether it has: a parameter that no microbatch used keeps no gradient.
    has_term: bytes
    losses: list[dict[str, float]]
    other_buffers: dict[str, torch.Tensor | None]


class ExactStep:
    """Made before the first forward pass of a global batch of `count` microbatches."""

    def __init__(self, state: State, count: int, compares_values: bool) -> None:
        self._count, self._device, self._compares_values = count, state.device._device, compares_values
        # A rank that has none runs filler.
        self._to_come = iter(microbatches_of(count, dist.get_global_rank(), dist.get_world_size()))
        self._parameters = _trained_parameters(state)
        self._marks = [edit_mark(parameter, compares_values) for parameter in self._parameters.values()]
        self._statistics, self._buffers = Statistics(state.model), OtherBuffers(state.model)
        self._sums = PartialSums(count, add_terms)
        self._losses: list[Losses] = []
        self._other_buffers: dict[str, torch.Tensor | None] = {}
        for parameter in self._parameters.values():
            # Composer clears only the optimizer's.
            parameter.grad = None

    def add(self, losses: Losses) -> None:
        """Take in the microbatch that has just run, and leave the model as it found it."""
        self._check_parameters_unchanged()
        gradients = self._take_gradients()
        if (index := next(self._to_come, None)) is not None:
            self._sums.push(range(index, index + 1), gradients | self._statistics.moves(index, self._count))
            self._losses.append(losses)
        if index == 0:
            self._other_buffers = self._buffers.changes()
        self.restore_buffers()

    def restore_buffers(self) -> None:
        self._statistics.set({})
        self._buffers.restore()

    def finish(self) -> Losses:
        """Give the model the global batch's gradients and buffers, and return its losses."""
        like = {**self._parameters, **self._statistics.at_start}
        has_term = bytes(any(name in terms for terms in self._sums.sums) for name in like)
        losses = [{name: float(loss) for name, loss in each.items()} for each in self._losses]
        reports = dist.all_gather_object(_Report(has_term, losses, self._other_buffers))
        anywhere = map(any, zip(*{report.has_term for report in reports}))
        like = {name: tensor for (name, tensor), is_used in zip(like.items(), anywhere) if is_used}

        total = sum_over_ranks(self._sums.sums, self._count, like)
        self._sums.sums.clear()
        for name, parameter in self._parameters.items():
            if name in total:
                parameter.grad = _laid_out_as(parameter, total.pop(name))
        self._statistics.set(total)
        self._buffers.apply(reports[0].other_buffers, self._device)

        summed: dict[str, float] = defaultdict(float)
        for name, loss in (item for report in reports for each in report.losses for item in each.items()):
            summed[name] += loss
        return {name: torch.tensor(loss, device=self._device) for name, loss in summed.items()}

    def _take_gradients(self) -> Terms:
        gradients, storages = {}, set()
        for name, parameter in self._parameters.items():
            gradient, parameter.grad = parameter.grad, None
            if gradient is None:
                continue
            if gradient.is_sparse:
                raise refusal(f"the sparse gradient of {name}", "Make it dense")
            # Autograd may give two parameters views of one tensor, and sums are made in place.
            storage = gradient.untyped_storage().data_ptr()
            gradients[name] = (gradient.clone() if storage in storages else gradient).detach().contiguous().view(-1)
            storages.add(storage)
        return gradients

    def _check_parameters_unchanged(self) -> None:
        for (name, parameter), mark in zip(self._parameters.items(), self._marks):
            if edit_mark(parameter, self._compares_values) != mark:
                raise refusal(f"a change to {name} during a microbatch", "Change it after the optimizer's step")


def _trained_parameters(state: State) -> dict[str, torch.Tensor]:
    """The model's, a tied one once, and any that only the optimizer has."""
    names = {parameter: name for name, parameter in state.model.named_parameters()}
    optimized = (parameter for item in state.optimizers for group in item.param_groups for parameter in group["params"])
    for index, parameter in enumerate(optimized):
        names.setdefault(parameter, f"the optimizer's parameter {index}")
    return {name: parameter for parameter, name in names.items() if parameter.requires_grad}


def _laid_out_as(parameter: torch.Tensor, flat: torch.Tensor) -> torch.Tensor:
    gradient = flat.view(parameter.shape)
    return gradient if parameter.is_contiguous() else torch.empty_like(parameter).copy_(gradient)
