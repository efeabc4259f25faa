"""One step's gradients, buffers and losses, gathered microbatch by microbatch."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from composer.core import State
from composer.utils import dist

from loaderspec._composer import Losses, device_of
from loaderspec.callbacks._plugin import edit_mark
from loaderspec.specs._runtime import Dealing
from loaderspec.trainer._exact.buffers import OtherBuffers, Statistics
from loaderspec.trainer._exact.exchange import Terms, TermsInStretches, add_terms
from loaderspec.trainer._exact.in_turn import ShardedGradients, TermsInTurn
from loaderspec.trainer._exact.refusals import refusal
from loaderspec.trainer._sharding import Unit, local_part, replicated_parameters


class _Report(NamedTuple):
    """What a rank tells the others, besides its sums."""

    # Each byte says whether this rank has one term: a parameter that no microbatch used keeps no gradient.
    has_term: bytes
    # Each microbatch's losses, by its index.
    losses: dict[int, dict[str, float]]
    other_buffers: dict[str, torch.Tensor | None]


class ExactStep:
    """Sums the microbatches of a global batch of `rows`. Make it before the first forward pass."""

    def __init__(self, state: State, rows: int, units: list[Unit], compares_values: bool) -> None:
        dealing = Dealing(state.device_train_microbatch_size, in_turn=state.fsdp_enabled)
        self._count = count = -(-rows // dealing.microbatch_size)
        self._device, self._compares_values = device_of(state), compares_values
        self._to_come = iter(dealing.indices(count, dist.get_global_rank(), dist.get_world_size()))
        self._trained = _trained_parameters(state)
        self._marks = list(map(self._mark_of, self._trained.values()))
        sharded = set(state.model.parameters()) - set(replicated_parameters(state.model)) if units else set()
        self._parameters = {name: item for name, item in self._trained.items() if item not in sharded}
        self._statistics, self._buffers = Statistics(state.model), OtherBuffers(state.model)
        self._like = {**self._parameters, **self._statistics.at_start}
        self._sums = TermsInTurn(count, self._like) if dealing.in_turn else TermsInStretches(count)
        self._sharded = ShardedGradients(units, count)
        self._shared: Terms = {}
        self._found: set[str] = set()
        self._losses: dict[int, Losses] = {}
        self._other_buffers: dict[str, torch.Tensor | None] = {}
        for parameter in self._trained.values():
            # Composer clears only the optimizer's.
            parameter.grad = None

    def add(self, losses: Losses) -> None:
        """Takes in the microbatch that has just run, and leaves the model as that found it."""
        self._check_parameters_unchanged()
        index, terms = next(self._to_come), self._take_gradients()
        self._sharded.end_pass(is_filler=index >= self._count)
        if index < self._count:
            terms |= self._statistics.moves(range(index, index + 1), self._count)
            self._found |= terms.keys()
            self._losses[index] = losses
        self._sums.add(index if index < self._count else None, terms)
        if index == 0:
            self._other_buffers = self._buffers.changes()
        self.restore_buffers()

    @contextmanager
    def shared_pass(self) -> Iterator[None]:
        """Surrounds a backward pass that is the same on all ranks. Its gradients are added once, after the tree's."""
        self._sharded.are_shared = True
        yield
        self._sharded.end_pass(is_filler=False)
        self._sharded.are_shared, self._shared = False, self._take_gradients()

    def restore_buffers(self) -> None:
        self._statistics.restore()
        self._buffers.restore()

    def finish(self) -> Losses:
        """Gives the model the global batch's gradients and buffers, and returns its losses."""
        self.close()
        losses = {index: {name: float(loss) for name, loss in each.items()} for index, each in self._losses.items()}
        has_term = bytes(name in self._found for name in self._like)
        reports = dist.all_gather_object(_Report(has_term, losses, self._other_buffers))
        anywhere = map(any, zip(*{report.has_term for report in reports}))
        wanted = {name: tensor for (name, tensor), is_used in zip(self._like.items(), anywhere) if is_used}

        total = add_terms(self._sums.total(wanted), self._shared)
        for name, parameter in self._parameters.items():
            if name in total:
                parameter.grad = _laid_out_as(parameter, total.pop(name))
        self._sharded.finish(self._device)
        self._statistics.add(total)
        self._buffers.apply(reports[0].other_buffers, self._device)

        by_index = {index: each for report in reports for index, each in report.losses.items()}
        summed: dict[str, float] = defaultdict(float)
        for name, loss in (item for index in sorted(by_index) for item in by_index[index].items()):
            summed[name] += loss
        return {name: torch.tensor(loss, device=self._device) for name, loss in summed.items()}

    def close(self) -> None:
        """Gives FSDP its gradients back. It may be called again."""
        self._sharded.close()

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

    def _mark_of(self, parameter: torch.Tensor) -> tuple[int, int]:
        """Returns a mark that a write changes. FSDP2 itself writes to the inner tensor, so there only values count."""
        return parameter._version, edit_mark(local_part(parameter), self._compares_values)[1]

    def _check_parameters_unchanged(self) -> None:
        for (name, parameter), mark in zip(self._trained.items(), self._marks):
            if self._mark_of(parameter) != mark:
                raise refusal(f"a change to {name} during a microbatch", "Change it after the optimizer's step")


def _trained_parameters(state: State) -> dict[str, torch.Tensor]:
    """Returns the trained parameters by name: the model's, a tied one once, and any that only the optimizer has."""
    names = {parameter: name for name, parameter in state.model.named_parameters()}
    optimized = (parameter for item in state.optimizers for group in item.param_groups for parameter in group["params"])
    for index, parameter in enumerate(optimized):
        names.setdefault(parameter, f"the optimizer's parameter {index}")
    return {name: parameter for parameter, name in names.items() if parameter.requires_grad}


def _laid_out_as(parameter: torch.Tensor, flat: torch.Tensor) -> torch.Tensor:
    gradient = flat.view(parameter.shape)
    return gradient if parameter.is_contiguous() else torch.empty_like(parameter).copy_(gradient)
