"""Redoing one step of a run from an earlier checkpoint, in a Trainer that writes nothing beside that run."""

import copy
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

import torch
from composer.core import Callback, Event, State
from composer.loggers import Logger
from composer.utils import dist

from loaderspec._errors import DataError
from loaderspec._journal import Journal, Start, differences_in
from loaderspec._storage import temporary_folder
from loaderspec.callbacks._plugin import LoaderData
from loaderspec.config._calls import collection_call
from loaderspec.config._kept import run_folder_at
from loaderspec.config._starts import config_of
from loaderspec.config.building import trainer_arguments_on_devices, trainer_from
from loaderspec.config.history import check_is_as_trained
from loaderspec.diagnostics import described_rows
from loaderspec.specs._runtime import cursor_of
from loaderspec.trainer import Trainer
from loaderspec.trainer._checkpoints import LATEST, is_there
from loaderspec.trainer._recording import StepSeen, recorder_of

_NOT_FOR_A_REPLAY = ("save_", "autoresume", "loggers", "profiler", "eval_", "log_to_console", "progress_bar")
_DEGREES = ("data_parallel_shard_degree", "data_parallel_replicate_degree")


class Replayed(NamedTuple):
    """A step that has been redone.

    Attributes:
        checkpoint: The one that it went on from, or None for the model as the run first built it.
        matches: Whether all the journal's checksums came back. `differs` names those that did not.
        rows: Each has `row`, `source`, `loss`, `where` and `text`. The highest loss is first.
        why_no_losses: Why the rows have no losses, if they have none.
    """

    step: int
    checkpoint: str | None
    matches: bool
    is_exact: bool
    differs: list[str]
    loss: float
    recorded_loss: float
    why_no_losses: str | None
    rows: list[dict[str, Any]]


class _Stop(BaseException):
    """Leaves a `fit` on all ranks at once."""


class _Watch(Callback):
    """Describes this rank's rows of one step, and stops a run that has reached step `stop`."""

    def __init__(self, step: int, stop: int) -> None:
        self.step, self._stop = step, stop
        self.rows: dict[int, dict[str, Any]] = {}
        self.seen: StepSeen | None = None

    def batch_start(self, state: State, logger: Logger) -> None:
        if int(state.timestamp.batch) >= self._stop:
            raise _Stop
        if int(state.timestamp.batch) == self.step and (data := LoaderData.of(state.dataloader)) and not data.is_echo:
            for batch, step in data.as_read(state.batch):
                self.rows |= enumerate(described_rows(data.loader, data.marked(batch), step), step.first)

    def take(self, seen: StepSeen) -> None:
        self.seen = seen
        raise _Stop


def replay(journal: Journal, step: int, overrides: Sequence[str]) -> Replayed:
    """Redoes the steps from the nearest checkpoint up to this one, each with the config that it had."""
    last = journal.start_with(step)
    done, checkpoint = _nearest_checkpoint(journal, step)
    starts, source = [start for start in journal.starts if start.stop > done and start.first <= step], checkpoint
    with temporary_folder() as own, warnings.catch_warnings(action="ignore"):
        for start in starts:
            arguments = _arguments_of(start, journal, source, overrides)
            # The ranks have only now been joined.
            scratch = f"{dist.all_gather_object(str(own))[0]}/{start.first}"
            watch = _Watch(step, step + 1 if start is last else start.stop)
            saving = {} if start is last else {"save_folder": scratch, "save_interval": _once_at(start.stop)}
            with closing(trainer_from({**arguments, "callbacks": arguments["callbacks"][:-1], **saving})) as trainer:
                _run(trainer, start, max(done, start.first), watch)
            source = f"{scratch}/{LATEST}"
        rows = {slot: row for theirs in dist.all_gather_object(watch.rows) for slot, row in theirs.items()}
    if watch.seen is None:
        raise DataError(f"The replay ended before step {step}. A callback or an override has changed the run's length.")
    return _compared(step, checkpoint, last, watch.seen, rows)


