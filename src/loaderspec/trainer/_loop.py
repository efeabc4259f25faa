"""The order in which `loss_scope`, `bit_exact`, FSDP, checkpoints and the journal act on Composer's loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from composer.algorithms.sam import SAMOptimizer
from composer.core import Evaluator, TimeUnit
from composer.utils import dist

from loaderspec._composer import HookedTrainer, Losses
from loaderspec.callbacks import SpecCallback
from loaderspec.trainer._checkpoints import Evaluations, Resuming, StepWatch, going_on_after_failure
from loaderspec.trainer._exact import BitExact, building_exactly, evaluating_exactly
from loaderspec.trainer._recording import Recorder
from loaderspec.trainer._scope import LossScope, chosen_scope
from loaderspec.trainer._sharding import Sharding, wrapping_in_fsdp


class CorrectedTrainer(HookedTrainer):
    """Defines the hooks and the parts that `HookedTrainer` calls. A hook's `run` does what Composer itself would do.

    No part holds the Trainer: a cycle would keep a dropped Trainer from closing its callbacks at once.
    """

    def __init__(self, *, loss_scope: str | None, bit_exact: bool, by_tokens: bool | None, **arguments: Any) -> None:
        scope = chosen_scope(loss_scope, arguments.get("model"))
        self._is_exact, self._resuming = bit_exact, Resuming(arguments)
        with building_exactly(arguments) if bit_exact else nullcontext(), self._resuming.loading():
            super().__init__(**arguments | self._resuming.changed_arguments())
        self._resuming.after_load()
        self._sharding = Sharding(self.state, bit_exact)
        self._exact = BitExact(self.state, self._sharding.units, arguments) if bit_exact else None
        self._scope = LossScope(scope, by_tokens, self.state, self.engine, self._model, self._sharding)
        self._watch = StepWatch(self.state, self._resuming.saver)
        self._recorder = Recorder(self.state, self.logger, self._model, scope, self._resuming.saver)
        self._given = {"bit_exact": bit_exact, "loss_scope": scope, **self._resuming.settings.recorded}
        self._evaluations = Evaluations(self.state, self.engine)
        self._facts = SpecCallback.of(self.state).facts
        self._facts.keeps_loss_scope, self._facts.is_bit_exact = True, bit_exact

    @contextmanager
    def _around_wrapping(self, model: Any) -> Iterator[None]:
        with nullcontext() if self.state.fsdp_config is None else wrapping_in_fsdp(self.state, model, self._is_exact):
            yield
        self._resuming.before_load(self.state, self.logger, self._saver_in_use)

    @contextmanager
    def _around_training(self) -> Iterator[None]:
        self._facts.steps_schedulers_by_batch = self._scheduler_unit == TimeUnit.BATCH
        with (
            self._scope.training(self._training_data),
            nullcontext() if self._exact is None else self._exact.training(self._training_data),
            self._sharding.training(),
            going_on_after_failure(self.state, self.logger, self._resuming.saver),
            self._recorder.training(self._training_data, self._sharding.units if self._is_exact else None, self._given),
        ):
            self._watch.begin_training()
            self._evaluations.begin_training()
            self._resuming.settings.reschedule(self._scheduler_unit)
            yield

    def _run_step(self, run: Callable[[], Losses]) -> Losses | None:
        """Trains on one global batch, and returns the losses that Composer is to average over the ranks and log."""
        self._scope.begin_step()
        self._recorder.begin_step()
        # An evaluation may have left weights gathered.
        self._sharding.reshard()
        with self._watch.checking_weights():
            losses = run()
        if self._exact is None:
            return losses
        self._exact.end_batch()
        # These are already the global batch's, and averaging them would round.
        self.state.total_loss_dict = {name: loss.item() for name, loss in losses.items()}
        self.logger.log_metrics(self.state.total_loss_dict)
        return None

    def _run_microbatches(self, run: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Works out the batch's gradient, and returns its loss. An optimizer with a closure calls it several times."""
        self._scope.begin_gradient(is_size_known=not self.state.auto_microbatching or self.first_train_batch_complete)
        self.accumulate_train_batch_on_tokens = self._scope.weighs_by_tokens
        loss = run()
        self._recorder.note_gradients(are_applied=True)
        steers_by_loss = any(isinstance(item, (SAMOptimizer, torch.optim.LBFGS)) for item in self.state.optimizers)
        if steers_by_loss and self._exact is None:
            # All ranks must take the same turn.
            loss = loss / dist.get_world_size()
            dist.all_reduce(loss)
        return loss

    def _run_microbatch(self, run: Callable[[float], Losses], share: float, scales: bool, is_last: bool) -> Losses:
        """Runs one microbatch, and returns what it adds to the step's losses.

        `share` is the ranks' mean number of rows or tokens in the step. `scales` says whether fp16's scaler is on.
        """
        exact_step = None if self._exact is None else self._exact.current_step()
        if self._scope.is_batch:
            losses = self._scope.run_microbatch(exact_step, scales, is_last)
        elif exact_step is None:
            losses = run(share)
        else:
            # Dividing by the share, and then by the ranks as DDP does, rounds differently on each world size.
            losses = run(max(1, round(share * dist.get_world_size())))
        if is_last:
            # Training metrics may have left weights gathered.
            self._sharding.reshard()
        if exact_step is not None and not self._scope.is_batch:
            exact_step.add(losses)
        if self._exact is not None and not is_last:
            return {}
        if self._exact is not None:
            losses = self._exact.finish_step()
            self._recorder.note_gradients(are_applied=False)
            return losses
        if is_last and (self._sharding.units or (self._scope.is_batch and dist.get_world_size() > 1)):
            self._sharding.agree_on_replicas()
        return losses

    @contextmanager
    def _around_evaluation(self, evaluator: Evaluator) -> Iterator[Any]:
        """Gives the model that is to be evaluated."""
        model = self._scope.model_to_evaluate(evaluator)
        with evaluating_exactly(self.state, evaluator) if self._is_exact else nullcontext():
            yield model
