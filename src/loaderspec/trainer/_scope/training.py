"""Running a Trainer's steps and evaluations under its `loss_scope`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from composer import algorithms
from composer.core import Engine, Evaluator, State, get_precision_context
from composer.models.huggingface import HuggingFaceModel, maybe_get_underlying_model
from composer.utils import dist, model_eval_mode

from loaderspec._composer import Losses
from loaderspec._errors import DataError, warn
from loaderspec.callbacks._plugin import LoaderData, ranks_per_batch
from loaderspec.specs._batch import Batch, count_labels, count_shifted_labels
from loaderspec.specs._contract import Counter
from loaderspec.trainer._checkpoints import excuse_loss
from loaderspec.trainer._exact import ExactStep
from loaderspec.trainer._scope.check import LossTrial
from loaderspec.trainer._scope.passes import Runner, WholeBatchScorer
from loaderspec.trainer._scope.step import WholeBatchStep
from loaderspec.trainer._scope.trials import group_size, trials_of
from loaderspec.trainer._sharding import Sharding

_CHOICES = (
    'Set loss_scope="batch" to take it over the whole global batch, or loss_scope="microbatch" to take it over each '
    "microbatch on purpose. If it is a mean over tokens or other unmasked cells, give the dataset or the model a "
    "count_loss_tokens(batch) method instead."
)


def chosen_scope(given: str | None, model: Any) -> str | None:
    scope = getattr(model, "loss_scope", None) if given is None else given
    if scope not in (None, "batch", "microbatch"):
        raise DataError(f'loss_scope is {scope!r}. Give "batch" or "microbatch", or leave it unset.')
    return scope


class LossScope:
    """Keeps the gradient the whole batch's, whatever the loss. `by_tokens` is None unless the user has chosen."""

    def __init__(
        self, scope: str | None, by_tokens: bool | None, state: State, engine: Engine, model: Any, sharding: Sharding
    ) -> None:
        self._scope, self._by_tokens, self.is_batch = scope, by_tokens, scope == "batch"
        self._state, self._engine, self._model, self._sharding = state, engine, model, sharding
        # The training data for which the next three were worked out.
        self._prepared: LoaderData | None = None
        self._models_counter: Counter | None = None
        self._is_checked = False
        self._runner: Runner | None = None
        self._whole_step: WholeBatchStep | None = None

    @property
    def weighs_by_tokens(self) -> bool:
        is_counted = isinstance(self._data, LoaderData) and self._data.loss_counter is not None
        return is_counted if self._by_tokens is None else self._by_tokens

    @contextmanager
    def training(self, data: Any) -> Iterator[None]:
        self._data = data
        if self.is_batch:
            self._check_batch_scope()
        if isinstance(data, LoaderData):
            data.models_counter = self._models_counter if data is self._prepared else None
        try:
            yield
        finally:
            self._whole_step = None
            if isinstance(data, LoaderData):
                # Another Trainer may take the same Loader.
                data.models_counter = None

    def _check_batch_scope(self) -> None:
        state = self._state
        _require_spec(self._data)
        if state.auto_microbatching and dist.get_world_size() > 1:
            raise _refusal("device_train_microbatch_size auto on several ranks", "Give a number")
        if any(map(torch.nn.parameter.is_lazy, state.model.parameters())):
            raise _refusal("lazy layers, whose first run cannot be repeated", "Run a batch through the model first")
        for algorithm in state.algorithms:
            name = type(algorithm).__name__
            if isinstance(algorithm, (algorithms.MixUp, algorithms.CutMix)) and algorithm.interpolate_loss:
                raise _refusal(f"{name}, which takes the loss of one microbatch again", "Set interpolate_loss to false")
            if isinstance(algorithm, algorithms.SelectiveBackprop) or algorithm.backwards_create_graph:
                raise _refusal(f"{name}, which needs each microbatch's own loss", "Leave it out")

    def begin_step(self) -> None:
        """At the first step on some data, finds out whether the model counts its loss tokens."""
        data = self._data
        if isinstance(data, LoaderData) and data is not self._prepared:
            self._prepared, self._is_checked, self._runner = data, False, None
            first_part = data.as_read(self._state.batch)[0][0]
            data.models_counter = self._models_counter = _models_counter(self._model, data, first_part)

    def begin_gradient(self, is_size_known: bool) -> None:
        """Checks the loss as soon as a batch is cut, and the microbatch size is known to fit in memory."""
        data, model, self._whole_step = self._data, self._model, None
        if self._is_checked or self._scope is not None or not isinstance(data, LoaderData) or not is_size_known:
            return
        is_ours = type(model).__module__.startswith("loaderspec.models.") and "loss" not in vars(model)
        is_cut = len(data.microbatches) > 1 or dist.get_world_size() > ranks_per_batch(self._state)
        # Lazy layers would draw their weights in the trial.
        is_lazy = any(map(torch.nn.parameter.is_lazy, model.parameters()))
        if is_cut and data.loader.global_rows > 1 and not is_ours and not is_lazy:
            self._check_loss_is_a_mean()

    def _check_loss_is_a_mean(self) -> None:
        state, data, name = self._state, self._data, type(self._model).__name__
        size = group_size(state.device_train_microbatch_size)
        trials = trials_of(data, state.batch, size)
        trial = LossTrial(state, self._model, trials, size > state.device_train_microbatch_size)
        try:
            error = trial.error(data.loss_counter if self.weighs_by_tokens else None)
            if error and data.models_counter and self._by_tokens is None and not trial.error(data.token_counter):
                # Not every loss that takes labels is a mean over them.
                error, data.models_counter, self._models_counter = 0, None, None
                data.count_again()
            unknown = None if trials else "no two rows could be put into one batch"
        except Exception as failure:
            error, unknown = 0, f"on a few rows it raised {type(failure).__name__}: {failure}"
        self._sharding.reshard()
        self._sharding.forget_use()
        is_settled = bool(error or unknown or trial.is_conclusive)
        error, unknown, self._is_checked = dist.all_gather_object((error, unknown, is_settled))[0]
        fault = (
            f"{name}'s loss is not a mean over rows or counted tokens, so microbatches and ranks do not add up to the "
            f"whole batch: with some rows cut in two, the gradient was {f'{error:.0%} off' if error < 1e9 else 'lost'}."
        )
        if error and not excuse_loss(state, fault, _CHOICES):
            self._is_checked = False
            raise DataError(f"{fault} {_CHOICES}")
        if unknown and dist.get_global_rank() == 0:
            warn(f"Whether {name}'s loss is a mean cannot be checked, since {unknown}. If it is not: {_CHOICES}")

    def run_microbatch(self, exact: ExactStep | None, use_grad_scaling: bool, is_last: bool) -> Losses:
        """Runs a microbatch forward under `loss_scope="batch"`. After the last, takes the loss and goes backward."""
        state, model, data = self._state, self._model, self._data
        self._runner = self._runner or Runner(state, model, data)
        self._whole_step = self._whole_step or WholeBatchStep(state, self._engine, model, data, self._runner, exact)
        # DDP expects each parameter's gradient in one backward pass, and the loss's own come in another.
        with state.model.no_sync() if state.is_model_ddp else nullcontext():
            self._whole_step.forward()
            if not is_last:
                return {}
            step, self._whole_step = self._whole_step, None
            losses = step.backward(use_grad_scaling, checks_replay=not self._is_checked)
        self._is_checked |= len(data.microbatches) > 1 or exact is not None
        if state.train_metrics:
            metrics = list(map(state.device.module_to_device, state.train_metrics.values()))
            precision = get_precision_context(state.precision, state.precision_config, fp8_autocast_enabled=False)
            with torch.no_grad(), model_eval_mode(state.model), precision:
                self._runner.update_metrics(step.parts_to_score, metrics, step.is_alone, is_training=True)
        return losses

    def model_to_evaluate(self, evaluator: Evaluator) -> Any:
        if not self.is_batch:
            return self._model
        _require_spec(evaluator.dataloader)
        if evaluator.auto_microbatching and dist.get_world_size() > 1:
            raise _refusal("device_eval_microbatch_size auto on several ranks", "Give a number")
        return WholeBatchScorer(self._state, self._model, evaluator.dataloader, evaluator.label)


