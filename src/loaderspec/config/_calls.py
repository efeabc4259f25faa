"""A config's blocks as calls: what to build, and with which options."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from loaderspec._errors import DataError
from loaderspec.config._names import Target, find

COLLECTIONS = {"algorithms": "algorithm", "callbacks": "callback", "loggers": "logger"}
# A key of the optimizer's block that is not one of its arguments.
PARAM_GROUPS = "param_groups"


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


def nested_blocks(call: Call) -> Iterator[tuple[str, Any, str]]:
    """The kind, the block and the path of each spec and each transform among a call's options."""
    for name, parameter in call.target.signature().parameters.items():
        takes_specs, takes_code = "DataloaderSpec" in parameter.annotation, "Callable" in parameter.annotation
        takes_only_specs = takes_specs and call.target.is_built_in and "|" not in parameter.annotation
        for item, key in listed(call.options, name):
            if takes_only_specs or (takes_specs and isinstance(item, dict)):
                yield "dataset", item, f"{call.place}.{key}"
            elif takes_code and isinstance(item, dict) and "name" in item:
                yield "transform", item, f"{call.place}.{key}"
