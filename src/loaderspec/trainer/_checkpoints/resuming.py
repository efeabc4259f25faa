"""Choosing the checkpoint that a Trainer starts from, and putting its given settings into effect."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import composer
from composer.utils import (
    checkpoint,
    dist,
    format_name_with_dist,
    maybe_create_object_store_from_uri,
    parse_uri,
    partial_format,
)

from loaderspec._errors import DataError, warn
from loaderspec._secrets import without_secrets
from loaderspec.callbacks import SpecCallback
from loaderspec.specs import Loader
from loaderspec.specs._runtime import cursor_of
from loaderspec.trainer._checkpoints import bucket
from loaderspec.trainer._checkpoints.files import checkpoints_in
from loaderspec.trainer._checkpoints.finding import Autoresume
from loaderspec.trainer._checkpoints.loading import load_any_kind
from loaderspec.trainer._checkpoints.names import Names
from loaderspec.trainer._checkpoints.reading import DamagedError, find_checkpoint, notes_in
from loaderspec.trainer._checkpoints.rollback import Start, cannot_start_from, roll_back
from loaderspec.trainer._checkpoints.saver import safe_saver
from loaderspec.trainer._checkpoints.settings import Override, Settings
from loaderspec.trainer._checkpoints.together import together

# Given to Composer as the load_path, where it would otherwise reach for a bucket with a client of its own.
_OURS_TO_FIND = "a checkpoint in a bucket"
_WHOLE_STATE = {"load_weights_only": False, "ignore_keys": None, "exclude_algorithms": None}


def overrides_of(trainer: "ResumingTrainer") -> list[Override]:
    return trainer._overrides  # noqa: SLF001


class ResumingTrainer(composer.Trainer):
    """The part of `loaderspec.Trainer` that saves and loads."""

    def __init__(self, **arguments: Any) -> None:
        self._given, self._saver = arguments, safe_saver(arguments)
        self._autoresumes = bool(arguments.get("autoresume"))
        # Where the checkpoint came from if Composer does not know, and whether it was autoresume that found it.
        self._loaded: str | None = None
        self._was_autoresumed = self._is_a_new_start = False
        try:
            with patch.object(checkpoint, "load_checkpoint", partial(self._load, checkpoint.load_checkpoint)):
                super().__init__(**arguments | self._for_composer())
        except BaseException:
            if self._saver is not None:
                self._saver.let_go()
            raise
        if self.state.load_path == _OURS_TO_FIND:
            self.state.load_path = self._loaded
        notes = self._spec_callback.notes
        self._overrides = self._settings.put_into_effect(notes.get("settings"), int(self.state.timestamp.batch) > 0)
        self._is_as_long_as_before = self._settings.has_same_duration(notes.get("settings"))
        notes["settings"] = self._settings.recorded
        if self._is_a_new_start or not self._was_autoresumed:
            notes["start"] = list(self._start)
        if self._overrides and dist.get_global_rank() == 0:
            warn(
                f"Resuming from {self.state.load_path}: {'; '.join(map(str, self._overrides))}. To train these weights "
                "with the given settings, start another run with load_path and load_weights_only."
            )

    def _for_composer(self) -> dict[str, Any]:
        """Changes to the Trainer's arguments."""
        given, saver, changes = self._given, self._saver, dict[str, Any]()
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
        saver = self._saver
        return self._autoresumes and saver is not None and saver.origin is not None and bool(saver.latest_filename)

    @property
    def _spec_callback(self) -> SpecCallback:
        return next(callback for callback in self.state.callbacks if isinstance(callback, SpecCallback))

    @property
    def _start(self) -> Start:
        load_path = self._given.get("load_path")
        if load_path is not None:
            load_path = format_name_with_dist(partial_format(str(load_path), rank=0), self.state.run_name)
        loader = self.state.train_dataloader
        skipped = cursor_of(loader).skips.ranges if isinstance(loader, Loader) else ()
        return Start(without_secrets(load_path), list(map(str, skipped)))

    def _wrap_model_for_distributed(self, *arguments: Any) -> None:
        """The last thing that Composer does before it looks for a checkpoint."""
        super()._wrap_model_for_distributed(*arguments)
        self._settings = Settings(self.state, self._given)
        if self._saver is not None and self.state.train_dataloader is not None:
            self._saver.lock_folder(self.state)
        saver, is_sharded = self._checkpoint_saver, self.state.fsdp_sharded_state_dict_enabled
        if is_sharded and self._autoresumes and saver and saver.latest_filename and not self._autoresumes_from_bucket:
            # For sharded checkpoints Composer only follows the `latest` link, which this repairs.
            self._get_autoresume_checkpoint()

    def _get_autoresume_checkpoint(self, *_: Any, **__: Any) -> str | None:
        shows_download = self._given.get("load_progress_bar", True)
        latest = Autoresume(self._checkpoint_saver, self.state, self.logger, shows_download).find()
        if latest is None:
            return None
        self._was_autoresumed = True
        return str(self._after_any_rollback(latest))

    def _after_any_rollback(self, latest: Path) -> Path:
        """A `load_path` that the run has not had before is an instruction: to go back to that checkpoint of its own."""
        start, saver = self._start, self._checkpoint_saver
        if start.load_path is None:
            return latest
        patterns, target = Names(saver, self.state).of_both_kinds("local"), Path(start.load_path).resolve()
        is_own = target in [path.resolve() for path in checkpoints_in(patterns)]
        if target != latest.resolve():
            if not start.is_news(notes_in(str(latest)).get("start"), is_own):
                return latest
            if not is_own or self._given.get("load_weights_only") or any(map(_keeps_files, self.logger.destinations)):
                raise cannot_start_from(start.load_path, latest, is_own)
            # Other ranks may still be reading the latest.
            dist.barrier()
            with together():
                if dist.get_global_rank() == 0:
                    aside = roll_back(target, patterns, Path(saver.latest_filename.format(self.state)))
                    print(f"Rolling back to {start.load_path}. Later checkpoints are in {aside}.", file=sys.stderr)
        self._is_a_new_start = True
        return Path(start.load_path)

    def _load(self, load: Callable[..., Any], *, path: str, **options: Any) -> Any:
        """In place of Composer's `load_checkpoint`."""
        if path != _OURS_TO_FIND:
            return load_any_kind(load, path, **options)
        found = self._found_in_bucket() if self._autoresumes_from_bucket else []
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
        self._loaded = path = format_name_with_dist(partial_format(str(given), rank=0), self.state.run_name)
        if bucket.is_in_a_bucket(path) and self._given.get("load_object_store") is None:
            return load_any_kind(load, find_checkpoint(path), **options)
        store = self._given.get("load_object_store") or maybe_create_object_store_from_uri(path)
        return load_any_kind(load, parse_uri(path)[2], **options | {"object_store": store})

    def _found_in_bucket(self) -> list[str]:
        saver, found = self._saver, []
        assert saver is not None
        with together():
            if dist.get_global_rank() == 0:
                patterns = Names(saver, self.state).of_both_kinds("remote")
                found = bucket.newest_first(saver.link_in_bucket(self.state), patterns, saver.overwrite)
        return dist.all_gather_object(found)[0]

    def _check_is_repeated(self, latest: str) -> None:
        """Nothing in a bucket is moved or deleted, so a run there cannot be rolled back."""
        if (start := self._start).load_path not in (None, latest):
            patterns, key = Names(self._saver, self.state).of_both_kinds("remote"), parse_uri(start.load_path)[2]
            is_own = any(pattern.matches(key) for pattern in patterns)
            if start.is_news(notes_in(latest).get("start"), is_own):
                raise cannot_start_from(start.load_path or "", latest, is_own)

    def _train_loop(self) -> None:
        self._settings.reschedule(self._scheduler_step_frequency)
        super()._train_loop()


def _keeps_files(logger: Any) -> bool:
    """Autoresume would fetch later checkpoints back from a bucket that a logger uploads to."""
    return isinstance(logger, composer.loggers.RemoteUploaderDownloader)
