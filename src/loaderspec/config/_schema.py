"""Checking a config against the signatures of all that it names, before any data is read."""

import re
import warnings
from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any

from loaderspec._errors import DataError, suggest
from loaderspec.config._calls import (
    COLLECTIONS,
    Call,
    collection_calls,
    dataset_call,
    eval_blocks,
    listed,
    named_call,
    nested_blocks,
    profiler_calls,
)
from loaderspec.config._signatures import Parameter, Signature, static_signature
from loaderspec.config._splits import check_splits_agree
from loaderspec.config._types import fits

LOADER_OPTIONS = ("num_workers", "prefetch_factor", "max_bad_rows", "skip_steps")
# Keys that are not passed to the Trainer as they stand.
SECTIONS = {
    "variables": Parameter("dict", False),
    "model": Parameter("dict", True),
    "profiler": Parameter("dict | None", False),
    "train_loader": Parameter("dict", True),
    "eval_loader": Parameter("dict | list | None", False),
    "eval_loaders": Parameter("list | None", False),
    "optimizer": Parameter("dict | None", False),
    "scheduler": Parameter("dict | list | None", False),
    "fsdp_config": Parameter("dict | None", False),
    "tp_config": Parameter("dict | None", False),
    **dict.fromkeys(COLLECTIONS, Parameter("dict | None", False)),
}
_REPLACED = ("train_dataloader", "eval_dataloader", "optimizers", "schedulers")
_TIME = re.compile(r"[\d_.]+(e[-+]?\d+)?(iter|ep|ba|sp|tok|sec|dur)|(\d+[hms])+|\d+")


def check_config(config: dict[str, Any], with_model: bool = True) -> None:
    """Without `with_model`, only the data's part need be there, and no other code is imported."""
    ours = static_signature("loaderspec.trainer", "Trainer").parameters
    parameters = static_signature("composer.trainer", "Trainer").parameters | ours | SECTIONS
    parameters = {name: parameter for name, parameter in parameters.items() if name not in _REPLACED}
    parameters["global_train_batch_size"] = Parameter("int", True)
    parameters["max_duration"] = Parameter("int | str", with_model)
    parameters["model"] = Parameter("dict", with_model)
    parameters["eval_interval"] = Parameter("int | str | list[str]", False)
    _check_options(config, Signature(parameters, False), "")
    for key in "max_duration", "eval_interval", "save_interval", "console_log_interval":
        for time, place in listed(config, key):
            if isinstance(time, str) and not _TIME.fullmatch(time):
                raise DataError(f"{place}: {time!r} is not a time. Write one such as 200ba, 3ep or 1000000tok.")
    for key in "device_train_microbatch_size", "device_eval_microbatch_size":
        size = config.get(key)
        if size not in (None, "auto") and not (isinstance(size, int) and size > 0):
            raise DataError(f"{key}: expected a positive whole number or auto, not {size!r}.")
    calls = [(named_call("model", *entry), _everything) for entry in listed(config, "model")]
    calls += [(named_call("optimizer", *entry), _first) for entry in listed(config, "optimizer")]
    calls += [(named_call("scheduler", *entry), _nothing) for entry in listed(config, "scheduler")]
    calls += [(call, _nothing) for key in COLLECTIONS for call in collection_calls(config, key)]
    calls += [(call, _everything) for call in profiler_calls(config)]
    calls = [entry for entry in calls if with_model or entry[0].target.is_built_in]
    loaders = [_loader_call(config["train_loader"], "train_loader", LOADER_OPTIONS)]
    loaders += [_loader_call(*entry, ("label", *LOADER_OPTIONS[:2])) for entry in eval_blocks(config).values()]
    calls += [(call, _nothing) for loader in loaders for call in _with_nested(loader, in_users=False)]
    # Users' modules last: importing them may be slow.
    for call, supplied in sorted(calls, key=lambda entry: not entry[0].target.is_built_in):
        signature = call.target.signature()
        _check_options(call.options, signature, f"{call.place}.", supplied(signature))
    training, *evaluation = (list(_with_nested(loader, in_users=True)) for loader in loaders)
    for call in chain(training, *evaluation):
        check_call(call)
    check_splits_agree(training, list(chain(*evaluation)))


def _nothing(signature: Signature) -> list[str]:
    return []


def _first(signature: Signature) -> list[str]:
    return list(signature.parameters)[:1]


def _everything(signature: Signature) -> list[str]:
    return list(signature.parameters)


def _loader_call(block: Any, place: str, extra_keys: Collection[str] = ()) -> Call:
    keys = {"name": Parameter("str", True), "dataset": Parameter("dict | None", False)}
    keys |= {
        key: Parameter({"label": "str", "skip_steps": "list[int | str]"}.get(key, "int"), False) for key in extra_keys
    }
    keys |= {"drop_last": Parameter("bool", False)}
    if not isinstance(block, dict):
        raise DataError(f"{place}: expected a loader block with `name` and `dataset`, not {block!r}.")
    if "shuffle" in block:
        raise DataError(f"{place}.shuffle: unknown key. It belongs inside `dataset`.")
    _check_options(block, Signature(keys, False), f"{place}.")
    return dataset_call(block, place)


def _with_nested(call: Call, in_users: bool) -> Iterator[Call]:
    """A call and all those within it. Looking into a user's function imports its module."""
    yield call
    for kind, block, place in nested_blocks(call) if in_users or call.target.is_built_in else ():
        if kind == "dataset" and (not call.target.is_built_in or call.target.module.endswith(".bucketed")):
            block = _without_loader_options(block, place)
        inner = _loader_call(block, place) if kind == "dataset" else named_call(kind, block, place)
        yield from _with_nested(inner, in_users)


def _without_loader_options(block: dict[str, Any], place: str) -> dict[str, Any]:
    """Release 0.1 let these pass in some nested blocks, so there they are no error."""
    for key in block.keys() & {"label", *LOADER_OPTIONS}:
        warnings.warn(f"{place}.{key} does nothing in a nested spec. Move it to the outermost block.", stacklevel=1)
    return {key: value for key, value in block.items() if key not in ("label", *LOADER_OPTIONS)}


def check_call(call: Call) -> None:
    _check_options(call.options, call.target.signature(), f"{call.place}.")


def _check_options(options: dict[str, Any], signature: Signature, prefix: str, supplied: Collection[str] = ()) -> None:
    """`supplied` parameters may get their values from elsewhere."""
    for key, value in options.items():
        parameter = signature.parameters.get(key)
        if parameter is None and not signature.takes_any:
            raise DataError(f"{prefix}{key}: unknown key. {suggest(key, signature.parameters)}")
        if parameter is not None and not fits(value, parameter.annotation):
            raise DataError(f"{prefix}{key}: expected {parameter.annotation}, not {value!r:.80}.")
    for key, parameter in signature.parameters.items():
        if parameter.required and key not in options and key not in supplied:
            raise DataError(f"{prefix}{key} is required. Add it to the file, or pass {prefix}{key}=... after it.")
