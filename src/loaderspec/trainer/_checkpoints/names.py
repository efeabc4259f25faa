"""Recognising a run's checkpoints by their names."""

import glob
import os
import re
from pathlib import Path, PurePosixPath
from typing import Literal

from composer.callbacks import CheckpointSaver
from composer.core import State
from composer.utils import FSDPConfig

_PLACEHOLDER = re.compile(r"\{(\w+)[^}]*\}")
# The counts that never go down in a run, then the ones that order checkpoints within an epoch.
_CLOCKS = ("batch", "sample", "token", "iteration", "epoch", "batch_in_epoch", "sample_in_epoch", "token_in_epoch")


class NamePattern:
    """A checkpoint's path, with its time left as placeholders."""

    def __init__(self, text: str) -> None:
        parts = _PLACEHOLDER.split(text)
        literals, self._fields = parts[::2], parts[1::2]
        self.text, self.prefix, self.glob = text, literals[0], "*".join(map(glob.escape, literals))
        self._expression = re.compile(r"([\d.:]+)".join(map(re.escape, literals)))

    def matches(self, name: str) -> bool:
        return self._expression.fullmatch(name) is not None

    def clock(self, name: str) -> list[int]:
        """Returns the counts in a name, which are greater for a later checkpoint. There may be none."""
        match = self._expression.fullmatch(name)
        values = dict(zip(self._fields, match.groups())) if match else {}
        return [int(values[clock]) for clock in _CLOCKS if clock in values]


class Names:
    """What a saver calls rank 0's checkpoints, on the disk and in a store. A sharded one is a folder."""

    def __init__(self, saver: CheckpointSaver, state: State) -> None:
        self._saver, self._state = saver, state
        self.local, self.remote = self._patterns(state.fsdp_sharded_state_dict_enabled)
        self._depth = len(
            PurePosixPath(self._filled(saver.filename.filename, state.fsdp_sharded_state_dict_enabled)).parts
        )

    def of_both_kinds(self, place: Literal["local", "remote"]) -> list[NamePattern]:
        """Returns the patterns of single files and of sharded folders, since a run may have saved both."""
        return [self._patterns(is_sharded)[place == "remote"] for is_sharded in (False, True)]

    def _patterns(self, is_sharded: bool) -> tuple[NamePattern, NamePattern]:
        saver = self._saver
        local = self._filled(saver.filename.format(self._state, keep_placeholders=True), is_sharded)
        remote = self._filled((saver.remote_file_name or saver.filename).filename, is_sharded)
        return NamePattern(os.path.abspath(local)), NamePattern(remote.lstrip("/"))

    def _filled(self, text: str, is_sharded: bool) -> str:
        if is_sharded:
            text = os.path.join(os.path.dirname(text), (self._state.fsdp_config or FSDPConfig).sharded_ckpt_prefix_dir)
        return os.path.normpath(text.replace("{run_name}", self._state.run_name).replace("{rank}", "0"))

    def path_of(self, remote_name: str) -> Path:
        return Path(*Path(self.local.text).parts[: -self._depth], *PurePosixPath(remote_name).parts[-self._depth :])

    def remote_name_of(self, path: Path) -> str:
        return str(PurePosixPath(*PurePosixPath(self.remote.text).parts[: -self._depth], *path.parts[-self._depth :]))
