"""Composer 0.3's algorithms, callbacks and loggers."""

from typing import Any

from loaderspec._errors import DataError
from loaderspec.config.dialects.composer_0_3._reading import (
    Nullable,
    Required,
    anything,
    boolean,
    choices,
    integer,
    list_of,
    number,
    one_of,
    text,
)

_NUMBER, _TEXT = Required(number), Required(text)
_WARMUP = {"duration": 0.3, "min_seq_length": 8, "max_seq_length": 1024, "step_size": 8, "truncate": True}
_SURGERY = (
    "position_embedding_attribute",
    "attention_module_name",
    "attr_to_replace",
    "alibi_attention",
    "mask_replacement_function",
    "heads_per_layer",
)
_ALGORITHMS: dict[str, dict[str, Any]] = {
    "alibi": {
        **dict.fromkeys(_SURGERY, Nullable(anything)),
        "max_sequence_length": 8192,
        "train_sequence_length_scaling": 0.25,
    },
    "augmix": {"severity": 3, "depth": -1, "width": 3, "alpha": 1.0, "augmentation_set": "all"},
    "blurpool": {"replace_convs": True, "replace_maxpools": True, "blur_first": True},
    "colout": {"p_row": 0.15, "p_col": 0.15, "batch": True},
    "cutmix": {"alpha": _NUMBER},
    "cutout": {"n_holes": Required(integer), "length": Required(integer)},
    "ghost_batchnorm": {"ghost_batch_size": Required(integer)},
    "label_smoothing": {"alpha": _NUMBER},
    "layer_freezing": {"freeze_start": 0.5, "freeze_level": 1.0},
    "mixup": {"alpha": _NUMBER},
    "progressive_resizing": {"mode": "resize", "initial_scale": 0.5, "finetune_fraction": 0.2, "resize_targets": False},
    "randaugment": {"severity": 9, "depth": 2, "augmentation_set": "all"},
    "sam": {"rho": 0.05, "epsilon": 1e-12, "interval": 1},
    "scale_schedule": {"ratio": _NUMBER, "method": (one_of("epoch"), "epoch")},
    "selective_backprop": {
        **dict.fromkeys(("start", "end", "keep", "scale_factor"), _NUMBER),
        "interrupt": Required(integer),
    },
    "seq_length_warmup": _WARMUP,
    "curriculum_learning": _WARMUP,
    "squeeze_excite": {"latent_channels": 64, "min_channels": 128},
    "stochastic_depth": {
        **{"stochastic_method": _TEXT, "target_layer_name": _TEXT, "drop_rate": 0.2, "drop_distribution": "linear"},
        **{"use_same_gpu_seed": Nullable(boolean), "drop_warmup": 0.0},
    },
    "swa": {"swa_start": 0.8, "anneal_epochs": 10, "swa_lr": Nullable(number)},
    **dict.fromkeys(("channels_last", "no_op_model", "dummy"), {}),
}
# An algorithm that was given by its bare name took these options, from a file that came with Composer 0.3.
_SHIPPED: dict[str, dict[str, Any]] = {
    "cutmix": {"alpha": 1.0},
    "mixup": {"alpha": 0.2},
    "cutout": {"n_holes": 1, "length": 112},
    "ghost_batchnorm": {"ghost_batch_size": 16},
    "label_smoothing": {"alpha": 0.1},
    "progressive_resizing": {"resize_targets": True},
    "scale_schedule": {"ratio": 1.0},
    "selective_backprop": {"start": 0.5, "end": 0.9, "keep": 0.5, "scale_factor": 0.5, "interrupt": 2},
    "stochastic_depth": {"stochastic_method": "block", "target_layer_name": "ResNetBottleneck"},
}
_RENAMED = {
    "cutout": {"n_holes": "num_holes"},
    "label_smoothing": {"alpha": "smoothing"},
    "swa": {"anneal_epochs": "anneal_steps"},
}
_GONE = {"alibi": _SURGERY, "stochastic_depth": ("use_same_gpu_seed",)}
_ADDED: dict[str, dict[str, Any]] = {
    "progressive_resizing": {"delay_fraction": 0.0, "size_increment": 1},
    "blurpool": {"min_channels": 0},
}

_CALLBACKS: dict[str, dict[str, Any]] = {
    "speed_monitor": {"window_size": 100},
    "lr_monitor": {},
    "memory_monitor": {},
    "grad_monitor": {"log_layer_grad_norms": False},
    "benchmarker": {
        "min_steps": 50,
        "epoch_list": Nullable(anything),
        "step_list": Nullable(anything),
        "all_epochs": False,
    },
    "torch_profiler": {
        **{"tensorboard_trace_handler_dir": "torch_profiler", "tensorboard_use_gzip": False, "record_shapes": True},
        **{"profile_memory": False, "with_stack": True, "with_flops": True},
        **{"skip": 0, "warmup": 1, "active": 5, "wait": 0, "repeat": 0},
    },
}
_LOGGERS: dict[str, dict[str, Any]] = {
    "tqdm": {},
    "file": {
        "filename": "stdout",
        "log_level": "epoch",
        "buffer_size": 1,
        "flush_every_n_batches": 1,
        "every_n_epochs": 1,
        "every_n_batches": 1,
    },
    "wandb": {
        **dict.fromkeys(("project", "name", "entity"), Nullable(text)),
        **{
            "tags": (list_of(text), []),
            "log_artifacts": False,
            "log_artifacts_every_n_batches": 100,
            "extra_init_params": {},
        },
    },
}


