"""What a Trainer prints: a bar on a terminal, a line now and then in a log, and all of it once a machine."""

import io
import sys
import time
from collections.abc import Iterable, Mapping
from typing import Any, TextIO

import torch
from composer.core import State
from composer.loggers import ConsoleLogger, Logger, LoggerDestination, ProgressBarLogger
from composer.utils import dist, ensure_tuple

from loaderspec._composer import set_step_label
from loaderspec._progress import SECONDS_BETWEEN_LINES, is_watched
from loaderspec._secrets import shown


def console_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments that put plain lines in place of Composer's bar, if no terminal is watching."""
    stream, loggers = given.get("console_stream", "stderr"), list(ensure_tuple(given.get("loggers")))
    stream = getattr(sys, stream.lower(), stream) if isinstance(stream, str) else stream
    if is_watched(stream) or any(isinstance(logger, ProgressBarLogger) for logger in loggers):
        return {}
    has_lines = given.get("log_to_console") or any(isinstance(logger, ConsoleLogger) for logger in loggers)
    lines = [ProgressLines(stream)] if given.get("progress_bar", True) and not has_lines else []
    return {"progress_bar": False, "load_progress_bar": False, "loggers": [*loggers, *lines]}


def quieten(loggers: Iterable[LoggerDestination], shows_hyperparameters: bool) -> None:
    for logger in loggers:
        if isinstance(logger, (ConsoleLogger, ProgressBarLogger)):
            # Unless more were asked for, the hyperparameters are only Composer's version and the lack of a NODENAME.
            logger.hparams_already_logged_to_console = not shows_hyperparameters
        if isinstance(logger, ConsoleLogger):
            logger.stream = _Nowhere() if dist.get_local_rank() > 0 else logger.stream
            set_step_label(logger, _step_label)


def _step_label(state: State) -> str:
    """Labels the step that has just ended. Composer would count batches from 1, and within each epoch."""
    return f"[step={max(0, int(state.timestamp.batch) - 1)}]"


def _share_done(state: State) -> float | None:
    """Returns how much of the run is done. Composer may count only whole epochs."""
    done, steps = state.get_elapsed_duration(), state.dataloader_len
    if done is not None and state.max_duration.unit.value == "ep" and state.dataloader_label == "train" and steps:
        return (
            int(state.timestamp.epoch) + int(state.timestamp.batch_in_epoch) / int(steps)
        ) / state.max_duration.value
    return None if done is None else float(done)


class _Nowhere(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)


class ProgressLines(LoggerDestination):
    """Prints a line for the first step, then one every half minute, and one for each evaluation in training."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._due, self._is_standalone = stream, 0.0, False
        self._step = 0
        self._latest: dict[str, Any] = {}

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            is_number = isinstance(value, (int, float)) or (torch.is_tensor(value) and value.numel() == 1)
            if is_number and name.startswith(("loss/", "metrics/")):
                self._latest[name] = value

    def batch_start(self, state: State, logger: Logger) -> None:
        self._step = int(state.timestamp.batch)

    def batch_end(self, state: State, logger: Logger) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + SECONDS_BETWEEN_LINES
            self._say(state, f"Step {self._step}")
        self._latest = {}

    def eval_start(self, state: State, logger: Logger) -> None:
        self._latest = {}

    def eval_end(self, state: State, logger: Logger) -> None:
        if not self._is_standalone:
            self._say(state, f"After {int(state.timestamp.batch)} steps")
        self._latest = {}

    def eval_standalone_start(self, state: State, logger: Logger) -> None:
        self._is_standalone = True

    def eval_standalone_end(self, state: State, logger: Logger) -> None:
        self._is_standalone = False

    def _say(self, state: State, when: str) -> None:
        if dist.get_local_rank() > 0:
            return
        done = _share_done(state)
        share = "" if done is None else f" ({min(1, done):.0%})"
        values = ", ".join(f"{name} {float(value):.4f}" for name, value in self._latest.items())
        print(shown(f"{when}{share}: {values}"), file=self._stream, flush=True)
