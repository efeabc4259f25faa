"""Composer's training step and evaluation, with the loss taken over what it was meant to be taken over."""

from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch
from composer import algorithms
from composer.algorithms.sam import SAMOptimizer
from composer.core import Evaluator, get_precision_context
from composer.utils import dist, model_eval_mode

from loaderspec._errors import DataError, warn
from loaderspec.callbacks._plugin import LoaderData, ranks_per_batch
from loaderspec.specs._contract import Counter
from loaderspec.trainer._exact import ExactTrainer, Losses
from loaderspec.trainer._scope.check import LossTrial
from loaderspec.trainer._scope.counting import models_counter
from loaderspec.trainer._scope.passes import Runner, WholeBatchScorer
from loaderspec.trainer._scope.step import WholeBatchStep
from loaderspec.trainer._scope.trials import group_size, trials_of

_SCOPES = ("batch", "microbatch")
_CHOICES = (
    'Set loss_scope="batch" to take it over the whole global batch, or loss_scope="microbatch" to take it over each '
    "microbatch on purpose. If it is a mean over tokens or other unmasked cells, give the dataset or the model a "
    "count_loss_tokens(batch) method instead."
)


class ScopedTrainer(ExactTrainer):
    """The part of `loaderspec.Trainer` that keeps the gradient the whole batch's, whatever the loss."""

    def __init__(self, *, loss_scope: str | None, **arguments: Any) -> None:
        self._scope = getattr(arguments.get("model"), "loss_scope", None) if loss_scope is None else loss_scope
        if self._scope not in (None, *_SCOPES):
            raise DataError(f'loss_scope is {self._scope!r}. Give "batch" or "microbatch", or leave it unset.')
        self._by_tokens: bool | None = arguments["accumulate_train_batch_on_tokens"]
        # Each of these is done once for the training data.
        self._prepared: LoaderData | None = None
        self._models_counter: Counter | None = None
        self._is_checked = False
        self._runner: Runner | None = None
        self._whole_step: WholeBatchStep | None = None
        is_counted = getattr(arguments["train_dataloader"], "token_counter", None) is not None
        by_tokens = is_counted if self._by_tokens is None else self._by_tokens
        super().__init__(**arguments | {"accumulate_train_batch_on_tokens": by_tokens})

    def _train_loop(self) -> None:
        data = self._train_data_spec
        if self._scope == "batch":
            self._check_batch_scope()
        if isinstance(data, LoaderData):
            data.is_scoped, data.models_counter = True, self._models_counter if data is self._prepared else None
        elif self._by_tokens is None:
            self.accumulate_train_batch_on_tokens = False
        try:
            super()._train_loop()
        finally:
            self._whole_step = None
            if isinstance(data, LoaderData):
                # Another Trainer may take the same Loader.
                data.is_scoped, data.models_counter = False, None

    def _check_batch_scope(self) -> None:
        state = self.state
        _require_spec(self._train_data_spec)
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

    def _train_batch(self, use_grad_scaling: bool) -> Losses | None:
        data = self._train_data_spec
        if isinstance(data, LoaderData) and data is not self._prepared:
            self._prepared, self._is_checked, self._runner = data, False, None
            self._weigh_by(models_counter(self._original_model, data, data.as_read(self.state.batch)[0][0]))
        return super()._train_batch(use_grad_scaling)

    def _weigh_by(self, counter: Counter | None) -> None:
        """The model's `counter`, or with None the data's."""
        data = self._train_data_spec
        data.models_counter = self._models_counter = counter
        is_counted = data.loss_counter is not None
        self.accumulate_train_batch_on_tokens = is_counted if self._by_tokens is None else self._by_tokens

    def _train_microbatches(self, microbatches: Any, total_loss_dict: Losses, ddp_sync: bool = True) -> torch.Tensor:
        if self._is_time_to_check(len(microbatches)):
            self._check_loss_is_a_mean()
        self._whole_step = None
        # SAM would climb along each rank's own gradient.
        loss = super()._train_microbatches(microbatches, total_loss_dict, ddp_sync=True)
        if self._is_exact or not any(
            isinstance(item, (SAMOptimizer, torch.optim.LBFGS)) for item in self.state.optimizers
        ):
            return loss
        # These decide by the loss what to do next, so all ranks must have the same.
        dist.all_reduce(mean := loss / dist.get_world_size())
        return mean

    def _is_time_to_check(self, microbatches: int) -> bool:
        data, model = self._train_data_spec, self._original_model
        if self._is_checked or self._scope is not None or not isinstance(data, LoaderData):
            return False
        is_ours = type(model).__module__.startswith("loaderspec.models.") and "loss" not in vars(model)
        is_cut = microbatches > 1 or dist.get_world_size() > ranks_per_batch(self.state)
        # Lazy layers would draw their weights in the trial, and ranks that run out of memory would lose each other.
        is_early = any(map(torch.nn.parameter.is_lazy, model.parameters())) or (
            self.state.auto_microbatching and not self.first_train_batch_complete
        )
        return is_cut and data.loader.global_rows > 1 and not is_ours and not is_early

    def _check_loss_is_a_mean(self) -> None:
        state, data, name = self.state, self._train_data_spec, type(self._original_model).__name__
        size = group_size(state.device_train_microbatch_size)
        trials = trials_of(data, state.batch, size)
        trial = LossTrial(state, self._original_model, trials, size > state.device_train_microbatch_size)
        try:
            error = trial.error(data.loss_counter if self.accumulate_train_batch_on_tokens else None)
            if error and data.models_counter and self._by_tokens is None and not trial.error(data.token_counter):
                # Not every loss that takes labels is a mean over them.
                error = 0
                self._weigh_by(None)
                data.count_again()
            unknown = None if trials else "no two rows could be put into one batch"
        except Exception as failure:
            error, unknown = 0, f"on a few rows it raised {type(failure).__name__}: {failure}"
        self._reshard()
        for unit in self._units:
            unit.used.clear()
        is_settled = bool(error or unknown or trial.is_conclusive)
        error, unknown, self._is_checked = dist.all_gather_object((error, unknown, is_settled))[0]
        fault = (
            f"{name}'s loss is not a mean over rows or counted tokens, so microbatches and ranks do not add up to the "
            f"whole batch: with some rows cut in two, the gradient was {f'{error:.0%} off' if error < 1e9 else 'lost'}."
        )
        if error and not self._spec_callback.predates_loss_check:
            self._is_checked = False
            raise DataError(f"{fault} {_CHOICES}")
        if error and dist.get_global_rank() == 0:
            warn(f"{fault} This run began before that was checked, and goes on as it was. {_CHOICES}")
        if unknown and dist.get_global_rank() == 0:
            warn(f"Whether {name}'s loss is a mean cannot be checked, since {unknown}. If it is not: {_CHOICES}")

    def _train_microbatch(self, use_grad_scaling: bool, current_batch_size: float, is_final_microbatch: bool) -> Losses:
        if self._scope != "batch":
            return super()._train_microbatch(use_grad_scaling, current_batch_size, is_final_microbatch)
        state, model, data = self.state, self._original_model, self._train_data_spec
        self._runner = self._runner or Runner(state, model, data)
        if self._whole_step is None:
            exact = self._exact_step_in_hand() if self._is_exact else None
            self._whole_step = WholeBatchStep(state, self.engine, model, data, self._runner, exact)
        # DDP expects each parameter's gradient in one backward pass, and the loss's own come in another.
        with state.model.no_sync() if state.is_model_ddp else nullcontext():
            self._whole_step.forward()
            if not is_final_microbatch:
                return {}
            step, self._whole_step = self._whole_step, None
            losses = step.backward(use_grad_scaling, checks_replay=not self._is_checked)
        self._is_checked |= len(data.microbatches) > 1 or self._is_exact
        if state.train_metrics:
            state.train_metrics = self._ensure_metrics_device_and_dtype(state.train_metrics)
            precision = get_precision_context(state.precision, state.precision_config, fp8_autocast_enabled=False)
            with torch.no_grad(), model_eval_mode(state.model), precision:
                metrics = list(state.train_metrics.values())
                self._runner.update_metrics(step.parts_to_score, metrics, step.is_alone, is_training=True)
        self._reshard()
        if self._is_exact:
            return self._finish_exact_step()
        if dist.get_world_size() > 1 or self._units:
            self._agree_on_replicas()
        return losses

    def _eval_loop(self, evaluator: Evaluator, *arguments: Any, **options: Any) -> None:
        if self._scope != "batch":
            super()._eval_loop(evaluator, *arguments, **options)
            return
        _require_spec(data := evaluator.dataloader)
        if evaluator.auto_microbatching and dist.get_world_size() > 1:
            raise _refusal("device_eval_microbatch_size auto on several ranks", "Give a number")
        with patch.object(
            self, "_original_model", WholeBatchScorer(self.state, self._original_model, data, evaluator.label)
        ):
            super()._eval_loop(evaluator, *arguments, **options)


def _require_spec(data: Any) -> None:
    if not isinstance(data, LoaderData):
        raise _refusal(f"a {type(data.dataloader).__name__}, whose rows have no known order over ranks", "Pass a spec")


def _refusal(fault: str, remedy: str) -> DataError:
    return DataError(f'loss_scope="batch" cannot be kept with {fault}. {remedy}.')
