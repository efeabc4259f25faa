"""Checking a config against the signatures of everything that it names, before any data is read."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from loaderspec._errors import DataError, suggest
from loaderspec.config._calls import (
    COLLECTIONS,
    PARAM_GROUPS,
    Call,
    collection_call,
    dataset_call,
    eval_blocks,
    listed,
    named_call,
    nested_blocks,
    profiler_calls,
)
from loaderspec.config._faults import Faults
from loaderspec.config._holding_out import lacks_data, with_training_data
from loaderspec.config._signatures import Parameter, Signature, fits, static_fields, static_signature

EVAL_LOADER_OPTIONS = ("num_workers", "prefetch_factor", "persistent_workers", "pin_memory")
LOADER_OPTIONS = (*EVAL_LOADER_OPTIONS, "max_bad_rows", "skip_steps", "exclude_rows")
# Keys that are not passed to the Trainer as they stand.
SECTIONS = {
    "variables": Parameter("dict", False),
    "model": Parameter("dict", True),
    "profiler": Parameter("dict | None", False),
    "train_loader": Parameter("dict", True),
    "eval_loader": Parameter("dict | list | None", False),
    "eval_loaders": Parameter("list | None", False),
    "prepared_folder": Parameter("str | None", False),
    "val_fraction": Parameter("float | None", False),
    "eval_first": Parameter("bool", False),
    "optimizer": Parameter("dict | None", False),
    "scheduler": Parameter("dict | list | None", False),
    "fsdp_config": Parameter("dict | None", False),
    "tp_config": Parameter("dict | None", False),
    **dict.fromkeys(COLLECTIONS, Parameter("dict | None", False)),
}
# The Trainer's arguments that are built from sections, and so are no keys themselves.
_REPLACED = ("train_dataloader", "eval_dataloader", "optimizers", "schedulers")
_TIME = re.compile(r"[\d_.]+(e[-+]?\d+)?(iter|ep|ba|sp|tok|sec|dur)|(\d+[hms])+|\d+")
_LOADER_BLOCK = "a loader block with `name` and `dataset`"


def top_level_parameters() -> dict[str, Parameter]:
    ours = static_signature("loaderspec.trainer", "Trainer").parameters
    parameters = static_signature("composer.trainer", "Trainer").parameters | ours | SECTIONS
    return {name: parameter for name, parameter in parameters.items() if name not in _REPLACED}


def check_config(config: dict[str, Any], with_model: bool, faults: Faults) -> None:
    """Raises the config's faults along with those in `faults`. Without `with_model`, only the data is required."""
    parameters = top_level_parameters()
    parameters["global_train_batch_size"] = Parameter("int", True)
    parameters["max_duration"] = Parameter("int | str", with_model)
    parameters["model"] = Parameter("dict", with_model)
    parameters["eval_interval"] = Parameter("int | str | list[str]", False)
    unfit = _check_options(config, Signature(parameters, False), "", faults)
    config = {key: value for key, value in config.items() if key not in unfit}
    for key in "max_duration", "eval_interval", "save_interval", "console_log_interval":
        for time, place in listed(config, key):
            if isinstance(time, str) and not _TIME.fullmatch(time):
                faults.add(f"{place}: {time!r} is not a time. Write one such as 200ba, 3ep or 1000000tok.")
    for key in "device_train_microbatch_size", "device_eval_microbatch_size":
        size = config.get(key)
        if size not in (None, "auto") and not (isinstance(size, int) and size > 0):
            faults.add(f"{key}: expected a positive whole number or auto, not {size!r}.")
    if (share := config.get("val_fraction")) is not None and not 0 < share <= 0.5:
        faults.add(f"val_fraction is the share to hold out, above 0 and up to 0.5, such as 0.1. It is {share!r}.")
    for _, key, path in unknown_fsdp_keys(config):
        faults.add(f"{path}: unknown key. {suggest(key, _fsdp_keys())}")
    for call in _trainer_calls(config, faults):
        if with_model or call.target.is_built_in:
            _check_call(call, faults)
    _check_loaders(config, faults)
    faults.raise_any()


