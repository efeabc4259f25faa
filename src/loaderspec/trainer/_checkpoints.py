"""Checkpoints that survive a crash: atomic writes, a repaired `latest` link, and a save on SIGTERM."""

import inspect
import os
import shutil
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import composer
import torch
from composer.core import State
from composer.loggers import Logger
from composer.utils import checkpoint, dist, parse_uri

from loaderspec._errors import DataError
from loaderspec.trainer._checkpoint_files import flush, point_link, repair_latest

_SAVER_ARGUMENTS = {
    "save_filename": "filename",
    "save_latest_filename": "latest_filename",
    "save_interval": "save_interval",
    "save_overwrite": "overwrite",
    "save_weights_only": "weights_only",
    "save_ignore_keys": "ignore_keys",
    "save_num_checkpoints_to_keep": "num_checkpoints_to_keep",
}


def with_safe_saver(arguments: dict[str, Any]) -> dict[str, Any]:
    """A Trainer's arguments, with our saver in place of the one that Composer would make from them."""
    folder, callbacks = arguments.get("save_folder"), arguments["callbacks"]
    if folder is None or any(isinstance(item, composer.callbacks.CheckpointSaver) for item in callbacks):
        return arguments
    defaults = inspect.signature(composer.Trainer.__init__).parameters
    options = {ours: arguments.get(name, defaults[name].default) for name, ours in _SAVER_ARGUMENTS.items()}
    remote = Path(parse_uri(str(folder))[2])
    saver = CheckpointSaver(
        folder=str(folder),
        remote_file_name=remote / options["filename"],
        latest_remote_file_name=options["latest_filename"] and remote / options["latest_filename"],
        **options,
    )
    saver.autoresume = bool(arguments.get("autoresume"))
    return {**arguments, "save_folder": str(folder), "callbacks": [*callbacks, saver]}


# Checkpoints file a callback's state under its class name, so this shares its parent's.
class CheckpointSaver(composer.callbacks.CheckpointSaver):
    autoresume = False
    _terminated = False
    _earlier_handler: Any = None

    def before_load(self, state: State, logger: Logger) -> None:
        if not self.autoresume or self.remote_uploader is not None or self.latest_filename is None:
            return
        problem = [None]
        if dist.get_global_rank() == 0:
            try:
                repair_latest(self._name_pattern(state), Path(self.latest_filename.format(state)))
            except DataError as error:
                problem = [error]  # type: ignore[list-item]
        dist.broadcast_object_list(problem)
        if problem[0] is not None:
            raise problem[0]

    def _name_pattern(self, state: State) -> str:
        """A checkpoint's path, with its time left as placeholders."""
        pattern = self.filename.format(state, keep_placeholders=True)
        if state.fsdp_sharded_state_dict_enabled:
            pattern = os.path.join(os.path.dirname(pattern), state.fsdp_config.sharded_ckpt_prefix_dir)
        return pattern.replace("{run_name}", state.run_name).replace("{rank}", "0")

    def after_load(self, state: State, logger: Logger) -> None:
        # Composer forgets the earlier checkpoints on resume, so it would keep them for ever.
        if self.autoresume and dist.get_global_rank() == 0 and not state.fsdp_sharded_state_dict_enabled:
            folder = Path(self.filename.format(state)).parent
            earlier = self.all_saved_checkpoints_to_timestamp
            self.saved_checkpoints = [path for path in earlier if Path(path).parent == folder and Path(path).exists()]

    def fit_start(self, state: State, logger: Logger) -> None:
        super().fit_start(state, logger)
        if threading.current_thread() is threading.main_thread() and self._earlier_handler is None:
            self._earlier_handler = signal.signal(signal.SIGTERM, self._note_termination) or signal.SIG_DFL

    def _note_termination(self, *_: Any) -> None:
        self._terminated = True

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        super().batch_checkpoint(state, logger)
        terminated = self._terminated
        if dist.get_world_size() > 1:
            anywhere = state.device.tensor_to_device(torch.tensor(int(terminated)))
            dist.all_reduce(anywhere, reduce_operation="MAX")
            terminated = bool(anywhere)
        if not terminated:
            return
        if self.last_checkpoint_batch != state.timestamp.batch:
            self._save_checkpoint(state, logger)
        # Waits for uploads. No rank may exit before that, or the launcher would end the others.
        super().fit_end(state, logger)
        dist.barrier()
        if dist.get_global_rank() == 0:
            print(f"\nSIGTERM: saved step {int(state.timestamp.batch)} and stopped.", file=sys.stderr)
        self._stop_listening()
        raise SystemExit(128 + signal.SIGTERM)

    def fit_end(self, state: State, logger: Logger) -> None:
        super().fit_end(state, logger)
        self._stop_listening()

    def close(self, state: State, logger: Logger) -> None:
        self._stop_listening()
        super().close(state, logger)

    def _stop_listening(self) -> None:
        if self._earlier_handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._earlier_handler)
        self._earlier_handler, self._terminated = None, False

    def _save_checkpoint(self, state: State, logger: Logger) -> None:
        # An upload appears whole or not at all, and a sharded checkpoint's metadata is written last.
        if self.remote_uploader is not None or state.fsdp_sharded_state_dict_enabled:
            super()._save_checkpoint(state, logger)
            return
        self.last_checkpoint_batch = state.timestamp.batch
        path = Path(self.filename.format(state))
        self.all_saved_checkpoints_to_timestamp[str(path)] = state.timestamp
        # Same name, other folder: Composer picks the format by the suffix.
        unfinished = path.parent / ".unfinished" / path.name
        name = str(unfinished).replace("{", "{{").replace("}", "}}")
        if checkpoint.save_checkpoint(state, name, weights_only=self.weights_only, ignore_keys=self.ignore_keys):
            flush(unfinished)
            unfinished.replace(path)
            flush(path.parent)
            shutil.rmtree(unfinished.parent)
            self._publish(path, state, logger)

    def _publish(self, path: Path, state: State, logger: Logger) -> None:
        if self.latest_filename is not None and self.num_checkpoints_to_keep != 0:
            point_link(Path(self.latest_filename.format(state)), path)
        remote_name = self.remote_file_name.format(state).lstrip("/")
        logger.upload_file(remote_file_name=remote_name, file_path=path, overwrite=self.overwrite)
        if self.latest_remote_file_name is not None:
            link = Path(self.tmp_dir_for_symlink.name, "latest.symlink")
            link.write_text(remote_name)
            link_name = self.latest_remote_file_name.format(state).lstrip("/") + ".symlink"
            logger.upload_file(remote_file_name=link_name, file_path=link, overwrite=True)
        self.saved_checkpoints = [*(saved for saved in self.saved_checkpoints if saved != str(path)), str(path)]
        if self.num_checkpoints_to_keep >= 0:
            self._rotate_checkpoints()