def _nearest_checkpoint(journal: Journal, step: int) -> tuple[int, str | None]:
    """Returns the steps done in the last checkpoint that is not after a step, and where that is."""
    # A name that has no step in it is saved again and again.
    by_name = {name: done for done, name in journal.checkpoints()}
    for name, done in sorted(by_name.items(), key=lambda item: item[1], reverse=True):
        # A rollback moves the later checkpoints into a folder of their own, and leaves the earlier ones above it.
        for folder in (journal.run, journal.run.parent)[: 1 + journal.run.name.startswith("rolled-back-")]:
            if done <= step and is_there(place := str(folder.file(name))):
                return done, place
    first = journal.starts[0]
    if first.first and not is_there(first.facts["loaded"] or ""):
        raise DataError(
            f"{journal.run} has no checkpoint from before step {step}, and {first.facts['loaded']}, with which its "
            "journal begins, is not there. Put one back."
        )
    return first.first, first.facts["loaded"] if first.first else None


def _arguments_of(start: Start, journal: Journal, checkpoint: str | None, overrides: Sequence[str]) -> dict[str, Any]:
    try:
        config = _for_a_replay(config_of(start, overrides), start, checkpoint)
        return trainer_arguments_on_devices(config, _folder_of(journal), evaluates=False)
    except DataError as error:
        if (folder := start.facts.get("working_folder")) in (None, os.getcwd()):
            raise
        raise DataError(f"{error} The run's paths are relative to {folder}, in which it was started.") from error


def _folder_of(journal: Journal) -> Any:
    """Returns the folder that has the vocabularies and statistics of the run."""
    return run_folder_at(str(journal.run)) or run_folder_at(str(journal.run.parent))


def _for_a_replay(config: dict[str, Any], start: Start, checkpoint: str | None) -> dict[str, Any]:
    """Returns a start's config without all that watches or saves a run. A user's callback may train, and so stays."""
    left_out = (*_NOT_FOR_A_REPLAY, *["load_"] * (checkpoint is not None))
    config = {key: value for key, value in config.items() if not key.startswith(left_out)}
    callbacks = (config.get("callbacks") or {}).items()
    config["callbacks"] = {
        name: own for name, own in callbacks if not collection_call("callbacks", name, own).target.is_built_in
    }
    config |= {"strict_resume": False, "progress_bar": False} | (
        {} if checkpoint is None else {"load_path": checkpoint}
    )
    config["device_train_microbatch_size"] = start.facts["settings"]["device_train_microbatch_size"]
    if dist.get_world_size() != start.facts["world_size"]:
        parallelism = {**(config.pop("parallelism_config", None) or {})}
        fsdp = config.pop("fsdp_config", None) if config.get("fsdp_config") is not None else parallelism.get("fsdp")
        config.pop("tp_config", None)
        if fsdp is not None and (dist.get_world_size() > 1 or torch.cuda.is_available()):
            config["fsdp_config"] = {key: value for key, value in fsdp.items() if key not in _DEGREES}
    return config


def _once_at(steps: int) -> Any:
    return lambda state, event: event == Event.BATCH_CHECKPOINT and int(state.timestamp.batch) == steps


def _run(trainer: Trainer, start: Start, done: int, watch: _Watch) -> None:
    state = trainer.state
    if int(state.timestamp.batch) != done:
        raise DataError(
            f"{state.load_path} is after {int(state.timestamp.batch)} steps, but was after {done} when it was saved. "
            "Move it away, and an earlier one is taken."
        )
    check_is_as_trained(copy.copy(state.train_dataloader), start.facts["loader"], start)
    cursor_of(state.train_dataloader).replayed_ranks = start.facts["data_parallel_ranks"]
    state.callbacks.append(watch)
    recorder_of(trainer).watched = watch.step, watch.take
    with suppress(_Stop):
        trainer.fit()


def _compared(step: int, checkpoint: str | None, start: Start, seen: StepSeen, rows: dict[int, Any]) -> Replayed:
    recorded, modules = start.steps[step - start.first :][:1], start.facts["modules"]
    found = differences_in(recorded, seen.step.as_record(), modules, seen.modules, heeds_loss=True)
    differs = [name for name, each in found.items() if each.any()]
    listed = list(_with_losses(rows, seen.losses))
    listed.sort(
        key=lambda row: -math.inf if row["loss"] is None else math.inf if math.isnan(row["loss"]) else row["loss"],
        reverse=True,
    )
    is_exact = bool(modules and seen.modules)
    return Replayed(
        step,
        checkpoint,
        not differs,
        is_exact,
        differs,
        seen.step.loss,
        float(recorded["loss"][0]),
        seen.why_not,
        listed,
    )


def _with_losses(rows: dict[int, Any], losses: list[float | None] | None) -> Iterator[dict[str, Any]]:
    for slot, row in sorted(rows.items()):
        yield {**row, "loss": losses and losses[slot]}
