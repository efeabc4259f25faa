"""Reading a config's blocks as calls: the function or class to call, and its options."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from loaderspec._errors import DataError
from loaderspec.config._names import Target, find

COLLECTIONS = {"algorithms": "algorithm", "callbacks": "callback", "loggers": "logger"}
# The one key of the optimizer's block that is not an argument of the optimizer.
PARAM_GROUPS = "param_groups"
# How an option that takes specs by name is annotated.
NAMED_SPECS = "Mapping[str, DataloaderSpec]"


class Call(NamedTuple):
    """A function or class to call, its options, and the dotted path of the key that holds those options."""

    target: Target
    options: dict[str, Any]
    place: str


def named_call(kind: str, block: Any, place: str) -> Call:
    """Reads a block of the form `{name: ..., option: ...}`, or a bare name."""
    block = {"name": block} if isinstance(block, str) else block
    if not isinstance(block, dict) or "name" not in block:
        raise DataError(f"{place} needs a `name`: a built-in {kind}, or package.module:function.")
    options = {key: value for key, value in block.items() if key != "name"}
    return Call(find(kind, block["name"], f"{place}.name"), options, place)


def dataset_call(block: Any, place: str) -> Call:
    """Reads a loader block, which keeps its options under `dataset`."""
    target = named_call("dataset", block, place).target
    return Call(target, dict(block.get("dataset") or {}), f"{place}.dataset")


def listed(config: dict[str, Any], key: str) -> list[tuple[Any, str]]:
    """Returns the blocks under a key that takes one block or a list of them, each with its dotted path."""
    value = config.get(key)
    if isinstance(value, list):
        return [(block, f"{key}.{index}") for index, block in enumerate(value)]
    return [] if value is None else [(value, key)]


def collection_call(key: str, name: str, options: Any) -> Call:
    """Reads one entry of `algorithms`, `callbacks` or `loggers`, whichever `key` is."""
    if not isinstance(options or {}, dict):
        raise DataError(f"{key}.{name}: expected its options as a mapping, or {{}}, not {options!r}.")
    return Call(find(COLLECTIONS[key], name, key), options or {}, f"{key}.{name}")


def collection_calls(config: dict[str, Any], key: str) -> list[Call]:
    return [collection_call(key, name, options) for name, options in (config.get(key) or {}).items()]


def profiler_calls(config: dict[str, Any]) -> list[Call]:
    """Returns the call that makes the profiler's schedule and the one that makes the profiler, if there is one."""
    if (block := config.get("profiler")) is None:
        return []
    options = {key: value for key, value in block.items() if key != "schedule"}
    return [
        Call(Target("composer.profiler", "cyclic_schedule", True), block.get("schedule") or {}, "profiler.schedule"),
        Call(Target("composer.profiler", "Profiler", True), options, "profiler"),
    ]


def eval_blocks(config: dict[str, Any]) -> dict[str, tuple[Any, str]]:
    """Returns each evaluation loader's block and dotted path, by the label of its evaluator."""
    blocks = {}
    for block, place in listed(config, "eval_loader") + listed(config, "eval_loaders"):
        label = block.get("label") if isinstance(block, dict) else None
        if (label is None and "." in place) or f"eval/{label}" in blocks:
            raise DataError(f"{place} needs a `label` of its own, to tell its metrics from the others'.")
        blocks["eval" if label is None else f"eval/{label}"] = block, place
    return blocks


def nested_kind(value: Any, annotation: str) -> str | None:
    """Returns "dataset" or "transform" if an option's value is a block to build, given its parameter's annotation."""
    if isinstance(value, dict) and "DataloaderSpec" in annotation:
        return "dataset"
    return "transform" if isinstance(value, dict) and "name" in value and "Callable" in annotation else None


def named_specs(value: Any, annotation: str) -> dict[Any, Any] | None:
    """Returns an option's blocks by name, if it has specs by name. An override takes one out by setting it to null."""
    if not isinstance(value, dict) or NAMED_SPECS not in annotation:
        return None
    return {name: block for name, block in value.items() if block is not None}


def nested_blocks(call: Call) -> Iterator[tuple[str, Any, str]]:
    """Yields the kind, the block and the dotted path of each spec and each transform among a call's options."""
    for name, parameter in call.target.signature().parameters.items():
        if (named := named_specs(call.options.get(name), parameter.annotation)) is not None:
            yield from (("dataset", block, f"{call.place}.{name}.{key}") for key, block in named.items())
            continue
        for item, key in listed(call.options, name):
            if kind := nested_kind(item, parameter.annotation):
                yield kind, item, f"{call.place}.{key}"
