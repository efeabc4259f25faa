"""Composer's Trainer, with each private method that must change passed on to a hook."""

import datetime
from functools import partial
from typing import Any
from unittest.mock import patch

import composer
import torch
from composer.core import Evaluator, Event
from composer.utils import FSDPConfig

Losses = dict[str, torch.Tensor]


class HookedTrainer(composer.Trainer):
    """A subclass defines the hooks and parts that the overrides below call, and uses no private name of Composer's."""

    _model = property(lambda self: self._original_model)
    _training_data = property(lambda self: self._train_data_spec)
    _scheduler_unit = property(lambda self: self._scheduler_step_frequency)
    _saver_in_use = property(lambda self: self._checkpoint_saver)

    def _evaluate(self, evaluator: Evaluator) -> None:
        metrics = self.state.eval_metrics[evaluator.label]
        self._eval_loop(evaluator, metrics=metrics, subset_num_batches=evaluator.subset_num_batches)

    def _parse_parallelism_config(self, parallelism_config: Any) -> Any:
        parsed = super()._parse_parallelism_config(parallelism_config)
        if parsed is not None and isinstance(parsed.fsdp, FSDPConfig):
            # Composer's default gives no gradient to adapters on frozen layers, and adds gradients in another order.
            vars(parsed.fsdp).setdefault("activation_checkpointing_reentrant", False)
        return parsed

    def _wrap_model_for_distributed(self, model: Any, optimizers: Any) -> None:
        with self._around_wrapping(model):
            super()._wrap_model_for_distributed(model, optimizers)

    def _get_autoresume_checkpoint(self, *_: Any, **__: Any) -> str | None:
        return self._resuming.find_latest()

    def _train_loop(self) -> None:
        with self._around_training():
            super()._train_loop()

    def _train_batch(self, use_grad_scaling: bool) -> Losses | None:
        return self._run_step(partial(super()._train_batch, use_grad_scaling))

    def _train_microbatches(self, microbatches: Any, total_loss_dict: Losses, ddp_sync: bool = True) -> torch.Tensor:
        # SAM turns `ddp_sync` off, and would climb along each rank's own gradient.
        return self._run_microbatches(partial(super()._train_microbatches, microbatches, total_loss_dict, True))

    def _train_microbatch(self, use_grad_scaling: bool, current_batch_size: float, is_final_microbatch: bool) -> Losses:
        run = partial(super()._train_microbatch, use_grad_scaling, is_final_microbatch=is_final_microbatch)
        return self._run_microbatch(run, current_batch_size, use_grad_scaling, is_final_microbatch)

    def _accumulate_time_across_ranks(
        self, num_samples: float, num_tokens: int, batch_time: datetime.timedelta
    ) -> tuple[int, int, datetime.timedelta]:
        return self._watch.exchange(num_samples, num_tokens, batch_time, self._recorder)

    def _run_evaluators(self, event: Event) -> None:
        self._evaluations.make_due(event, self._evaluate)

    def _eval_loop(self, evaluator: Evaluator, *arguments: Any, **options: Any) -> None:
        with self._around_evaluation(evaluator) as model, patch.object(self, "_original_model", model):
            super()._eval_loop(evaluator, *arguments, **options)
