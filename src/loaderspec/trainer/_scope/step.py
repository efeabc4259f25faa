"""One training step whose loss is of the whole global batch.

Each microbatch runs forward without gradients. The loss is taken over all their outputs, and differentiated as far as
those. Each microbatch then runs again, with the same random numbers, and goes backward from its slice of that gradient.
A rank that has one microbatch keeps its graph instead, and runs it once.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from composer.core import Engine, Event, State, get_precision_context
from composer.utils import dist, ensure_tuple
from torchmetrics import Metric

from loaderspec._composer import Losses, device_of
from loaderspec._errors import DataError
from loaderspec.callbacks._plugin import LoaderData, Microbatch, ranks_per_batch
from loaderspec.specs._batch import Batch, copied, map_tensors
from loaderspec.specs._contract import Restore, save_generators
from loaderspec.specs._runtime import to_device
from loaderspec.trainer._exact import ExactStep, Statistics
from loaderspec.trainer._replicas import on_any_rank, sum_in_place
from loaderspec.trainer._scope.deferred import Unreadable
from loaderspec.trainer._scope.gathering import Gathering, Part
from loaderspec.trainer._scope.passes import Runner, detached, tensors_in
from loaderspec.trainer._scope.snapshot import Snapshot, refill

# This is a share of the outputs' norm. In half precision, kernels may round otherwise when they keep no graph.
_REPLAY_TOLERANCE = 0.05
_RETURN_IT = "which holds only one microbatch's values and no gradient. Return it from forward instead."


def named_losses(loss: Any) -> Losses:
    """Returns a loss's parts under the names that Composer gives them. "total" is the one that is trained on."""
    parts = ensure_tuple(loss)
    named = loss if isinstance(loss, dict) else {f"loss{at}": part for at, part in enumerate(parts) if len(parts) > 1}
    total = named["total"] if "total" in named else sum(part.mean().float() for part in parts)
    return {name: value.mean() for name, value in {**named, "total": total}.items()}


class _Replay(NamedTuple):
    """What it takes to run a microbatch again, and the outputs that it gave."""

    microbatch: Microbatch
    inputs: Batch
    restore_generators: Restore
    outputs: Any


class _Keeper:
    """Keeps a batch as it is now, off the device. A tensor that nothing has changed is not copied."""

    def __init__(self, on_device: Batch, as_loaded: Batch) -> None:
        pairs = zip(tensors_in(on_device), tensors_in(as_loaded))
        self._kept = {id(tensor): (tensor, tensor._version, original) for tensor, original in pairs}

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, Unreadable):
            return tensor
        if id(tensor) not in self._kept or self._kept[id(tensor)][1] != tensor._version:
            self._kept[id(tensor)] = tensor, tensor._version, tensor.detach().to("cpu", copy=True)
        return self._kept[id(tensor)][2]


