"""Translating a whole config of LLM Foundry into ours."""

import os
from collections.abc import Mapping
from typing import Any

from loaderspec.config._faults import Faults
from loaderspec.config._schema import top_level_parameters
from loaderspec.config.dialects.foundry._block import Block
from loaderspec.config.dialects.foundry._loaders import Context, loader_of
from loaderspec.config.dialects.foundry._models import model_of, tokenizer_of

_DEFAULTS = {
    "seed": 17,
    "precision": "amp_bf16",
    "device_train_microbatch_size": "auto",
    "progress_bar": False,
    "log_to_console": True,
    "console_log_interval": "1ba",
    "save_interval": "1000ba",
    "dist_timeout": 600.0,
    "load_strict_model_weights": True,
}
_IN_CONTEXT_LEARNING = ("icl_tasks", "icl_tasks_str", "eval_gauntlet", "eval_gauntlet_str")
_ABOUT_IN_CONTEXT_LEARNING = ("icl_seq_len", "icl_max_seq_len", "icl_subset_num_batches")
# Foundry's callbacks that only watch or tidy, and so can be left out without changing any weight.
_WATCHERS = (
    "scheduled_gc",
    "async_eval",
    "eval_output_logging",
    "fdiff_metrics",
    "mbmoe_tok_per_expert",
    "env_logging",
    "run_timeout",
    "loss_perp_v_len",
    "kill_loss_spike",
)


def is_foundrys(config: Mapping[str, Any]) -> bool:
    """Returns whether the config has keys that Foundry requires, and that ours never have."""
    return bool(config.keys() & {"tokenizer", "device_eval_batch_size"}) and "train_loader" in config


def translate(
    given: dict[str, Any], references: set[tuple[Any, ...]], world_size: int | None, faults: Faults
) -> tuple[dict[str, Any], list[str]]:
    """Returns our config, and a note on all that does not carry over. `given` has its references filled in."""
    top = Block(given, "", faults, notes := list[str]())
    config = {key: top.take(key, default) for key, default in _DEFAULTS.items()}
    config["run_name"] = top.take("run_name") or os.environ.get("RUN_NAME")
    tokenizer = tokenizer_of(top.inner("tokenizer"))
    config["model"], keeps_apart = model_of(top.inner("model"), tokenizer)
    is_encoder_decoder = None if ":" in config["model"]["name"] else config["model"]["name"] == "hf_t5"
    training_dataset = top.beneath(given["train_loader"], "train_loader").inner("dataset").rest
    config |= _loaders(top, Context(tokenizer, config["seed"], keeps_apart, is_encoder_decoder, training_dataset))
    _check_lengths(training_dataset.get("max_seq_len"), config["model"], top)
    config |= _batch_sizes(top, world_size) | _parallelism(top, world_size)

    config["callbacks"] = _callbacks(top.inner("callbacks"))
    top.note(
        "in-context learning is not evaluated. Export the model, and use an evaluation harness.", *_IN_CONTEXT_LEARNING
    )
    top.note("only tunes CUDA's memory. Set PYTORCH_CUDA_ALLOC_CONF.", "expandable_segments", "max_split_size_mb")
    top.note("only says what is logged.", "python_log_level", "log_config", "flatten_metadata")
    top.note("is not imported. Name your own code as package.module:function.", "code_paths")
    if top.take("only_composer_checkpoint"):
        config["callbacks"].pop("hf_checkpointer", None)
    if top.take("only_hf_checkpoint"):
        top.note("only_hf_checkpoint leaves this out.", "save_folder")
    # Foundry's older files keep their variables at the top, where any key that a reference names is one.
    top.carry(*{path[0] for path in references if path} - top_level_parameters().keys())
    # One of Foundry's own files has a `dataset` here, as an anchor for its loaders to merge.
    top.note("at the top sets nothing. The loaders have their own.", "dataset")
    top.carry("variables", "cuda_load_lazy", "spin_dataloaders", *_ABOUT_IN_CONTEXT_LEARNING)
    config["variables"] = top.carry("metadata")
    # The remaining keys are Composer's, and so ours too. `check_config` refuses any that is not.
    return {key: value for key, value in (config | top.rest).items() if _is_given(key, value)}, notes


def _is_given(key: str, value: Any) -> bool:
    return value is not None and (value != {} or key == "fsdp_config")


def _callbacks(block: Block) -> dict[str, Any]:
    for name in filter(block.rest.__contains__, _WATCHERS):
        block.notes.append(f"callbacks.{name} is not run: there is no such callback here.")
    kept = (name for name in block.rest if name not in _WATCHERS)
    return {"generate" if name == "generate_callback" else name: block.rest[name] for name in kept}


def _loaders(top: Block, context: Context) -> dict[str, Any]:
    loaders: dict[str, Any] = {"train_loader": loader_of(top.inner("train_loader"), context, is_training=True)}
    for key in "eval_loader", "eval_loaders":
        if isinstance(given := top.take(key), list):
            blocks = (top.beneath(block, f"{key}.{at}") for at, block in enumerate(given))
            loaders[key] = [loader_of(block, context, is_training=False) for block in blocks]
        elif given is not None:
            loaders[key] = loader_of(top.beneath(given, key), context, is_training=False)
    return loaders


def _check_lengths(length: Any, model: dict[str, Any], top: Block) -> None:
    """Compares the file's several `max_seq_len` keys, since an override of one leaves the others as they were."""
    if top.take("max_seq_len", length) != length:
        top.notes.append(f"max_seq_len at the top sets nothing. The rows' is train_loader's, {length}.")
    if isinstance(length, int) and isinstance(positions := model.get("max_seq_len"), int) and positions < length:
        top.refuse("model.max_seq_len", f"{positions} positions are too few for rows of {length}. Raise it.")


def _batch_sizes(top: Block, world_size: int | None) -> dict[str, Any]:
    top.carry("device_train_batch_size", "device_train_grad_accum", "n_gpus")
    top.expect(device_eval_batch_size="int | Literal['auto']")
    if not isinstance(size := top.take("device_eval_batch_size"), int):
        return {"device_eval_microbatch_size": size}
    if world_size is None:
        top.notes.append("device_eval_batch_size: global_eval_batch_size is for one rank. Give migrate -n for more.")
    return {"global_eval_batch_size": size * (world_size or 1), "device_eval_microbatch_size": size}


def _parallelism(top: Block, world_size: int | None) -> dict[str, Any]:
    if world_size == 1:
        top.note("is dropped, since there is one rank.", "fsdp_config", "tp_config")
    if world_size is None and top.rest.get("fsdp_config"):
        top.notes.append("fsdp_config is kept, and needs GPUs. For one rank, give migrate -n 1.")
    top.allow_only(tp_config=None)
    return top.carry("fsdp_config")
