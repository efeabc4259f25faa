"""Exporting a Hugging Face model while it trains."""

from pathlib import Path
from typing import Literal

import torch
from composer.core import Callback, Event, State, Time, TimeUnit
from composer.loggers import Logger
from composer.utils import create_interval_scheduler, dist, format_name_with_dist_and_time
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from loaderspec._errors import DataError
from loaderspec._storage import Folder, temporary_folder
from loaderspec.callbacks._plugin import hugging_face_model
from loaderspec.trainer._checkpoints import Checkpoint, patiently_together, write_hugging_face


class HuggingFaceCheckpointer(Callback):
    """Exports the model at intervals, as `loaderspec export` would. LoRA's adapters are not merged in.

    Args:
        save_folder, huggingface_folder_name: An export goes to `<save_folder>/huggingface/<huggingface_folder_name>`.
        save_interval: A time such as "100ba", or a number of epochs.
        precision: The dtype of the exported weights.
        overwrite: False refuses a folder that exists.
    """

    def __init__(
        self,
        save_folder: str,
        save_interval: str | int,
        huggingface_folder_name: str = "ba{batch}",
        precision: Literal["float32", "bfloat16", "float16"] = "float32",
        overwrite: bool = True,
    ) -> None:
        self._name = f"{save_folder.rstrip('/')}/huggingface/{huggingface_folder_name}"
        self._is_due = create_interval_scheduler(Time.from_input(save_interval, TimeUnit.EPOCH))
        self._dtype, self._overwrites, self._last_step = getattr(torch, precision), overwrite, -1

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        if event == Event.INIT and hugging_face_model(state) is None:
            raise DataError("hf_checkpointer writes Hugging Face models, and this is none. Leave it out.")
        is_due = state.get_elapsed_duration() is not None and self._is_due(state, event)
        if is_due and self._last_step != int(state.timestamp.batch):
            self._last_step = int(state.timestamp.batch)
            self._write(state)

    def _write(self, state: State) -> None:
        folder = Folder(format_name_with_dist_and_time(self._name, state.run_name, state.timestamp))
        weights = get_model_state_dict(state.model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        with patiently_together(f"write {folder}"), temporary_folder() as scratch:
            if dist.get_global_rank() != 0:
                return
            if not self._overwrites and folder.exists():
                raise DataError(f"{folder} exists. Remove it, or set hf_checkpointer's overwrite.")
            model = hugging_face_model(state)
            assert model is not None
            algorithms = [(type(algorithm).__name__,) for algorithm in state.algorithms]
            checkpoint = Checkpoint(str(folder), self._last_step, weights, algorithms, None, model.get_metadata())
            is_apart = model.using_peft and bool(model.model.active_peft_config.base_model_name_or_path)
            write_hugging_face(checkpoint, Path(scratch), is_apart, self._dtype)
            for path in filter(Path.is_file, Path(scratch).rglob("*")):
                folder.file(path.relative_to(scratch).as_posix()).upload(path)
