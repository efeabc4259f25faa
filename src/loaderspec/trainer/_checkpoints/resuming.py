"""Choosing the checkpoint that a Trainer starts from, and putting its given settings into effect."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from composer.core import State
from composer.loggers import Logger, RemoteUploaderDownloader
from composer.utils import dist, format_name_with_dist, maybe_create_object_store_from_uri, parse_uri, partial_format

from loaderspec._composer import loading_with
from loaderspec._errors import DataError, warn
from loaderspec._secrets import without_secrets
from loaderspec.callbacks import SpecCallback
from loaderspec.specs import Loader
from loaderspec.specs._contract import digest
from loaderspec.specs._runtime import cursor_of
from loaderspec.trainer._checkpoints import bucket
from loaderspec.trainer._checkpoints.earlier import mark_earlier_run
from loaderspec.trainer._checkpoints.files import checkpoints_in, roll_back
from loaderspec.trainer._checkpoints.finding import Autoresume
from loaderspec.trainer._checkpoints.names import Names
from loaderspec.trainer._checkpoints.reading import DamagedError, find_checkpoint, load_any_kind, notes_in
from loaderspec.trainer._checkpoints.saver import safe_saver
from loaderspec.trainer._checkpoints.settings import GivenSettings, Override
from loaderspec.trainer._checkpoints.together import on_first_rank, together

# Given to Composer as the load_path, where it would otherwise reach for a bucket with a client of its own.
_OURS_TO_FIND = "a checkpoint in a bucket"
_WHOLE_STATE = {"load_weights_only": False, "ignore_keys": None, "exclude_algorithms": None}


def overrides_of(trainer: Any) -> list[Override]:
    """Returns the settings that a `loaderspec.Trainer` was given, but has from its checkpoint instead."""
    return trainer._resuming.overrides  # noqa: SLF001


class _Start(NamedTuple):
    """The `load_path` that a run was given, and the steps and rows to leave out from there. Checkpoints record it."""

    load_path: str | None
    skipped: list[Any]

    def is_news(self, recorded: list[Any] | None, is_own: bool) -> bool:
        """Whether this is a new instruction, not a repeated one. `is_own` says that it names this run's checkpoint."""
        if recorded is None:
            return is_own
        return self.load_path != recorded[0] or (is_own and self.skipped != recorded[1])


def _cannot_start_from(load_path: str, latest: object, is_own: bool) -> DataError:
    cause = "only a whole run on a disk can be rolled back" if is_own else "this run did not begin from it"
    return DataError(
        f"load_path is {load_path}, but {cause}, and autoresume would go on from {latest}. To start from it, choose "
        "another run_name or save_folder. To go on, leave load_path out."
    )


