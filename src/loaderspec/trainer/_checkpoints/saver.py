"""The callback that saves, publishes and rotates checkpoints, and that saves once more on SIGTERM."""

import inspect
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import composer
from composer.core import State
from composer.loggers import Logger
from composer.utils import checkpoint, dist, format_name_with_dist, parse_uri, partial_format

from loaderspec._composer import HookedSaver
from loaderspec._errors import UsedFolderError, writing
from loaderspec.callbacks import SpecCallback
from loaderspec.trainer._checkpoints import bucket
from loaderspec.trainer._checkpoints.files import point_link
from loaderspec.trainer._checkpoints.lock import FolderLock, Lease
from loaderspec.trainer._checkpoints.names import Names
from loaderspec.trainer._checkpoints.sharded import INDEX
from loaderspec.trainer._checkpoints.together import on_first_rank, patiently_together, together
from loaderspec.trainer._checkpoints.writing import Uploads, remove_checkpoint, write_checkpoint

# A key of the notes that checkpoints keep: the labels of the evaluations that were due when the run was ended.
OWED = "owed evaluations"
# Composer's 30 s would use up all the time that a job has after SIGTERM.
_UPLOAD_POLL_SECONDS = 1.0
# Schedulers send the first. Slurm's scripts often ask for the second as a warning before the time is up.
_SIGNALS = signal.SIGTERM, signal.SIGUSR1
_SAVER_ARGUMENTS = {
    "save_filename": "filename",
    "save_latest_filename": "latest_filename",
    "save_interval": "save_interval",
    "save_overwrite": "overwrite",
    "save_weights_only": "weights_only",
    "save_ignore_keys": "ignore_keys",
    "save_num_checkpoints_to_keep": "num_checkpoints_to_keep",
}


def safe_saver(arguments: dict[str, Any]) -> "CheckpointSaver | None":
    """Returns our saver in place of the one that Composer would make from these arguments, or None if none."""
    folder, callbacks = arguments.get("save_folder"), arguments["callbacks"]
    if folder is None or any(isinstance(item, composer.callbacks.CheckpointSaver) for item in callbacks):
        return None
    defaults = inspect.signature(composer.Trainer.__init__).parameters
    options = {ours: arguments.get(name, defaults[name].default) for name, ours in _SAVER_ARGUMENTS.items()}
    return CheckpointSaver(str(folder), autoresume=bool(arguments.get("autoresume")), **options)


