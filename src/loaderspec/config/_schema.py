"""Checking a config against the signatures of all that it names, before any data is read."""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from loaderspec._errors import DataError, suggest
from loaderspec.config._calls import (
    COLLECTIONS,
    PARAM_GROUPS,
    Call,
    collection_calls,
    dataset_call,
    eval_blocks,
    listed,
    named_call,
    nested_blocks,
    profiler_calls,
)
from loaderspec.config._faults import Faults
from loaderspec.config._holding_out import check_val_fraction, lacks_data, with_training_data
from loaderspec.config._signatures import Parameter, Signature, static_signature
from loaderspec.config._types import fits

EVAL_LOADER_OPTIONS = ("num_workers", "prefetch_factor", "persistent_workers", "pin_memory")
LOADER_OPTIONS = (*EVAL_LOADER_OPTIONS, "max_bad_rows", "skip_steps")
_TYPES_IN_A_BLOCK = {
    "label": "str",
    "skip_steps": "list[int | str]",
    "persistent_workers": "bool",
    "pin_memory": "bool",
}
# Keys that are not passed to the Trainer as they stand.
SECTIONS = {
    "variables": Parameter("dict", False),
    "model": Parameter("dict", True),
    "profiler": Parameter("dict | None", False),
    "train_loader": Parameter("dict", True),
    "eval_loader": Parameter("dict | list | None", False),
    "eval_loaders": Parameter("list | None", False),
    "val_fraction": Parameter("float | None", False),
    "eval_first": Parameter("bool", False),
    "optimizer": Parameter("dict | None", False),
    "scheduler": Parameter("dict | list | None", False),
    "fsdp_config": Parameter("dict | None", False),
    "tp_config": Parameter("dict | None", False),
    **dict.fromkeys(COLLECTIONS, Parameter("dict | None", False)),
}
_REPLACED = ("train_dataloader", "eval_dataloader", "optimizers", "schedulers")
_TIME = re.compile(r"[\d_.]+(e[-+]?\d+)?(iter|ep|ba|sp|tok|sec|dur)|(\d+[hms])+|\d+")


def top_level_parameters() -> dict[str, Parameter]:
    ours = static_signature("loaderspec.trainer", "Trainer").parameters
    parameters = static_signature("composer.trainer", "Trainer").parameters | ours | SECTIONS
    return {name: parameter for name, parameter in parameters.items() if name not in _REPLACED}


def check_config(config: dict[str, Any], with_model: bool, faults: Faults) -> None:
    """Raises `faults` and its own. Without `with_model`, only the data's part is needed, or imported."""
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
    calls = [entry for entry in _trainer_calls(config, faults) if with_model or entry[0].target.is_built_in]
    loaders = _loader_calls(config, faults)
    calls += [(call, _nothing) for loader in loaders for call in _with_nested(loader, False, faults)]
    # Users' modules last: importing them may be slow.
    for call, supplied in sorted(calls, key=lambda entry: not entry[0].target.is_built_in):
        with faults.noted():
            signature = call.target.signature()
            _check_options(call.options, signature, f"{call.place}.", faults, supplied(signature))
    for call in [call for loader in loaders for call in _with_nested(loader, True, faults)]:
        with faults.noted():
            _check_options(call.options, call.target.signature(), f"{call.place}.", faults)
    with faults.noted():
        check_val_fraction(config)
    faults.raise_any()


def _trainer_calls(config: dict[str, Any], faults: Faults) -> Iterator[tuple[Call, Callable[[Signature], list[str]]]]:
    """Each with the parameters that the YAML need not give."""
    for kind, supplied in ("model", _everything), ("optimizer", _first), ("scheduler", _nothing):
        for entry in listed(config, kind):
            with faults.noted():
                call = named_call(kind, *entry)
                if kind == "optimizer":
                    call.options.pop(PARAM_GROUPS, None)
                yield call, supplied
    for key in COLLECTIONS:
        for name, options in (config.get(key) or {}).items():
            with faults.noted():
                yield next(collection_calls({key: {name: options}}, key)), _nothing
    yield from ((call, _everything) for call in profiler_calls(config))


def _loader_calls(config: dict[str, Any], faults: Faults) -> list[Call]:
    blocks: list[tuple[Any, str, Collection[str]]] = [
        (*entry, LOADER_OPTIONS) for entry in listed(config, "train_loader")
    ]
    with faults.noted():
        for block, place in eval_blocks(config).values():
            block = with_training_data(block, config) if lacks_data(block) and blocks else block
            blocks.append((block, place, ("label", *EVAL_LOADER_OPTIONS)))
    calls = []
    for block, place, extra_keys in blocks:
        with faults.noted():
            calls.append(_loader_call(block, place, faults, extra_keys))
    return calls


def _nothing(signature: Signature) -> list[str]:
    return []


def _first(signature: Signature) -> list[str]:
    return list(signature.parameters)[:1]


def _everything(signature: Signature) -> list[str]:
    return list(signature.parameters)


def _loader_call(block: Any, place: str, faults: Faults, extra_keys: Collection[str] = ()) -> Call:
    keys = {"name": Parameter("str", True), "dataset": Parameter("dict | None", False)}
    keys |= {key: Parameter(_TYPES_IN_A_BLOCK.get(key, "int"), False) for key in extra_keys}
    keys |= {"drop_last": Parameter("bool", False)}
    if not isinstance(block, dict):
        raise DataError(f"{place}: expected a loader block with `name` and `dataset`, not {block!r}.")
    if "shuffle" in block:
        faults.add(f"{place}.shuffle: unknown key. It belongs inside `dataset`.")
    block = {key: value for key, value in block.items() if key != "shuffle"}
    if "dataset" in _check_options(block, Signature(keys, False), f"{place}.", faults, supplied=["name"]):
        del block["dataset"]
    return dataset_call(block, place)


def _with_nested(call: Call, in_users: bool, faults: Faults) -> Iterator[Call]:
    """A call and all those within it. Looking into a user's function imports its module."""
    yield call
    nested = []
    with faults.noted():
        nested = list(nested_blocks(call) if in_users or call.target.is_built_in else ())
    for kind, block, place in nested:
        with faults.noted():
            inner = _loader_call(block, place, faults) if kind == "dataset" else named_call(kind, block, place)
            yield from _with_nested(inner, in_users, faults)


def check_call(call: Call) -> None:
    _check_options(call.options, call.target.signature(), f"{call.place}.", faults := Faults())
    faults.raise_any()


def _check_options(
    options: dict[str, Any], signature: Signature, prefix: str, faults: Faults, supplied: Collection[str] = ()
) -> list[str]:
    """Returns the keys whose values are of the wrong type. `supplied` parameters may get theirs from elsewhere."""
    unfit = []
    for key, value in options.items():
        parameter = signature.parameters.get(key)
        if parameter is None and not signature.takes_any:
            faults.add(f"{prefix}{key}: unknown key. {suggest(key, signature.parameters)}")
        if parameter is not None and not fits(value, parameter.annotation):
            faults.add(f"{prefix}{key}: expected {parameter.annotation}, not {value!r:.80}.")
            unfit.append(key)
    for key, parameter in signature.parameters.items():
        if parameter.required and key not in options and key not in supplied:
            faults.add(f"{prefix}{key} is required. Add it to the file, or pass {prefix}{key}=... after it.")
    return unfit