class Resuming:
    """Finds and loads the checkpoint of a Trainer that is being made with these `arguments`."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._given, self.saver = arguments, safe_saver(arguments)
        self._autoresumes = bool(arguments.get("autoresume"))
        # Where the checkpoint came from if Composer does not know, and whether it was autoresume that found it.
        self._loaded: str | None = None
        self._was_autoresumed = self._is_a_new_start = False

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Surrounds Composer's constructor, which is what loads."""
        try:
            with loading_with(self._load):
                yield
        except BaseException:
            if self.saver is not None:
                self.saver.let_go()
            raise

    def before_load(self, state: State, logger: Logger, saver_in_use: Any) -> None:
        """Notes the given settings and takes the folder. `saver_in_use` is our saver, the user's own, or None."""
        self._state, self._logger, self._saver_in_use = state, logger, saver_in_use
        self.settings = GivenSettings(state, self._given)
        if self.saver is not None and state.train_dataloader is not None:
            self.saver.lock_folder(state)
        follows_link = self._autoresumes and saver_in_use and saver_in_use.latest_filename
        if follows_link and state.fsdp_sharded_state_dict_enabled and not self._autoresumes_from_bucket:
            # For sharded checkpoints Composer only follows the `latest` link, which this repairs.
            self.find_latest()

    def after_load(self) -> None:
        """Puts the given settings into effect, and notes them for the run's checkpoints."""
        state, notes = self._state, SpecCallback.of(self._state).notes
        if state.load_path == _OURS_TO_FIND:
            state.load_path = self._loaded
        mark_earlier_run(state)
        self.overrides = self.settings.put_into_effect(notes.get("settings"), int(state.timestamp.batch) > 0)
        self.is_as_long_as_before = self.settings.has_same_duration(notes.get("settings"))
        notes["settings"] = self.settings.recorded
        if self._is_a_new_start or not self._was_autoresumed:
            notes["start"] = list(self._start)
        if self.overrides and dist.get_global_rank() == 0:
            warn(
                f"Resuming from {state.load_path}: {'; '.join(map(str, self.overrides))}. To train these weights "
                "with the given settings, start another run with load_path and load_weights_only."
            )

    def changed_arguments(self) -> dict[str, Any]:
        """Returns the arguments that Composer is given in place of the user's."""
        given, saver, changes = self._given, self.saver, dict[str, Any]()
        if saver is not None:
            changes |= {"save_folder": saver.folder, "callbacks": [*given["callbacks"], saver]}
        if self._autoresumes_from_bucket:
            if not (given.get("run_name") or os.environ.get("COMPOSER_RUN_NAME") or os.environ.get("RUN_NAME")):
                raise DataError("autoresume needs a run_name. Give one.")
            changes |= {"autoresume": False, "load_path": _OURS_TO_FIND, "load_object_store": None}
        elif bucket.is_in_a_bucket(given.get("load_path")) and given.get("load_object_store") is None:
            changes |= {"load_path": _OURS_TO_FIND}
        return changes

    @property
    def _autoresumes_from_bucket(self) -> bool:
        saver = self.saver
        return self._autoresumes and saver is not None and saver.origin is not None and bool(saver.latest_filename)

    @property
    def _start(self) -> _Start:
        load_path = self._given.get("load_path")
        if load_path is not None:
            load_path = format_name_with_dist(partial_format(str(load_path), rank=0), self._state.run_name)
        loader = self._state.train_dataloader
        if not isinstance(loader, Loader):
            return _Start(without_secrets(load_path), [])
        skipped, excluded = cursor_of(loader).skips.ranges, cursor_of(loader).excluded
        return _Start(without_secrets(load_path), [*map(str, skipped), *[digest(excluded.by_source)] * bool(excluded)])

    def find_latest(self) -> str | None:
        """Returns the checkpoint that autoresume goes on from, if there is one."""
        shows_download = self._given.get("load_progress_bar", True)
        latest = Autoresume(self._saver_in_use, self._state, self._logger, shows_download).find()
        if latest is None:
            return None
        self._was_autoresumed = True
        return str(self._after_any_rollback(latest))

    def _after_any_rollback(self, latest: Path) -> Path:
        """Returns the checkpoint to load. A `load_path` that is new to the run rolls it back to that checkpoint."""
        start, saver = self._start, self._saver_in_use
        if start.load_path is None:
            return latest
        patterns, target = Names(saver, self._state).of_both_kinds("local"), Path(start.load_path).resolve()
        is_own = target in [path.resolve() for path in checkpoints_in(patterns)]
        if target != latest.resolve():
            if not start.is_news(notes_in(str(latest)).get("start"), is_own):
                return latest
            # Autoresume would fetch back the later checkpoints that a logger has uploaded.
            is_uploaded = any(isinstance(logger, RemoteUploaderDownloader) for logger in self._logger.destinations)
            if not is_own or self._given.get("load_weights_only") or is_uploaded:
                raise _cannot_start_from(start.load_path, latest, is_own)
            # Other ranks may still be reading the latest.
            dist.barrier()
            with together():
                if dist.get_global_rank() == 0:
                    aside = roll_back(target, patterns, Path(saver.latest_filename.format(self._state)))
                    print(f"Rolling back to {start.load_path}. The run as it was is in {aside}.", file=sys.stderr)
        self._is_a_new_start = True
        return Path(start.load_path)

    def _load(self, load: Callable[..., Any], *, path: str, **options: Any) -> Any:
        """Loads in place of Composer's `load`, and finds the checkpoint first if it is in a bucket."""
        if path != _OURS_TO_FIND:
            return load_any_kind(load, path, **options)
        found = on_first_rank(self._found_in_bucket) if self._autoresumes_from_bucket else []
        for url in found:
            try:
                self._check_is_repeated(url)
                self._loaded, self._was_autoresumed = url, True
                return load_any_kind(load, url, **options | _WHOLE_STATE)
            except DamagedError:
                if dist.get_global_rank() == 0:
                    warn(f"{url} is damaged or has not all arrived, and is passed over.")
        if found:
            raise bucket.none_whole(found[0])
        if (given := self._given.get("load_path")) is None:
            return None
        self._loaded = path = format_name_with_dist(partial_format(str(given), rank=0), self._state.run_name)
        if bucket.is_in_a_bucket(path) and self._given.get("load_object_store") is None:
            return load_any_kind(load, find_checkpoint(path), **options)
        store = self._given.get("load_object_store") or maybe_create_object_store_from_uri(path)
        return load_any_kind(load, parse_uri(path)[2], **options | {"object_store": store})

    def _found_in_bucket(self) -> list[str]:
        saver = self._saver_in_use
        patterns = Names(saver, self._state).of_both_kinds("remote")
        return bucket.newest_first(saver.link_in_bucket(self._state), patterns, saver.overwrite)

    def _check_is_repeated(self, latest: str) -> None:
        """Refuses a `load_path` that is new to the run. Nothing in a bucket is moved, so there is no rolling back."""
        if (start := self._start).load_path not in (None, latest):
            patterns, key = Names(self.saver, self._state).of_both_kinds("remote"), parse_uri(start.load_path)[2]
            is_own = any(pattern.matches(key) for pattern in patterns)
            if start.is_news(notes_in(latest).get("start"), is_own):
                raise _cannot_start_from(start.load_path or "", latest, is_own)