def _spelled_out(entry: Any) -> Any:
    if not isinstance(entry, str):
        return entry
    name, _, ratio = entry.partition("/")
    return {name: {"ratio": ratio} if ratio else _SHIPPED.get(name, {})}


def algorithm_blocks(given: Any, side: int | None, notes: list[str]) -> tuple[dict[str, Any], float]:
    """Returns our `algorithms` section, and the ratio that `scale_schedule` gives. `side` is the images' size."""
    blocks, ratio = {}, 1.0
    entries = list(map(_spelled_out, given)) if isinstance(given, list) else _spelled_out(given)
    for name, old in choices(entries, _ALGORITHMS, "algorithms"):
        if gone := [key for key in _GONE.get(name, ()) if old.pop(key) is not None]:
            notes.append(f"algorithms.{name}: these have no equivalent: {', '.join(gone)}.")
        options = {_RENAMED.get(name, {}).get(key, key): value for key, value in old.items()} | _ADDED.get(name, {})
        if name == "cutout":
            if side is None:
                raise DataError("algorithms.cutout needs a dataset of images. Leave it out.")
            # Composer rounds the pixels down, so aim at the middle of the last one if the plain fraction falls short.
            options["length"] = (old["length"] + 0.5 * (int(old["length"] / side * side) < old["length"])) / side
        elif name == "swa":
            options |= {"swa_start": f"{old['swa_start']}dur", "schedule_swa_lr": True}
        if name == "scale_schedule":
            ratio = old["ratio"]
        elif name == "dummy":
            notes.append("algorithms.dummy did nothing, and has no equivalent.")
        else:
            blocks["seq_length_warmup" if name == "curriculum_learning" else name] = options
    return blocks, ratio


def callback_keys(given: Any, notes: list[str]) -> dict[str, Any]:
    keys: dict[str, Any] = {"callbacks": {}}
    for name, old in choices(given, _CALLBACKS, "callbacks"):
        if name == "benchmarker":
            notes.append("callbacks.benchmarker has no equivalent. The speed_monitor callback logs throughput.")
        elif name == "grad_monitor":
            keys["callbacks"]["optimizer_monitor"] = {"log_optimizer_metrics": False, "batch_log_interval": 1}
            notes.append("callbacks.grad_monitor becomes optimizer_monitor, which always logs each layer's norm.")
        elif name == "torch_profiler":
            schedule = {"skip_first": old.pop("skip")} | {
                key: old.pop(key) for key in ("wait", "warmup", "active", "repeat")
            }
            old |= {"folder": old.pop("tensorboard_trace_handler_dir"), "use_gzip": old.pop("tensorboard_use_gzip")}
            keys["profiler"] = {"schedule": schedule, **{f"torch_prof_{key}": value for key, value in old.items()}}
        else:
            keys["callbacks"][name] = old
    return keys


def logger_keys(given: Any, notes: list[str]) -> dict[str, Any]:
    keys: dict[str, Any] = {"progress_bar": False, "loggers": {}}
    for name, old in choices(given, _LOGGERS, "loggers"):
        if name == "tqdm":
            keys["progress_bar"] = True
        elif name == "wandb":
            tags = [tag.strip() for entry in old["tags"] for tag in entry.split(",") if tag.strip()]
            options = {key: old[key] for key in ("project", "name", "entity", "log_artifacts")}
            keys["loggers"]["wandb"] = {**options, "tags": tags or None, "init_kwargs": old["extra_init_params"]}
            if old["log_artifacts"]:
                notes.append("loggers.wandb.log_artifacts_every_n_batches has no equivalent.")
        elif old["filename"] in ("stdout", "stderr"):
            by_epoch = old["log_level"].lower() in ("fit", "epoch")
            interval = f"{old['every_n_epochs']}ep" if by_epoch else f"{old['every_n_batches']}ba"
            keys |= {"log_to_console": True, "console_stream": old["filename"], "console_log_interval": interval}
        else:
            options = {"filename": old["filename"], "buffer_size": old["buffer_size"]}
            keys["loggers"]["file"] = {**options, "flush_interval": old["flush_every_n_batches"]}
            notes.append("loggers.file: log_level, every_n_epochs and every_n_batches have no equivalent in a file.")
    return keys
