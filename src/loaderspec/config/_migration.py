"""Upgrading the `config.yaml` that an earlier release saved beside a run's checkpoints."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from loaderspec._errors import DataError
from loaderspec.config._calls import dataset_call, listed, nested_blocks
from loaderspec.config._schema import unknown_fsdp_keys

_IGNORED_WHEN_NESTED = ("label", "num_workers", "prefetch_factor", "max_bad_rows", "skip_steps")


def upgrade_saved_config(config: dict[str, Any]) -> list[str]:
    """Removes the keys that were accepted and ignored, and are now refused. Returns their dotted paths."""
    ignored = list(unknown_fsdp_keys(config))
    for key in "train_loader", "eval_loader", "eval_loaders":
        ignored += [found for block, place in listed(config, key) for found in _nested_loader_options(block, place)]
    for block, key, _ in ignored:
        block.pop(key, None)
    return [path for _, _, path in ignored]


def _nested_loader_options(block: Any, place: str) -> Iterator[tuple[dict[str, Any], str, str]]:
    # A block that cannot be read is reported when the config is checked.
    with suppress(DataError):
        for kind, inner, inner_place in nested_blocks(dataset_call(block, place)):
            if kind == "dataset":
                yield from ((inner, key, f"{inner_place}.{key}") for key in _IGNORED_WHEN_NESTED if key in inner)
                yield from _nested_loader_options(inner, inner_place)
