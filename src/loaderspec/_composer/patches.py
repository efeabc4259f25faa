"""Reading and replacing private parts of Composer, outside its Trainer. A context manager undoes its patch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from composer.algorithms.sam import SAMOptimizer
from composer.callbacks import CheckpointSaver
from composer.core import DataSpec, State
from composer.loggers import ConsoleLogger, Logger
from composer.models import HuggingFaceModel
from composer.optim.scheduler import _convert_time
from composer.utils import FSDPConfig, checkpoint
from torch.distributed.checkpoint import StorageReader
from torch.distributed.checkpoint.state_dict import StateDictOptions
from torch.distributed.fsdp import fully_shard

_Patch = AbstractContextManager[Any]

convert_time = _convert_time


def device_of(state: State) -> torch.device:
    return state.device._device


def default_token_count(data: DataSpec, batch: Any) -> int:
    return data._default_get_num_tokens_in_batch(batch)  # noqa: SLF001


def set_step_label(logger: ConsoleLogger, label: Callable[[State], str]) -> None:
    logger._get_progress_string = label  # noqa: SLF001


def set_integrations(state: State, describe: Callable[[], dict[str, Any]]) -> None:
    state._get_integrations_state_dict = describe  # noqa: SLF001


class HookedSaver(CheckpointSaver):
    """Writes its checkpoints through `save`, which a subclass defines."""

    def _save_checkpoint(self, state: State, logger: Logger) -> None:
        self.save(state, logger)


def loading_with(load: Callable[..., Any]) -> _Patch:
    """Has Composer load checkpoints through `load`, whose first argument is Composer's own function."""
    return patch.object(checkpoint, "load_checkpoint", partial(load, checkpoint.load_checkpoint))


def filling_with(fill: Callable[..., None]) -> _Patch:
    """Has Composer read a sharded checkpoint's values through `fill`, whose first argument is its own function."""
    return patch.object(checkpoint, "dist_cp_load", partial(fill, checkpoint.dist_cp_load))


def loading_as(state: State, is_sharded: bool) -> _Patch:
    """Has Composer expect a sharded checkpoint or a full one, whichever kind the run will save."""
    if state.fsdp_enabled:
        return patch.object(state.fsdp_config, "state_dict_type", "sharded" if is_sharded else "full")
    # Composer asks for a config only to take a planner from it.
    return patch.object(state, "_fsdp_config", FSDPConfig()) if is_sharded and not state.fsdp_config else nullcontext()


def load_sharded(reader: StorageReader, state: State, **options: Any) -> Any:
    with patch.object(checkpoint, "FileSystemReaderWithValidation", lambda _: reader):
        return checkpoint.load_sharded_checkpoint(source_path=".", state=state, **options)


def checking_algorithms(check: Callable[[Any], None]) -> _Patch:
    """Shows `check` a checkpoint's algorithms before Composer makes them again."""
    apply = State._apply_required_algorithms  # noqa: SLF001

    def check_and_apply(state: State, saved: dict[str, Any], *arguments: Any) -> None:
        check(saved["algorithms"])
        apply(state, saved, *arguments)

    return patch.object(State, "_apply_required_algorithms", check_and_apply)


def clipping_with(clip: Callable[[str, float], None]) -> _Patch:
    """Has `GradientClipping` call `clip` with its kind and its threshold."""

    def apply(clipping_type: str, clipping_threshold: float, **_: Any) -> None:
        clip(clipping_type, clipping_threshold)

    module = import_module("composer.algorithms.gradient_clipping.gradient_clipping")
    return patch.object(module, "apply_gradient_clipping", apply)


def sam_norm_from(sam: SAMOptimizer, norm: Callable[[], torch.Tensor]) -> _Patch:
    return patch.object(sam, "_grad_norm", norm)


def leaving_whole(state: State, modules: list[torch.nn.Module], parameters: list[Any]) -> _Patch:
    """Keeps FSDP from sharding the `parameters`, which are those that the `modules` hold directly."""
    if state.fsdp_config_version == 1:
        return patch.object(state.fsdp_config, "ignored_modules", modules)
    return patch("composer.distributed.fsdp2.fully_shard", partial(fully_shard, ignored_params=set(parameters)))


def keep_from_offloading(state: State) -> None:
    """Stops FSDP1 moving a checkpoint's tensors to the CPU and reusing their memory, which on a CPU ruins them."""

    def options(**given: Any) -> StateDictOptions:
        return StateDictOptions(**{**given, "cpu_offload": False})

    for getter in "get_model_state_dict", "get_optim_state_dict":
        setattr(state, getter, patch("composer.core.state.StateDictOptions", options)(getattr(state, getter)))


def save_checkpoint(state: State, path: str, options: dict[str, Any]) -> bool:
    """Has Composer write a checkpoint to exactly this path. Returns whether this rank wrote a file."""
    return checkpoint._save_checkpoint(state, path, **options) is not None


class UncheckedHuggingFaceModel(HuggingFaceModel):
    """Composer's wrapper of a transformers model, which is told whether the model is causal and checks no tokenizer."""

    def __init__(self, model: Any, tokenizer: Any, is_causal: bool, **metrics: Any) -> None:
        # Composer would import every causal model there is, which takes seconds, to find that out.
        with patch("composer.models.huggingface._is_registered_causal_lm", return_value=is_causal):
            super().__init__(model, tokenizer, bool(metrics), should_save_peft_only=False, **metrics)

    def _check_tokenizer_and_maybe_resize_embeddings(self, allow_embedding_resizing: bool) -> None:
        """Does nothing: only the data's ids have to fit, and some tokenizers have more ids than their own model."""


def lift_length(state: State) -> None:
    """Keeps Composer from cutting off the pass that it is about to begin. Set `dataloader_len` again once it has."""
    state._dataloader_len = None  # noqa: SLF001
