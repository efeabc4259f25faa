"""Translating a whole config of Composer 0.3 into ours."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from loaderspec._errors import check_count
from loaderspec.config._faults import Faults
from loaderspec.config.dialects.composer_0_3._data import loader_block, model_block
from loaderspec.config.dialects.composer_0_3._extras import algorithm_blocks, callback_keys, logger_keys
from loaderspec.config.dialects.composer_0_3._optimizing import optimizer_block, scheduler_block
from loaderspec.config.dialects.composer_0_3._reading import (
    Nullable,
    Required,
    anything,
    boolean,
    choice,
    fields,
    integer,
    number,
    one_of,
    text,
    with_inherited,
    with_old_overrides,
)

_STRATEGY = Nullable(one_of("single_auto_sync", "multi_auto_sync", "forced_sync"))
_TOP: dict[str, Any] = {
    **dict.fromkeys(("train_dataset", "val_dataset", "model", "optimizer", "device", "dataloader"), Required(anything)),
    **dict.fromkeys(("loggers", "schedulers", "algorithms", "callbacks", "ddp"), Nullable(anything)),
    **dict.fromkeys(("max_epochs", "total_batch_size", "eval_batch_size", "grad_accum"), Required(integer)),
    "precision": Required(one_of("fp32", "amp")),
    **{"grad_clip_norm": Nullable(number), "seed": Nullable(integer), "ddp_sync_strategy": _STRATEGY},
    **{"validate_every_n_epochs": 1, "validate_every_n_batches": -1, "checkpoint_filepath": Nullable(text)},
    **{"checkpoint_interval_unit": Nullable(one_of("ep", "it", "ba")), "checkpoint_interval": 1},
    **{"checkpoint_folder": "checkpoints", "deterministic_mode": False, "log_level": Nullable(text)},
    "compute_training_metrics": Nullable(boolean),
}
_DATALOADER = {
    "num_workers": Required(integer),
    "prefetch_factor": 2,
    "persistent_workers": True,
    "pin_memory": True,
    "timeout": 0.0,
}
_DDP = {"sync_strategy": _STRATEGY, "timeout": Nullable(number)}
_DEVICES: dict[str, dict[str, Any]] = {"cpu": {}, "gpu": {"prefetch_in_cuda_stream": True}}


def translate(
    given: dict[str, Any], path: Path, overrides: Sequence[str], world_size: int
) -> tuple[dict[str, Any], list[str]]:
    """Returns our config, and a note on everything that does not carry over as it was."""
    notes: list[str] = []
    given = with_old_overrides(with_inherited(given, path, notes), overrides)
    _check_each_section(given)
    old = fields(given, _TOP, "")
    train_loader, side = loader_block(old["train_dataset"], "train_dataset", notes)
    algorithms, ratio = algorithm_blocks(old["algorithms"], side, notes)
    if old["grad_clip_norm"] is not None:
        algorithms["gradient_clipping"] = {"clipping_type": "norm", "clipping_threshold": old["grad_clip_norm"]}
    optimizer = optimizer_block(old["optimizer"])
    config = {
        "max_duration": f"{check_count('max_epochs, once scaled,', int(old['max_epochs'] * ratio))}ep",
        **_batching(old, world_size, notes),
        "model": model_block(old["model"], notes),
        "optimizer": optimizer,
        "scheduler": scheduler_block(old["schedulers"], optimizer["lr"], old["max_epochs"], ratio, notes),
        "algorithms": algorithms,
        "train_loader": train_loader,
        "eval_loader": loader_block(old["val_dataset"], "val_dataset", notes)[0],
        **_running(old, notes),
        **callback_keys(old["callbacks"], notes),
        **logger_keys(old["loggers"], notes),
    }
    return {key: value for key, value in config.items() if value is not None and value != {}}, notes


def _check_each_section(given: dict[str, Any]) -> None:
    """Reads each section by itself, so that a fault in one does not hide those of the others."""
    readers: dict[str, Callable[[Any], object]] = {
        "train_dataset": lambda section: loader_block(section, "train_dataset", []),
        "val_dataset": lambda section: loader_block(section, "val_dataset", []),
        "model": lambda section: model_block(section, []),
        "optimizer": optimizer_block,
        "schedulers": lambda section: scheduler_block(section, rate=1, epochs=1, ratio=1, notes=[]),
        "algorithms": lambda section: algorithm_blocks(section, side=1, notes=[]),
        "callbacks": lambda section: callback_keys(section, []),
        "loggers": lambda section: logger_keys(section, []),
        "dataloader": lambda section: fields(section, _DATALOADER, "dataloader"),
        "device": lambda section: choice(section, _DEVICES, "device"),
        "ddp": lambda section: fields(section, _DDP, "ddp"),
    }
    faults = Faults()
    with faults.noted():
        fields(given, _TOP, "")
    for key in filter(given.get, readers):
        with faults.noted():
            readers[key](given[key])
    faults.raise_any()


def _batching(old: dict[str, Any], world_size: int, notes: list[str]) -> dict[str, Any]:
    loading, pieces = fields(old["dataloader"], _DATALOADER, "dataloader"), check_count("grad_accum", old["grad_accum"])
    if gone := [key for key in ("persistent_workers", "pin_memory", "timeout") if loading[key] != _DATALOADER[key]]:
        notes.append(
            f"dataloader: {', '.join(gone)} cannot be set. Workers persist, batches are pinned, nothing times out."
        )
    if pieces > 1:
        notes.append(f"grad_accum {pieces} becomes a microbatch size, here for {world_size} rank(s).")
    return {
        "global_train_batch_size": old["total_batch_size"],
        "global_eval_batch_size": old["eval_batch_size"],
        "device_train_microbatch_size": -(-old["total_batch_size"] // (world_size * pieces)),
        "num_workers": loading["num_workers"],
        "prefetch_factor": loading["prefetch_factor"],
    }


def _running(old: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    device, options = choice(old["device"], _DEVICES, "device")
    ddp = fields(old["ddp"], _DDP, "ddp")
    intervals = [
        f"{old[f'validate_every_n_{name}']}{unit}"
        for name, unit in (("epochs", "ep"), ("batches", "ba"))
        if old[f"validate_every_n_{name}"] > 0
    ]
    has_no_seed = not old["seed"]
    remarks = {
        "device.gpu.prefetch_in_cuda_stream cannot be turned off.": options.get("prefetch_in_cuda_stream") is False,
        "precision amp needs a GPU, so this is fp32.": device == "cpu" and old["precision"] == "amp",
        "A seed of 0 or none meant a random one. Runs are now always repeatable: set a seed to vary them.": has_no_seed,
        "compute_training_metrics cannot be turned off.": old["compute_training_metrics"] is False,
        "checkpoint_filepath must be a checkpoint of today's layout: 0.3's cannot be read.": old["checkpoint_filepath"],
    }
    notes += [remark for remark, applies in remarks.items() if applies]
    keys = {
        "seed": old["seed"],
        "device": device,
        "precision": "amp_fp16" if device == "gpu" and old["precision"] == "amp" else "fp32",
        "eval_interval": intervals if len(intervals) > 1 else intervals[0] if intervals else 0,
        "load_path": old["checkpoint_filepath"],
        "ddp_sync_strategy": ddp["sync_strategy"] or old["ddp_sync_strategy"],
        "dist_timeout": ddp["timeout"],
        "deterministic_mode": old["deterministic_mode"] or None,
        "python_log_level": old["log_level"],
    }
    if unit := old["checkpoint_interval_unit"]:
        keys |= {
            "save_folder": old["checkpoint_folder"],
            "save_interval": f"{old['checkpoint_interval']}{'ep' if unit == 'ep' else 'ba'}",
        }
    return keys
