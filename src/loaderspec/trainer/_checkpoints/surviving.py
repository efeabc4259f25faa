"""Stopping a run only where it can be saved, and going on after an interrupt or a kill."""

import datetime
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from composer.core import Engine, Evaluator, Event, State
from composer.loggers import Logger
from composer.utils import dist
from torch.nn.parameter import is_lazy

from loaderspec._composer import device_of
from loaderspec._errors import DataError
from loaderspec.callbacks import SpecCallback
from loaderspec.trainer._checkpoints.saver import OWED, CheckpointSaver
from loaderspec.trainer._sharding import local_part

_Evaluate = Callable[[Evaluator], None]


class StepWatch:
    """Has all ranks learn after each batch of weights that are not finite, of SIGTERM, and of unfinished uploads."""

    def __init__(self, state: State, saver: CheckpointSaver | None) -> None:
        self._state, self._saver = state, saver
        self._watched: dict[str, torch.Tensor] | None = None
        # Whether the last step may have left values that are not finite. It stays on the device until `exchange`.
        self._doubts: list[torch.Tensor] = []

    def begin_training(self) -> None:
        self._watched = None

    @contextmanager
    def checking_weights(self) -> Iterator[None]:
        """Surrounds a step. A parameter that has an infinity before the first, such as a mask, is not watched."""
        if self._watched is None:
            trained = {name: item for name, item in self._state.model.named_parameters() if item.requires_grad}
            self._watched = {name: item for name, item in trained.items() if is_lazy(item) or _is_finite(item)}
        yield
        parts = [local_part(item).detach() for item in self._watched.values() if not is_lazy(item)]
        # The norm is quick, but may overflow although all values are finite.
        self._doubts = [~torch.nn.utils.get_total_norm(parts).isfinite()]

    def exchange(
        self, rows: float, tokens: int, took: datetime.timedelta, recorder: Any
    ) -> tuple[int, int, datetime.timedelta]:
        """Returns a batch's rows and tokens over all ranks, and rank 0's time.

        The news travels in the same sum, and so do the `terms` of the recorder, which is given their totals.
        """
        saver, (on_host, on_device) = self._saver, recorder.terms()
        seconds = took.total_seconds() if dist.get_global_rank() == 0 else 0
        is_sending = saver is not None and saver.uploads is not None and saver.uploads.is_sending
        news = [saver is not None and saver.termination.is_heard, is_sending]
        doubts, self._doubts = self._doubts, []
        totals = self._summed([rows, tokens, seconds, *news, *on_host], [*on_device, *doubts]) + [0] * (not doubts)
        all_rows, all_tokens, seconds, is_any_ending, is_any_sending, *recorded, is_any_doubtful = totals
        recorder.end_step(recorded)
        spoilt = self._first_spoilt() if is_any_doubtful else None
        if saver is not None:
            saver.termination.is_agreed = bool(is_any_ending)
            if saver.uploads is not None and (spoilt or not is_any_sending):
                saver.uploads.finish()
        if spoilt:
            step = int(self._state.timestamp.batch)
            raise DataError(
                f"Step {step} has left {spoilt} with values that are not finite, so the run stops, and nothing of that "
                f"step is saved. `loaderspec inspect FILE --step {step}` shows its rows, and `loaderspec replay` their "
                f"losses. Lower the learning rate, clip the gradients, or add {step} to skip_steps."
            )
        return round(all_rows), round(all_tokens), datetime.timedelta(seconds=seconds)

    def _summed(self, on_host: list[float], on_device: list[torch.Tensor]) -> list[float]:
        """Sums over the ranks in one collective, and waits for the device once."""
        # Apple's GPUs have no float64.
        device = torch.device("cpu") if self._state.device.name == "mps" else device_of(self._state)
        parts = [tensor.reshape(-1).to(device).double() for tensor in on_device]
        if dist.get_world_size() == 1:
            return on_host + (torch.cat(parts).tolist() if parts else [])
        terms = torch.cat([torch.tensor(on_host, dtype=torch.float64).to(device), *parts])
        dist.all_reduce(terms)
        return terms.tolist()

    def _first_spoilt(self) -> str | None:
        """Names a parameter that has values which are not finite on any rank. All ranks call it together."""
        watched = {name: item for name, item in (self._watched or {}).items() if not is_lazy(item)}
        own = next((name for name, item in watched.items() if not _is_finite(item)), None)
        return next(filter(None, dist.all_gather_object(own)), None)


def _is_finite(parameter: torch.Tensor) -> bool:
    return bool(local_part(parameter).detach().isfinite().all())


class Evaluations:
    """Makes a run's evaluations so that a kill loses none. A checkpoint names those that are due but not yet made."""

    def __init__(self, state: State, engine: Engine) -> None:
        self._state, self._engine, self._callback = state, engine, SpecCallback.of(state)
        self._has_made_last = False

    def begin_training(self) -> None:
        self._has_made_last = False

    def make_due(self, event: Event, evaluate: _Evaluate) -> None:
        """Makes those that are due. The last are brought forward, since Composer saves nothing after `FIT_END`."""
        state = self._state
        if event == Event.FIT_END and self._has_made_last:
            return
        due = self._due_at(event)
        is_over = state.max_duration is not None and state.timestamp >= state.max_duration
        last = [label for label in self._due_at(Event.FIT_END) if label not in due] if is_over else []
        if event == Event.BATCH_END and state.dataloader_len == state.timestamp.batch_in_epoch:
            # The end of the epoch is yet to come, and may change the model.
            self._make(due, evaluate)
            self._callback.notes.update({OWED: last} if last else {})
        else:
            self._make(due + last, evaluate)
            self._has_made_last = is_over

    def make_owed(self, evaluate: _Evaluate) -> None:
        """Makes those that the loaded checkpoint names."""
        self._make(self._callback.notes.pop(OWED, []), evaluate)

    def _due_at(self, event: Event) -> list[str]:
        return [item.label for item in self._state.evaluators if item.eval_interval(self._state, event)]

    def _make(self, labels: list[str], evaluate: _Evaluate) -> None:
        notes, due = self._callback.notes, [item for item in self._state.evaluators if item.label in labels]
        if not due:
            return
        notes[OWED] = [item.label for item in due]
        self._engine.run_event(Event.EVAL_BEFORE_ALL)
        for evaluator in due:
            evaluate(evaluator)
            notes[OWED] = notes[OWED][1:]
        del notes[OWED]
        self._engine.run_event(Event.EVAL_AFTER_ALL)


@contextmanager
def going_on_after_failure(state: State, logger: Logger, saver: CheckpointSaver | None) -> Iterator[None]:
    """Leaves a Trainer usable if the block fails. Composer's next `fit` would train on an evaluation's data."""
    loader, label, length = state.dataloader, state.dataloader_label, state.dataloader_len
    evaluators, callback = list(state.evaluators), SpecCallback.of(state)
    try:
        yield
    except BaseException:
        state.set_dataloader(loader, label, -1 if length is None else length)
        state.evaluators = evaluators
        if saver is not None:
            saver.let_go()
        callback.close(state, logger)
        callback.notes.pop(OWED, None)
        raise
