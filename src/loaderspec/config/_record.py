"""Writing the config that is in effect beside a run's checkpoints, and saying on a resume what has changed."""

import copy
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

from composer.core import Callback, State
from composer.loggers import ConsoleLogger, Logger, ProgressBarLogger
from composer.utils import dist, format_name_with_dist, parse_uri, partial_format

from loaderspec._errors import DataError, warn
from loaderspec._journal import CONFIG, JOURNAL
from loaderspec._secrets import without_secrets
from loaderspec._storage import Folder
from loaderspec.config._calls import COLLECTIONS
from loaderspec.config._kept import recorded_in, run_folder_at
from loaderspec.config._yaml import CONFIG_NAME, as_recorded, to_yaml
from loaderspec.specs._contract import to_json, traits_of
from loaderspec.trainer._checkpoints import LATEST, Override
from loaderspec.trainer._recording import Recorder


def resumed_folder(config: dict[str, Any]) -> Folder | None:
    """Returns the folder of the run that this config resumes, if there is one and it can be read."""

    def filled_in(name: str) -> str:
        return format_name_with_dist(partial_format(name, rank=0), config.get("run_name") or "")

    latest = filled_in(config.get("save_latest_filename") or LATEST)
    if config.get("autoresume") and (folder := run_folder_at(filled_in(config.get("save_folder") or ""), latest)):
        return folder
    if config.get("load_path") and not config.get("load_weights_only"):
        return run_folder_at(os.path.dirname(filled_in(config["load_path"])))
    return None


# Checkpoints hold this class's name, so it must not change.
class _ConfigWriter(Callback):
    """Gives loggers the resolved config, and writes it and what was learned from the data beside the checkpoints."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config, self._is_due = copy.deepcopy(config), True

    def note_resume(self, state: State, overrides: list[Override], arguments: dict[str, Any]) -> None:
        """Records the settings in which the checkpoint overruled the config, and warns of any other changes."""
        self._config["run_name"] = state.run_name
        # Each object whose settings a checkpoint can overrule is paired with the block that holds its options.
        blocks = [(None, self._config)]
        for key in COLLECTIONS:
            blocks += zip(arguments[key], (self._config.get(key) or {}).values())
        for override, (owner, block) in product(overrides, blocks):
            if owner is override.owner and override.name in (block or ()):
                block[override.name] = override.in_effect
        if int(state.timestamp.batch) and (folder := self._folder(state)):
            with suppress(DataError, ImportError):
                _warn_of_changes(recorded_in(folder), as_recorded(self._config))

    def tell(self, recorder: Recorder, file: str) -> None:
        """Has the journal keep the config with each start, which is what a replay builds."""
        recorded = as_recorded(self._config)
        recorder.settings = {key: value for key, value in _flattened(recorded) if "exclude_rows" not in key.split(".")}
        recorder.files[CONFIG] = to_yaml(recorded)
        recorder.facts = without_secrets({"working_folder": os.getcwd(), "yaml_folder": os.path.dirname(file)})

    # The start of `fit` would be too early: its checks may yet refuse this run.
    def batch_start(self, state: State, logger: Logger) -> None:
        is_due, self._is_due = self._is_due, False
        if not is_due:
            return
        for destination in logger.destinations:
            if not isinstance(destination, (ConsoleLogger, ProgressBarLogger)):
                destination.log_hyperparameters(without_secrets(as_recorded(self._config)))
        if (folder := self._folder(state)) is None:
            return
        step = int(state.timestamp.batch) if state.load_path else 0
        since = f"# In effect since step {step}. The folder {JOURNAL} has the config of every start.\n"
        files = {CONFIG_NAME: since * bool(step) + to_yaml(as_recorded(self._config))}
        for name, value in traits_of(state.train_dataloader.dataset).learned.items():
            if value is not None:
                files[f"{name}.json"] = to_json(value)
        for name, text in files.items():
            with folder.file(name).written_atomically() as temporary:
                temporary.write_text(text)

    def _folder(self, state: State) -> Folder | None:
        folder = self._config.get("save_folder")
        if folder is None or parse_uri(folder)[0] not in ("", "s3", "gs", "az") or dist.get_global_rank() != 0:
            return None
        return Folder(format_name_with_dist(folder, state.run_name))


def _warn_of_changes(recorded: dict[str, Any], current: dict[str, Any]) -> None:
    # Neither side of the comparison may show a secret.
    before, now = (dict(_flattened(without_secrets(config))) for config in (recorded, current))
    # The Loader says in one line how a run is steered.
    told_elsewhere: tuple[str, ...] = "strict_resume", "train_loader.dataset.specs", "train_loader.dataset.weights"
    told_elsewhere += ("train_loader.",) * (before.get("train_loader.name") != now.get("train_loader.name"))
    changed = [
        f"{key} was {_shown(before.get(key))}, and {_shown(now.get(key))} is now in effect"
        for key in {**before, **now}
        if before.get(key) != now.get(key) and not key.startswith(told_elsewhere)
    ]
    if changed:
        warn(f"The config has changed since this run last trained: {'; '.join(changed)}.")


def _shown(value: Any) -> str:
    return "the default" if value is None else repr(value)


def _flattened(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(node, dict) or not node:
        yield path, node
        return
    for key, value in node.items():
        yield from _flattened(value, f"{path}.{key}".lstrip("."))
