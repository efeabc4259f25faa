"""Checking a config against the signatures of all that it names, before any data is read."""

import re
from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any, NamedTuple

from loaderspec._errors import DataError, suggest
from loaderspec.config._names import Target, find
from loaderspec.config._signatures import Parameter, Signature, static_signature
from loaderspec.config._types import fits

LOADER_OPTIONS = ("num_workers", "prefetch_factor", "max_bad_rows", "skip_steps")
SPLIT = "loaderspec.datasets.split"
COLLECTIONS = {"algorithms": "algorithm", "callbacks": "callback", "loggers": "logger"}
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


class Call(NamedTuple):
    """Something to build, with its options and the path of the key that holds them."""

    target: Target
    options: dict[str, Any]
    place: str


def named_call(kind: str, block: Any, place: str) -> Call:
    """From `{name: ..., options}`, or a bare name."""
    block = {"name": block} if isinstance(block, str) else block
    if not isinstance(block, dict) or "name" not in block:
        raise DataError(f"{place} needs a `name`: a built-in {kind}, or package.module:function.")
    options = {key: value for key, value in block.items() if key != "name"}
    return Call(find(kind, block["name"], f"{place}.name"), options, place)


def dataset_call(block: Any, place: str) -> Call:
    target = named_call("dataset", block, place).target
    return Call(target, dict(block.get("dataset") or {}), f"{place}.dataset")


def listed(config: dict[str, Any], key: str) -> list[tuple[Any, str]]:
    """The blocks under a key that takes one or a list, with their paths."""
    value = config.get(key)
    if isinstance(value, list):
        return [(block, f"{key}.{index}") for index, block in enumerate(value)]
    return [] if value is None else [(value, key)]


def collection_calls(config: dict[str, Any], key: str) -> Iterator[Call]:
    for name, options in (config.get(key) or {}).items():
        if not isinstance(options or {}, dict):
            raise DataError(f"{key}.{name}: expected its options as a mapping, or {{}}, not {options!r}.")
        yield Call(find(COLLECTIONS[key], name, key), options or {}, f"{key}.{name}")


def profiler_calls(config: dict[str, Any]) -> list[Call]:
    """The profiler's schedule, then the profiler."""
    if (block := config.get("profiler")) is None:
        return []
    options = {key: value for key, value in block.items() if key != "schedule"}
    return [
        Call(Target("composer.profiler", "cyclic_schedule", True), block.get("schedule") or {}, "profiler.schedule"),
        Call(Target("composer.profiler", "Profiler", True), options, "profiler"),
    ]


def eval_blocks(config: dict[str, Any]) -> dict[str, tuple[Any, str]]:
    """Each evaluation loader's block and path, by its evaluator's label."""
    blocks = {}
    for block, place in listed(config, "eval_loader") + listed(config, "eval_loaders"):
        label = block.get("label") if isinstance(block, dict) else None
        if (label is None and "." in place) or f"eval/{label}" in blocks:
            raise DataError(f"{place} needs a `label` of its own, to tell its metrics from the others'.")
        blocks["eval" if label is None else f"eval/{label}"] = block, place
    return blocks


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
    _check_splits_agree(training, list(chain(*evaluation)))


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


def _nested(call: Call) -> Iterator[Call]:
    """The specs and the transforms among a call's options."""
    for name, parameter in call.target.signature().parameters.items():
        takes_specs, takes_code = "DataloaderSpec" in parameter.annotation, "Callable" in parameter.annotation
        for item, key in listed(call.options, name):
            is_block = isinstance(item, dict)
            if takes_specs and (is_block or (call.target.is_built_in and "|" not in parameter.annotation)):
                yield _loader_call(item, f"{call.place}.{key}")
            elif takes_code and is_block and "name" in item:
                yield named_call("transform", item, f"{call.place}.{key}")


def _with_nested(call: Call, in_users: bool) -> Iterator[Call]:
    """A call and all those within it. Looking into a user's function imports its module."""
    yield call
    for inner in _nested(call) if in_users or call.target.is_built_in else ():
        yield from _with_nested(inner, in_users)


def _check_splits_agree(training: list[Call], evaluation: list[Call]) -> None:
    """Two partitions of the same data share rows, so a held-out part of one is trained on in the other."""
    defaults = {"fractions": None, "seed": 0, "stratify": None, "groups": None}
    for held_out in (call for call in evaluation if call.target.module == SPLIT):
        others = [call for call in training if call.target.module == SPLIT and _origin(call) == _origin(held_out)]
        differences = [
            [
                key
                for key, default in defaults.items()
                if call.options.get(key, default) != held_out.options.get(key, default)
            ]
            for call in others
        ]
        if others and all(differences):
            raise DataError(
                f"{held_out.place} splits the same data as {others[0].place}, but differs in "
                f"{' and '.join(differences[0])}, so it would evaluate on training rows. Give both the same."
            )


def _origin(call: Call) -> list[Any]:
    """What tells one source of rows from another: the nesting, and the files or else the options of the innermost."""
    if specs := [spec for spec in _nested(call) if spec.place.endswith(".dataset")]:
        return [call.target, *map(_origin, specs)]
    if "path" in call.options:
        return [call.target, call.options["path"], call.options.get("train", True), call.options.get("data_subset")]
    return [call.target, {name: value for name, value in call.options.items() if name != "shuffle"}]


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
