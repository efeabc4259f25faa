"""The Loader that has a given step of a config's run, whatever has been changed in that run."""

import os
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

from loaderspec._errors import DataError, MissingFileError
from loaderspec._journal import Journal, NoJournalError, Start
from loaderspec._storage import is_url
from loaderspec.config._kept import run_folder_at
from loaderspec.config._starts import config_of
from loaderspec.config.data import train_loader
from loaderspec.diagnostics import estimate_tokens
from loaderspec.specs import Loader
from loaderspec.specs._runtime import cursor_of
from loaderspec.specs._steering import Clock

_BUCKETS = ("s3://", "gs://", "az://")


class Found(NamedTuple):
    """A Loader whose numbering has the step, and a sentence on which run it follows if that is not the config alone."""

    loader: Loader
    remark: str | None = None


def loader_with(config: dict[str, Any], step: int | None) -> Found:
    """Returns the Loader that made a step of the config's run, or that will. None stands for the steps to come."""
    run, journal = _filled_in(config, "save_folder"), None
    try:
        with suppress(NoJournalError):
            journal = Journal(run) if run and (not is_url(run) or run.startswith(_BUCKETS)) else None
        checkpoint, is_a_new_start = _checkpoint_to_resume(config, run, journal)
    except (DataError, ImportError) as error:
        return _by_itself(config, f"its run cannot be read. {error}")
    loader = train_loader(config, run_folder_at(os.path.dirname(checkpoint)) if checkpoint else None)
    done, remark = 0, None
    if checkpoint is None:
        estimate_tokens(loader, 0)
    else:
        try:
            done = _resume(loader, checkpoint, config)
        except DataError as error:
            return _by_itself(
                config, f"it cannot go on from {checkpoint}. For that run, inspect the config.yaml beside it. {error}"
            )
        remark = f"This goes on from {checkpoint}."
    start = None if step is None or journal is None else journal.start_of(step)
    if step is not None and start is not None and checkpoint is not None and (step < done or not is_a_new_start):
        redone = " No checkpoint has it, so a resume makes it anew." * (step >= done)
        return Found(_as_trained(start, step, run), f"This is the step as {run} had it.{redone}")
    if step is not None and step < cursor_of(loader).source.numbering.mark.step:
        raise DataError(
            f"Step {step} is before {checkpoint}, and the run's data or batch size has changed since. Its journal does "
            "not have that step, so inspect it with the config and the save_folder that trained on it."
        )
    cursor_of(loader).check_can_train()
    return Found(loader, remark)


def _by_itself(config: dict[str, Any], reason: str) -> Found:
    estimate_tokens(loader := train_loader(config), 0)
    return Found(loader, f"This is the file as a new run would read it, since {reason}")


def _filled_in(config: dict[str, Any], key: str) -> str | None:
    name = config.get(key)
    return name and str(name).replace("{run_name}", str(config.get("run_name"))).replace("{rank}", "0")


def _checkpoint_to_resume(config: dict[str, Any], run: str | None, journal: Journal | None) -> tuple[str | None, bool]:
    """Returns the checkpoint that the config would go on from, and whether that is by a `load_path` that is new."""
    given = None if config.get("load_weights_only") else _filled_in(config, "load_path")
    is_new = given is not None and (
        journal is None or journal.starts[-1].facts["settings"].get("load_path") != config["load_path"]
    )
    latest = _filled_in(config, "save_latest_filename") or "latest-rank0.pt"
    has_run = run is not None and run_folder_at(run, latest) is not None
    for place in [given] * is_new + [run] * has_run + [given]:
        if place is not None:
            # Only now is Composer needed.
            from loaderspec.trainer._checkpoints import find_checkpoint

            with suppress(MissingFileError):
                return find_checkpoint(place, latest), is_new
    return None, False


def _resume(loader: Loader, checkpoint: str, config: dict[str, Any]) -> int:
    """Puts a Loader where a Trainer would from this checkpoint, and returns the number of steps that are done."""
    from loaderspec.trainer._checkpoints import place_in

    (steps, epoch, step_in_epoch, tokens), state = place_in(checkpoint)
    cursor = cursor_of(loader)
    cursor.clock = cursor.clock._replace(tokens=tokens)
    if state is not None and steps:
        with warnings.catch_warnings(action="ignore"):
            cursor.load_state_dict(state, config.get("strict_resume", True), epoch)
    cursor.resume_at(steps, epoch, step_in_epoch)
    estimate_tokens(loader, steps)
    return steps


def _as_trained(start: Start, step: int, run: str | None) -> Loader:
    loader = train_loader(config_of(start, with_model=False), run_folder_at(run or ""))
    states = [
        start.facts["loader"],
        *(note["loader"] for note in start.notes if "loader" in note and note["step"] <= step),
    ]
    # Without a clock, it keeps to the stages as the run placed them.
    cursor_of(loader).clock = Clock()
    check_is_as_trained(loader, states[-1], start)
    return loader


def check_is_as_trained(loader: Loader, state: dict[str, Any], start: Start) -> None:
    """Loads a state of a start into a Loader of its config, and refuses data that has changed since."""
    try:
        with warnings.catch_warnings(action="ignore"):
            loader.load_state_dict(state)
    except DataError as error:
        cause = str(error).partition(": ")[2].partition(". ")[0]
        raise DataError(
            f"The data is no longer what steps {start.first} to {start.stop - 1} were trained on: {cause}. Put it back "
            "to see those steps again."
        ) from error