def _require_spec(data: Any) -> None:
    if not isinstance(data, LoaderData):
        raise _refusal(f"a {type(data.dataloader).__name__}, whose rows have no known order over ranks", "Pass a spec")


def _refusal(fault: str, remedy: str) -> DataError:
    return DataError(f'loss_scope="batch" cannot be kept with {fault}. {remedy}.')


def _models_counter(model: Any, data: LoaderData, batch: Batch) -> Counter | None:
    """Returns the model's counter of loss tokens, or None if the data's count stands. `batch` shows the fields."""
    if data.was_given_a_counter:
        return None
    if callable(own := getattr(model, "count_loss_tokens", None)):
        return None if data.token_counter else own
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not isinstance(model, HuggingFaceModel) or not torch.is_tensor(labels) or labels.is_floating_point():
        return None
    if data.token_counter and not _has_transformers_loss(model):
        return None
    return count_shifted_labels if model.shift_labels and labels.ndim > 1 else count_labels


def _has_transformers_loss(model: HuggingFaceModel) -> bool:
    inner = maybe_get_underlying_model(getattr(model.model, "_fsdp_wrapped_module", model.model))
    is_theirs = inner.forward.__module__.startswith("transformers.")
    return is_theirs and getattr(model.loss, "__func__", None) is HuggingFaceModel.loss
