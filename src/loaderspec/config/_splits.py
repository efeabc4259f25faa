"""Noticing a config that would evaluate on its training rows."""

import os
from typing import Any

from loaderspec._errors import DataError, warn
from loaderspec.config._calls import Call, dataset_call, nested_blocks

# The options that decide a partition, with their defaults.
_PARTITION = {"fractions": None, "seed": 0, "stratify": None, "groups": None}
# The modules that number rows as their source does.
_KEEP_THEIR_ROWS = tuple(f"loaderspec.datasets.{name}" for name in ("bucketed", "mapped", "weighted"))


def is_split(call: Call) -> bool:
    return call.target.module == "loaderspec.datasets.split"


def check_splits_agree(training: list[Call], evaluation: list[Call]) -> None:
    """Two partitions of the same data share rows, so a held-out part of one is trained on in the other."""
    splits = list(filter(is_split, evaluation))
    for held_out in splits:
        is_split_again = any(held_out.place.startswith(f"{outer.place}.") for outer in splits)
        related = [call for call in filter(is_split, training) if _files(call) == _files(held_out)]
        alike = [call for call in related if _rows(_sources(call)[0]) == _rows(_sources(held_out)[0])]
        twins = [call for call in alike if not _differences(call, held_out)]
        if alike and not twins:
            raise DataError(
                f"{held_out.place} splits the same data as {alike[0].place}, but differs in "
                f"{' and '.join(_differences(alike[0], held_out))}, so it would evaluate on training rows. "
                "Give both the same."
            )
        if related and not twins:
            warn(
                f"{held_out.place} and {related[0].place} split different rows of the same data, so evaluation may "
                "see training rows. Split the same spec in both, and filter the parts afterwards."
            )
        elif twins and not is_split_again and all(_parts(call) & _parts(held_out) for call in twins):
            warn(f"{held_out.place} evaluates on a part that {twins[0].place} trains on.")


def _differences(first: Call, second: Call) -> list[str]:
    return [key for key, unset in _PARTITION.items() if first.options.get(key, unset) != second.options.get(key, unset)]


def _parts(call: Call) -> set[int]:
    part = call.options["part"]
    return set(part) if isinstance(part, list) else {part}


def _sources(call: Call) -> list[Call]:
    return [dataset_call(block, place) for kind, block, place in nested_blocks(call) if kind == "dataset"]


def _files(call: Call) -> list[Any]:
    """The innermost specs: each by its path, or else by all its options."""
    if sources := _sources(call):
        return [files for source in sources for files in _files(source)]
    if "path" in call.options:
        return [(call.target, _paths(call.options["path"]), call.options.get("train", True))]
    return [(call.target, {name: value for name, value in call.options.items() if name != "shuffle"})]


def _paths(path: Any) -> list[str]:
    return [os.path.realpath(os.path.expanduser(str(entry))) for entry in (path if isinstance(path, list) else [path])]


def _rows(call: Call) -> list[Any]:
    """What decides which rows a spec has."""
    sources = _sources(call)
    if sources and call.target.module in _KEEP_THEIR_ROWS:
        return _rows(sources[0])
    choices = [call.options.get(name) for name in (*_PARTITION, "part", "keep", "data_subset", "max_seq_len")]
    return [call.target, choices, list(map(_rows, sources)) or _files(call)]