# Checkpoints file a callback's state under its class name, so this shares its parent's.
class CheckpointSaver(HookedSaver):
    def __init__(self, folder: str, *, autoresume: bool, **options: Any) -> None:
        remote = Path(parse_uri(folder)[2])
        # The scheme and the bucket, if we upload to it ourselves. Composer does to the other stores that it knows.
        self.origin = bucket.origin_of(folder) if bucket.is_in_a_bucket(folder) else None
        super().__init__(
            folder=folder if self.origin is None else ".",
            remote_file_name=remote / options["filename"],
            latest_remote_file_name=options["latest_filename"] and remote / options["latest_filename"],
            **options,
        )
        # The folder is made again only if a logger or Composer's uploader needs it: a kill would leave it behind.
        Path(self.tmp_dir_for_symlink.name).rmdir()
        self._autoresume, self._lock, self.termination = autoresume, FolderLock(), _Termination()
        self._given_folder, self._saved_as_stopped = folder, False
        self.uploads: Uploads | None = None
        # Is called with a checkpoint's name within the folder, or None if the run could not go on from it.
        self.before_save: Callable[[str | None], None] | None = None
        # The Trainer takes this for its save_folder before `init`, and must know if that is a bucket.
        self.folder: str = folder

    def init(self, state: State, logger: Logger) -> None:
        self.folder = self.filename.folder
        super().init(state, logger)
        if self.origin is not None:
            self.folder = self._given_folder
            self.uploads = Uploads(Lease(partial_format(self.folder, run_name=state.run_name, rank=0).rstrip("/")))
        if self.remote_uploader is not None:
            Path(self.tmp_dir_for_symlink.name).mkdir(0o700)

    @property
    def journal_folder(self) -> str | None:
        """The save_folder, unless it is in a store that only Composer can write to."""
        return self._given_folder if self.origin is not None or not parse_uri(self._given_folder)[0] else None

    def link_in_bucket(self, state: State) -> str:
        return f"{self.origin}/{self.latest_remote_file_name.format(state).lstrip('/')}"

    def lock_folder(self, state: State) -> None:
        with patiently_together("take the save_folder"):
            if dist.get_global_rank() == 0 and self.uploads is not None:
                self.uploads.lease.acquire()
            elif dist.get_global_rank() == 0:
                self._lock.acquire(Path(format_name_with_dist(self.folder, state.run_name)))

    def after_load(self, state: State, logger: Logger) -> None:
        # Composer forgets the earlier checkpoints on resume, so it would keep them for ever.
        if self._autoresume and dist.get_global_rank() == 0 and self.origin is None:
            pattern = Names(self, state).local
            earlier = {file: _checkpoint_of(file, state).absolute() for file in self.all_saved_checkpoints_to_timestamp}
            self.saved_checkpoints = [
                file for file, path in earlier.items() if pattern.matches(os.path.normpath(path)) and path.exists()
            ]

    def fit_start(self, state: State, logger: Logger) -> None:
        self.lock_folder(state)
        try:
            super().fit_start(state, logger) if self.origin is None else self._check_bucket_has_no_later(state)
        except FileExistsError as error:
            raise UsedFolderError(
                f"{format_name_with_dist(self.folder, state.run_name)} holds checkpoints that this run would replace. "
                "Set autoresume to go on from them, choose another run_name or save_folder, or set save_overwrite."
            ) from error
        self.termination.listen()

    def _check_bucket_has_no_later(self, state: State) -> None:
        """Refuses to replace later checkpoints. Under autoresume, any later one is a killed upload's remains."""
        if self.overwrite or self._autoresume:
            return
        patterns = Names(self, state).of_both_kinds("remote")
        name = str(_checkpoint_of(self._remote_name(state), state))
        now = max(pattern.clock(name) for pattern in patterns)
        if on_first_rank(lambda: any(clock > now for clock in bucket.listed(f"{self.origin}", patterns).values())):
            raise FileExistsError

    def _remote_name(self, state: State) -> str:
        return checkpoint.get_save_filename(state, self.remote_file_name.filename).lstrip("/")

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        super().batch_checkpoint(state, logger)
        self._stop_if_terminated(state, logger)

    def eval_before_all(self, state: State, logger: Logger) -> None:
        self._stop_if_terminated(state, logger)

    def eval_batch_end(self, state: State, logger: Logger) -> None:
        self._stop_if_terminated(state, logger)

    def fit_end(self, state: State, logger: Logger) -> None:
        if SpecCallback.of(state).is_stopped and not self._saved_as_stopped:
            self.save(state, logger)
        self._finish_uploads(state, logger)
        came_too_late = self.termination.is_heard
        self.let_go()
        if came_too_late:
            # The run has been saved, and the program must not go on as if it had not been told to end.
            signal.raise_signal(signal.SIGTERM)

    def close(self, state: State, logger: Logger) -> None:
        self.let_go()

    def let_go(self) -> None:
        """Releases the folder's lock and the signals' handlers, which are held only while there is training to do."""
        self.termination.stop_listening()
        self._lock.release()
        if self.uploads is not None:
            self.uploads.wait()
            self.uploads.lease.release()

    def _finish_uploads(self, state: State, logger: Logger) -> None:
        if self.uploads is not None:
            self.uploads.finish()
        super().fit_end(state, logger)

    def _stop_if_terminated(self, state: State, logger: Logger) -> None:
        if not self.termination.is_agreed:
            return
        if self.last_checkpoint_batch != state.timestamp.batch or SpecCallback.of(state).notes.get(OWED):
            self.save(state, logger)
        self._finish_uploads(state, logger)
        # No rank may exit before all have uploaded, or the launcher would end the others.
        dist.barrier()
        if dist.get_global_rank() == 0:
            print(
                f"\nSIGTERM: saved and stopped. The run will go on from step {int(state.timestamp.batch)}.",
                file=sys.stderr,
            )
        self.let_go()
        raise SystemExit(128 + signal.SIGTERM)

    def save(self, state: State, logger: Logger) -> None:
        self._saved_as_stopped = SpecCallback.of(state).is_stopped
        if self.before_save is not None:
            name = _checkpoint_of(checkpoint.get_save_filename(state, self.filename.filename), state)
            self.before_save(None if self.weights_only else str(name))
        self._save_to_disk(state, logger) if self.uploads is None else self._save_to_bucket(state, self.uploads)

    def _save_to_bucket(self, state: State, uploads: Uploads) -> None:
        name = f"{self.origin}/{self._remote_name(state)}"
        url = name.rpartition("/")[0] if state.fsdp_sharded_state_dict_enabled else name
        link = self.latest_remote_file_name and self.link_in_bucket(state)
        self.all_saved_checkpoints_to_timestamp[name] = state.timestamp
        uploads.save(state, url, link, weights_only=self.weights_only, ignore_keys=self.ignore_keys)
        self.last_checkpoint_batch = state.timestamp.batch
        self.saved_checkpoints = [*(saved for saved in self.saved_checkpoints if saved != name), name]

    def _save_to_disk(self, state: State, logger: Logger) -> None:
        name = checkpoint.get_save_filename(state, self.filename.format(state, keep_placeholders=True))
        path = _checkpoint_of(name, state)
        # Noted first, so that the checkpoint lists itself.
        self.all_saved_checkpoints_to_timestamp[name] = state.timestamp
        own = write_checkpoint(state, path, weights_only=self.weights_only, ignore_keys=self.ignore_keys)
        self.last_checkpoint_batch = state.timestamp.batch
        with together(), writing(path):
            if dist.get_global_rank() == 0 and self.latest_filename is not None and self.num_checkpoints_to_keep != 0:
                point_link(Path(self.latest_filename.format(state)), path)
        self._upload(own, state, logger)
        if own is not None:
            self.saved_checkpoints = [*(saved for saved in self.saved_checkpoints if saved != str(own)), str(own)]
        while 0 <= self.num_checkpoints_to_keep < len(self.saved_checkpoints):
            oldest = _checkpoint_of(self.saved_checkpoints.pop(0), state)
            if dist.get_global_rank() == 0:
                remove_checkpoint(oldest)

    def _upload(self, own: Path | None, state: State, logger: Logger) -> None:
        """Uploads this rank's file to the bucket or the loggers, and the `latest` pointer once all have arrived."""
        name, is_first = str(_checkpoint_of(self._remote_name(state), state)), dist.get_global_rank() == 0
        files = {} if own is None else {name: own}
        if own is not None and state.fsdp_sharded_state_dict_enabled:
            files = {f"{name}/{file}": own.with_name(file) for file in [own.name, *([INDEX] if is_first else [])]}
        # Under autoresume, anything already there is a killed upload's remains.
        overwrite = self.overwrite or self._autoresume
        for remote_name, file in files.items():
            if self.remote_uploader is None:
                logger.upload_file(remote_file_name=remote_name, file_path=file, overwrite=overwrite)
            else:
                self.remote_uploader.upload_file_async(remote_name, file, overwrite)
        uploading = [remote_name for theirs in dist.all_gather_object(list(files)) for remote_name in theirs]
        if is_first and self.latest_remote_file_name is not None:
            self._upload_pointer(name, uploading, state, logger)

    def _upload_pointer(self, name: str, uploading: list[str], state: State, logger: Logger) -> None:
        latest = self.latest_remote_file_name.format(state).lstrip("/") + bucket.POINTER
        if self.remote_uploader is None:
            if any(destination.can_upload_files() for destination in logger.destinations):
                # A logger may read it later.
                Path(self.tmp_dir_for_symlink.name).mkdir(0o700, exist_ok=True)
                logger.upload_file(remote_file_name=latest, file_path=self._pointer_to(name), overwrite=True)
            return
        self.rank_saves_symlinks, pointer = True, self._pointer_to(name)
        arrival = self.remote_uploader.check_remote_files_exist_async(
            uploading, self.upload_timeout_in_seconds, _UPLOAD_POLL_SECONDS
        )
        # Composer's `batch_end` and `fit_end` take it from here.
        self.symlink_upload_tasks.append((arrival, str(pointer), latest))

    def _pointer_to(self, name: str) -> Path:
        self.symlink_count += 1
        pointer = Path(self.tmp_dir_for_symlink.name, f"latest.{self.symlink_count}.symlink")
        with writing(pointer):
            pointer.write_text(name)
        return pointer


class _Termination:
    """Notes a signal that the job is to end, so that the run can stop where it can be saved."""

    def __init__(self) -> None:
        # Whether this rank has had a signal, and whether any had when the ranks last told each other.
        self.is_heard = self.is_agreed = False
        self._earlier_handlers: dict[int, Any] = {}

    def listen(self) -> None:
        """Handles SIGTERM, and SIGUSR1 unless the program has a handler for that."""
        if threading.current_thread() is threading.main_thread() and not self._earlier_handlers:
            for number in _SIGNALS:
                if number == signal.SIGTERM or signal.getsignal(number) == signal.SIG_DFL:
                    self._earlier_handlers[number] = signal.signal(number, self._note) or signal.SIG_DFL

    def stop_listening(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._earlier_handlers.items():
                signal.signal(number, handler)
        self._earlier_handlers, self.is_heard, self.is_agreed = {}, False, False

    def _note(self, *_: object) -> None:
        self.is_heard = True


def _checkpoint_of(file: str, state: State) -> Path:
    """Returns the checkpoint that a file belongs to. Composer knows a sharded one by one rank's file in it."""
    return Path(file).parent if state.fsdp_sharded_state_dict_enabled else Path(file)
