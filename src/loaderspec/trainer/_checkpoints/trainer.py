"""The places where Composer's Trainer has to be changed for a run to survive."""

import datetime
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from composer.core import Event
from composer.utils import dist

from loaderspec.trainer._checkpoints.finite import FiniteWeights, spoilt_error
from loaderspec.trainer._checkpoints.resuming import ResumingTrainer
from loaderspec.trainer._checkpoints.saver import OWED


class SurvivingTrainer(ResumingTrainer):
    """The part of `loaderspec.Trainer` that stops a run where it can be saved, and goes on after an interrupt."""

    def __init__(self, **arguments: Any) -> None:
        self._weights: FiniteWeights | None = None
        self._spoilt: str | None = None
        self._has_made_last_evaluation = False
        super().__init__(**arguments)

    def _train_batch(self, use_grad_scaling: bool) -> Any:
        self._weights = self._weights or FiniteWeights(self.state.model)
        losses = super()._train_batch(use_grad_scaling)
        self._spoilt = self._weights.spoilt()
        return losses

    def _accumulate_time_across_ranks(
        self, num_samples: float, num_tokens: int, batch_time: datetime.timedelta
    ) -> tuple[int, int, datetime.timedelta]:
        """Follows every batch of training and evaluation, so the ranks' other news rides along at no cost."""
        saver, (spoilt, self._spoilt) = self._saver, (self._spoilt, None)
        seconds = batch_time.total_seconds() if dist.get_global_rank() == 0 else 0
        is_sending = saver is not None and saver.uploads is not None and saver.uploads.is_sending
        news = [spoilt is not None, saver is not None and saver.termination.is_heard, is_sending]
        counts = [num_samples, num_tokens, seconds, *news]
        if dist.get_world_size() > 1:
            summed = self.state.device.tensor_to_device(torch.tensor(counts, dtype=torch.float64))
            dist.all_reduce(summed)
            counts = summed.tolist()
        samples, tokens, seconds, is_any_spoilt, is_any_ending, is_any_sending = counts
        if saver is not None:
            saver.termination.is_agreed = bool(is_any_ending)
            if saver.uploads is not None and (is_any_spoilt or not is_any_sending):
                saver.uploads.finish()
        if is_any_spoilt:
            raise spoilt_error(int(self.state.timestamp.batch), next(filter(None, dist.all_gather_object(spoilt))))
        return round(samples), round(tokens), datetime.timedelta(seconds=seconds)

    def _run_evaluators(self, event: Event) -> None:
        """Composer makes a run's last evaluation after its last checkpoint, where a kill would lose it for good."""
        state = self.state
        if event == Event.FIT_END and self._has_made_last_evaluation:
            return
        due = self._due_at(event)
        is_over = state.max_duration is not None and state.timestamp >= state.max_duration
        last = [label for label in self._due_at(Event.FIT_END) if label not in due] if is_over else []
        if event == Event.BATCH_END and state.dataloader_len == state.timestamp.batch_in_epoch:
            # The end of the epoch is yet to come, and may change the model.
            self._evaluate(due)
            self._spec_callback.notes |= {OWED: last} if last else {}
        else:
            self._evaluate(due + last)
            self._has_made_last_evaluation = is_over

    def _due_at(self, event: Event) -> list[str]:
        return [item.label for item in self.state.evaluators if item.eval_interval(self.state, event)]

    def _evaluate(self, labels: list[str]) -> None:
        """A checkpoint that is saved meanwhile names the evaluations that are still to be made."""
        notes, due = self._spec_callback.notes, [item for item in self.state.evaluators if item.label in labels]
        if not due:
            return
        notes[OWED] = [item.label for item in due]
        self.engine.run_event(Event.EVAL_BEFORE_ALL)
        for item in due:
            metrics = self.state.eval_metrics[item.label]
            self._eval_loop(evaluator=item, subset_num_batches=item.subset_num_batches, metrics=metrics)
            notes[OWED] = notes[OWED][1:]
        del notes[OWED]
        self.engine.run_event(Event.EVAL_AFTER_ALL)

    def _make_owed_evaluations(self) -> None:
        with self._ready_to_go_on():
            self._evaluate(self._spec_callback.notes.pop(OWED, []))

    def _train_loop(self) -> None:
        self._weights, self._has_made_last_evaluation = None, False
        with self._ready_to_go_on():
            super()._train_loop()

    def eval(self, *arguments: Any, **options: Any) -> None:
        with self._ready_to_go_on():
            super().eval(*arguments, **options)

    def predict(self, *arguments: Any, **options: Any) -> list[Any]:
        with self._ready_to_go_on():
            return super().predict(*arguments, **options)

    @contextmanager
    def _ready_to_go_on(self) -> Iterator[None]:
        """After an interrupt in an evaluation, Composer's next `fit` would train on the evaluation's data."""
        state = self.state
        loader, label, length, evaluators = (
            state.dataloader,
            state.dataloader_label,
            state.dataloader_len,
            [*state.evaluators],
        )
        try:
            yield
        except BaseException:
            state.set_dataloader(loader, label, -1 if length is None else length)
            state.evaluators = evaluators
            if self._saver is not None:
                self._saver.let_go()
            self._spec_callback.close(state, self.logger)
            self._spec_callback.notes.pop(OWED, None)
            raise