def unknown_fsdp_keys(config: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, str]]:
    """Yields the block, the key and the dotted path of each FSDP setting that Composer would accept and ignore."""
    blocks = {"fsdp_config": config.get("fsdp_config")}
    if isinstance(parallelism := config.get("parallelism_config"), dict):
        blocks["parallelism_config.fsdp"] = parallelism.get("fsdp")
    for place, block in blocks.items():
        if isinstance(block, dict):
            yield from ((block, key, f"{place}.{key}") for key in block if key not in _fsdp_keys())


def _fsdp_keys() -> list[str]:
    return static_fields("composer.utils", "FSDPConfig") + static_fields("composer.utils", "FSDP2Config")


def _trainer_calls(config: dict[str, Any], faults: Faults) -> Iterator[Call]:
    for kind in "model", "optimizer", "scheduler":
        for block, place in listed(config, kind):
            with faults.noted():
                call = named_call(kind, block, place)
                if kind == "optimizer":
                    call.options.pop(PARAM_GROUPS, None)
                yield call
    for key in COLLECTIONS:
        for name, options in (config.get(key) or {}).items():
            with faults.noted():
                yield collection_call(key, name, options)
    yield from profiler_calls(config)


def _check_loaders(config: dict[str, Any], faults: Faults) -> None:
    for block, place in listed(config, "train_loader"):
        _check_loader(block, place, faults, LOADER_OPTIONS)
    with faults.noted():
        for block, place in eval_blocks(config).values():
            block = with_training_data(block, config) if lacks_data(block) and "train_loader" in config else block
            _check_loader(block, place, faults, ("label", *EVAL_LOADER_OPTIONS))


def _check_loader(block: Any, place: str, faults: Faults, extra_keys: Collection[str] = ()) -> None:
    keys = {"name": Parameter("str", False), "dataset": Parameter("dict | None", False)}
    # A loader's own options are the Trainer's arguments of the same names.
    known = top_level_parameters() | {"label": Parameter("str", False)}
    keys |= {key: known[key] for key in extra_keys}
    keys |= {"drop_last": Parameter("bool", False)}
    with faults.noted():
        if not isinstance(block, dict):
            raise DataError(f"{place}: expected {_LOADER_BLOCK}, not {block!r}.")
        if "shuffle" in block:
            faults.add(f"{place}.shuffle: unknown key. It belongs inside `dataset`.")
        block = {key: value for key, value in block.items() if key != "shuffle"}
        if "dataset" in _check_options(block, Signature(keys, False), f"{place}.", faults):
            del block["dataset"]
        _check_call(dataset_call(block, place), faults)


def _check_call(call: Call, faults: Faults) -> None:
    """Checks a call and the calls among its options. For a user's function, that imports its module."""
    with faults.noted():
        signature = call.target.signature()
        # The data fills in a model's sizes, the model an optimizer's first argument, and `building` the profiler's.
        names = list(signature.parameters)
        supplied = {"model": names, "optimizer": names[:1], "profiler": names}.get(call.place, ())
        _check_options(call.options, signature, f"{call.place}.", faults, supplied)
        for kind, block, place in nested_blocks(call):
            with faults.noted():
                if kind == "dataset":
                    _check_loader(block, place, faults)
                else:
                    _check_call(named_call(kind, block, place), faults)


def _check_options(
    options: dict[str, Any], signature: Signature, prefix: str, faults: Faults, supplied: Collection[str] = ()
) -> list[str]:
    """Returns the keys whose values are of the wrong type. The `supplied` parameters are not required in the file."""
    unfit = []
    for key, value in options.items():
        parameter = signature.parameters.get(key)
        if parameter is None and not signature.takes_any:
            faults.add(f"{prefix}{key}: unknown key. {suggest(key, signature.parameters)}")
        if parameter is not None and not fits(value, parameter.annotation):
            expected = parameter.annotation.replace("DataloaderSpec", _LOADER_BLOCK)
            faults.add(f"{prefix}{key}: expected {expected}, not {value!r:.80}.")
            unfit.append(key)
    for key, parameter in signature.parameters.items():
        if parameter.required and key not in options and key not in supplied:
            faults.add(f"{prefix}{key} is required. Add it to the file, or pass {prefix}{key}=... after it.")
    return unfit