class WholeBatchStep:
    """Runs one step. Make it before the first forward pass. Under `bit_exact`, `exact` sums its gradients."""

    def __init__(
        self, state: State, engine: Engine, model: Any, data: LoaderData, runner: Runner, exact: ExactStep | None
    ) -> None:
        self._state, self._engine, self._model, self._data = state, engine, model, data
        self._runner, self._exact = runner, exact
        # A pass without gradients may round differently, so under bit_exact every world runs both.
        self._runs_once = len(data.microbatches) == 1 and exact is None
        self.is_alone = self._runs_once and dist.get_world_size() == 1
        self._start = None if self.is_alone else Snapshot(model)
        self._statistics = Statistics(model) if exact is None and dist.get_world_size() > 1 else None
        self._parts: list[Part] = []
        self._replays: list[_Replay] = []
        # These parts have each batch as it was loaded, which is how Composer gives it to metrics.
        self.parts_to_score: list[Part] = []

    def _in_precision(self) -> AbstractContextManager[Any]:
        return get_precision_context(self._state.precision, self._state.precision_config)

    def forward(self) -> None:
        """Runs the current microbatch, with Composer's events up to the loss."""
        state, microbatch = self._state, self._data.microbatch
        assert microbatch is not None
        as_loaded, state.batch = state.batch if self.is_alone else microbatch.data, copied(state.batch)
        keep = _Keeper(state.batch, as_loaded)
        before_filler = None if microbatch.rows else Snapshot(self._model)
        self._engine.run_event(Event.BEFORE_FORWARD)
        given = tensors_in(state.batch)
        inputs = None if self._runs_once else map_tensors(keep, state.batch)
        generators = (lambda: None) if self._runs_once else save_generators(device=True)
        with self._in_precision(), torch.set_grad_enabled(self._runs_once):
            state.outputs = self._runner.forward(state.model, state.batch, self.is_alone)
        if not self._runs_once:
            state.outputs = map_tensors(_as_leaf, detached(state.outputs))
        if not self.is_alone:
            state.batch = _without_additions(state.batch, given)
        self._replays.append(_Replay(microbatch, inputs, generators, map_tensors(lambda same: same, state.outputs)))
        self._engine.run_event(Event.AFTER_FORWARD)
        self._engine.run_event(Event.BEFORE_LOSS)
        batch = state.batch if self._runs_once else map_tensors(keep, state.batch)
        self._parts.append(self._runner.part(batch, state.outputs))
        if state.train_metrics:
            self.parts_to_score.append(self._runner.part(as_loaded, map_tensors(torch.detach, state.outputs)))
        if self._exact is not None:
            self._exact.restore_buffers()
        elif before_filler is not None:
            before_filler.restore()

    def backward(self, use_grad_scaling: bool, checks_replay: bool) -> Losses:
        """Takes the loss after the last `forward`, and goes backward. The ranks' gradients are not yet combined."""
        losses = self._differentiate_loss(use_grad_scaling)
        if self._runs_once:
            self._data.microbatch = self._replays[0].microbatch
            self._engine.run_event(Event.AFTER_BACKWARD)
            return losses
        assert self._start is not None
        end, is_unfaithful = Snapshot(self._model), False
        self._start.restore()
        for replay, part in zip(self._replays, self._parts):
            is_unfaithful |= not self._run_again(replay, checks_replay)
            if self._exact is not None:
                self._exact.add(losses if part.slot == 0 else {})
        end.restore()
        if checks_replay and on_any_rank([is_unfaithful], device_of(self._state))[0]:
            raise DataError(
                'With loss_scope="batch", each microbatch runs twice, but the second run gave other outputs. The model '
                "changes a parameter in forward, or keeps a state or a random generator outside its attributes. Move "
                "that into a callback, or draw from torch's own generator."
            )
        return losses

    def _differentiate_loss(self, use_grad_scaling: bool) -> Losses:
        state = self._state
        # Ranks' gradients are averaged afterwards, and each has only its own rows'.
        scale = 1 if self._exact is not None else dist.get_world_size() // ranks_per_batch(state)
        gathering = None if self.is_alone else self._runner.gathering(self._parts, scale)
        whole = self._parts[0].value if gathering is None else gathering.value
        state.batch, state.outputs = whole["batch"], whole["outputs"]
        if gathering is not None:
            self._join_statistics(gathering)
        self._data.begin_whole_loss()
        with self._in_precision(), nullcontext() if self._start is None else _without_leftovers(self._start):
            state.loss = self._model.loss(state.outputs, state.batch)
        if gathering is not None:
            gathering.close()
        self._engine.run_event(Event.AFTER_LOSS)
        self._engine.run_event(Event.BEFORE_BACKWARD)
        losses = named_losses(state.loss)
        with nullcontext() if self._exact is None else self._exact.shared_pass():
            (state.scaler.scale(losses["total"]) if use_grad_scaling else losses["total"]).backward()
        return {name: loss.detach() for name, loss in losses.items()}

    def _join_statistics(self, gathering: Gathering) -> None:
        """Leaves BatchNorm's statistics as if one device had run the microbatches in turn."""
        if self._statistics is not None:
            moves = self._statistics.moves(gathering.own_span, gathering.microbatch_count)
            for move in moves.values() if self._data.is_echo else ():
                move.zero_()
            sum_in_place(moves.values(), device_of(self._state))
            self._statistics.restore()
            self._statistics.add(moves)

    def _run_again(self, replay: _Replay, compares: bool) -> bool:
        """Runs a microbatch forward and backward. Returns False if it `compares` the outputs, and they have changed."""
        state, self._data.microbatch = self._state, replay.microbatch
        state.batch = copied(to_device(replay.inputs, device_of(state)))
        replay.restore_generators()
        with self._in_precision():
            state.outputs = state.model(state.batch)
        pairs = zip(tensors_in(state.outputs), tensors_in(replay.outputs))
        read = [(output, first) for output, first in pairs if output.requires_grad and first.grad is not None]
        is_faithful = not compares or all(_is_close(output, first) for output, first in read)
        if gradients := [first.grad for _, first in read if first.grad is not None]:
            torch.autograd.backward([output for output, _ in read], gradients)
        self._engine.run_event(Event.AFTER_BACKWARD)
        # A view would keep activations alive through the next microbatch.
        state.outputs = replay.outputs
        return is_faithful


def _as_leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.requires_grad_(tensor.is_floating_point() or tensor.is_complex())


@torch.no_grad()
def _is_close(output: torch.Tensor, first: torch.Tensor) -> bool:
    difference, whole = (item.nan_to_num(0, 0, 0).abs().float().norm() for item in (output - first, first))
    return bool(difference <= _REPLAY_TOLERANCE * whole)


def _without_additions(batch: Batch, given: list[torch.Tensor]) -> Batch:
    """Makes unreadable any results that the forward pass has put into the batch, since the loss must not use them."""
    known = set(map(id, given))
    if all(id(tensor) in known for tensor in tensors_in(batch)):
        return batch
    added = Unreadable(f"loss reads a tensor that forward put into the batch, {_RETURN_IT}")
    return map_tensors(lambda item: added if item.is_floating_point() and id(item) not in known else item, batch)


@contextmanager
def _without_leftovers(start: Snapshot) -> Iterator[None]:
    """Makes unreadable any results that the forward passes have left on the model, while the loss is taken."""
    hidden: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def hide(tensor: torch.Tensor, name: str) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        stand_in = Unreadable(f"loss reads the attribute {name}, {_RETURN_IT}")
        hidden[id(stand_in)] = stand_in, tensor
        return stand_in

    changed = [(module, name) for module, name in start.changed_attributes() if not isinstance(module, Metric)]
    changed = [(module, name) for module, name in changed if tensors_in(vars(module)[name])]
    for module, name in changed:
        _replace_tensors(module, name, lambda tensor, name=name: hide(tensor, name))
    try:
        yield
    finally:
        for module, name in changed:
            _replace_tensors(module, name, lambda tensor: hidden.get(id(tensor), (None, tensor))[1])


def _replace_tensors(module: torch.nn.Module, name: str, function: Any) -> None:
    value = vars(module).get(name)
    if isinstance(value, (list, dict)):
        refill(value, map_tensors(function, value))
    elif value is not None:
        vars(module)[name] = map_tensors(function, value)
