"""Trying whether a model's loss is a mean, so that the weighted gradients of a batch's pieces add up to its own."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from composer.core import Precision, State, get_precision_context
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from loaderspec._composer import device_of
from loaderspec.specs._batch import Batch, copied
from loaderspec.specs._contract import Counter, seed_all
from loaderspec.specs._order import make_key
from loaderspec.specs._runtime import to_device
from loaderspec.trainer._scope.snapshot import Snapshot, on_trial
from loaderspec.trainer._scope.step import named_losses
from loaderspec.trainer._scope.trials import Trial
from loaderspec.trainer._sharding import gradient_norm

# These are shares of the gradient's norm. An auxiliary term, such as one that balances experts, stays below.
_FLOAT32_TOLERANCE, _HALF_TOLERANCE = 0.05, 0.15
# Mild class weights differ little on one batch, and more on the next.
_CLASS_WEIGHTS_TOLERANCE = 0.01
# Noise that cannot be turned off is measured this many times, and an error counts if it is this much larger.
_NOISE_SAMPLES, _NOISE_MARGIN = 3, 3

# A batch, and what its loss is multiplied by.
_Terms = list[tuple[Batch, float]]


class _WithoutNoise(TorchDispatchMode):
    """Makes torch's usual random numbers constant, so that a row gets the same ones in any batch."""

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = function.overloadpacket.__name__
        if name == "native_dropout":
            return arguments[0].clone(), torch.ones_like(arguments[0], dtype=torch.bool)
        result = function(*arguments, **(keywords or {}))
        if name in ("rand", "rand_like", "randn", "randn_like", "normal_"):
            return result.fill_(0.5)
        if name in ("randint", "randint_like"):
            return result.fill_([bound for bound in arguments if isinstance(bound, int)][-1] - 1)
        return result.fill_(1) if name == "bernoulli_" else result


class _ClassWeights(TorchFunctionMode):
    """Notes whether torch's losses are given class weights, and which of those the rows have."""

    def __init__(self) -> None:
        super().__init__()
        self.are_used = False
        self.met: set[float] = set()

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function in (functional.cross_entropy, functional.nll_loss) and keywords["reduction"] == "mean":
            weights, labels = keywords["weight"], arguments[1]
            if weights is not None and len(weights.unique()) > 1 and not labels.is_floating_point():
                self.are_used = True
                self.met.update(weights[labels[labels != keywords["ignore_index"]].long()].unique().tolist())
        return function(*arguments, **keywords)


class LossTrial:
    """Compares whole batches' gradients with their pieces'. With `spares_memory`, activations wait on the host."""

    def __init__(self, state: State, model: Any, trials: list[Trial], spares_memory: bool) -> None:
        self._state, self._model, self._trials = state, model, trials
        self._offloads = spares_memory and state.device.name == "gpu"
        self._class_weights = _ClassWeights()

    @property
    def is_conclusive(self) -> bool:
        """Whether the rows could show a fault. They cannot if the loss has class weights and they all have one."""
        return not self._class_weights.are_used or len(self._class_weights.met) > 1

    def error(self, count_tokens: Counter | None) -> float:
        """Returns how far the pieces' gradient is from the whole's, as a share of it, or 0 if tolerated or unknown."""
        wholes, pieces = self._terms(count_tokens)
        with self._accumulating() as add:
            size = add(wholes, 0)
            error = add(_negated(pieces), 0)
            if not 0 < size < math.inf or error <= self._tolerance * size:
                return 0
            for sample in range(1, _NOISE_SAMPLES + 1):
                self._model.zero_grad()
                add(wholes, 0)
                if error <= _NOISE_MARGIN * add(_negated(wholes), sample):
                    return 0
        return error / size if math.isfinite(error) else math.inf

    @property
    def _tolerance(self) -> float:
        is_half = self._state.precision != Precision.FP32
        is_half |= any(parameter.element_size() <= 2 for parameter in self._model.parameters())
        if is_half:
            return _HALF_TOLERANCE
        return _CLASS_WEIGHTS_TOLERANCE if self._class_weights.are_used else _FLOAT32_TOLERANCE

    def _terms(self, count_tokens: Counter | None) -> tuple[_Terms, _Terms]:
        wholes: _Terms = []
        pieces: _Terms = []
        for trial in self._trials:
            counts = [int(count_tokens(piece)) if count_tokens else rows for piece, rows in trial.pieces]
            wholes += [(trial.whole, 1.0)] if any(counts) else []
            pieces += [(piece, count / sum(counts)) for (piece, _), count in zip(trial.pieces, counts) if count]
        return wholes, pieces

    @contextmanager
    def _accumulating(self) -> Iterator[Callable[[_Terms, int], float]]:
        """Gives a function that adds to the parameters' gradients, under a seed, and returns their norm."""
        state, model = self._state, self._model

        def add(terms: _Terms, seed: int) -> float:
            for batch, weight in terms:
                # The model's own generators are not put back, so that what they add shows as noise.
                start.restore(with_generators=False)
                seed_all(make_key("loss trial", seed))
                batch = copied(to_device(batch, device_of(state)))
                with _WithoutNoise(), torch.autograd.graph.save_on_cpu() if self._offloads else nullcontext():
                    with get_precision_context(state.precision, state.precision_config), self._class_weights:
                        loss = model.loss(model(batch), batch)
                    (named_losses(loss)["total"] * weight).backward()
            return float(gradient_norm(state) if state.fsdp_enabled else _norm_of(model))

        model.zero_grad()
        try:
            with on_trial(model):
                start = Snapshot(model)
                yield add
        finally:
            model.zero_grad()


def _negated(terms: _Terms) -> _Terms:
    return [(batch, -weight) for batch, weight in terms]


def _norm_of(model: Any) -> torch.Tensor:
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return torch.nn.utils.get_total_norm([item.coalesce().values() if item.is_sparse else item for item in gradients])
