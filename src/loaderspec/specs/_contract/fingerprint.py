"""Recognising data by what it holds, so that a resume on other data is refused."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from loaderspec.specs._batch import ARRAYS, children, is_dense
from loaderspec.specs._contract.dataset import BuiltIn
from loaderspec.specs._order import Dealer, Quotas, Stage, in_chunks

_ROWS_SAMPLED = 256
# An option is compared only if both sides have it, so that a later release may add one.
OPTIONS = "spec options"
# What views record of the rows that they keep, and of their weights.
CHOICE_OF_ROWS, ROW_WEIGHTS = "the hash of the rows that split or filtered keeps", "the hash of their weights"


class Fingerprint(dict[str, Any]):
    """One dataset's facts, which may include its sources' fingerprints."""


class Schedule(list[Stage]):
    """A mixture's weights, stage by stage. Only their ratios count, and only in the stages that have begun.

    Whether a stage with a time has begun depends on the run's clock, so the Loader compares those.
    """

    def agrees(self, saved: Any, drawn: int) -> bool:
        def begun(stages: Any) -> list[Any]:
            counted = (stage for stage in stages if not isinstance(stage[0], str))
            return [(start, Dealer(weights).shares()) for start, weights in counted if start < max(1, drawn)]

        return isinstance(saved, list) and (saved == as_saved(self) or begun(saved) == begun(self))


class Widened(NamedTuple):
    """An array that `digest` hashes as if it had this dtype, without making that copy."""

    array: np.ndarray
    dtype: type[np.generic]


class Change(NamedTuple):
    """A fact or an option that is no longer what a state has saved. `within` names the sources that lead to it."""

    name: str
    before: Any
    now: Any
    within: tuple[str, ...] = ()

    def __str__(self) -> str:
        place = "".join(f"in {source}, " for source in self.within)
        return f"{place}{self.name} was {self.before!r} and is now {self.now!r}"


def fingerprint_of(dataset: Any) -> Fingerprint:
    """Returns the facts about a dataset that are known without running its `__getitem__`."""
    facts = Fingerprint(rows=len(dataset)) if isinstance(dataset, Sized) else Fingerprint()
    if callable(getattr(dataset, "fingerprint", None)):
        facts |= stated_facts(dataset)
    elif isinstance(dataset, TensorDataset):
        facts["content"] = digest([spread(tensor) for tensor in dataset.tensors])
    elif isinstance(dataset, Subset):
        # Options stay out of a digest, which would otherwise change with every one that a release adds.
        inner = fingerprint_of(dataset.dataset)
        facts["content"] = digest([spread(dataset.indices), without_options(as_saved(inner))])
        facts[OPTIONS] = _all_options(inner)
    elif isinstance(dataset, ConcatDataset):
        parts = source_fingerprints(dataset.datasets)
        facts["content"], facts[OPTIONS] = digest(without_options(as_saved([*parts.values()]))), _all_options(parts)
    elif type(dataset) in (list, tuple, range) or isinstance(dataset, ARRAYS):
        facts["content"] = digest(spread(dataset))
    return facts


def source_fingerprints(datasets: Iterable[Any]) -> Fingerprint:
    return Fingerprint({f"source {index}": fingerprint_of(dataset) for index, dataset in enumerate(datasets)})


def stated_facts(dataset: Any) -> dict[str, Any]:
    """Returns what a dataset's own `fingerprint` method gives, with its options if it is a built-in one."""
    own = dataset.fingerprint() if callable(getattr(dataset, "fingerprint", None)) else {}
    own = dict(own) if isinstance(own, dict) else {"content": own}
    if not isinstance(dataset, BuiltIn):
        # It may have passed on the fingerprint of a built-in dataset within.
        return without_options(as_saved(own))
    return {**own, OPTIONS: {**own.get(OPTIONS, {}), **dataset.options}}


def as_saved(facts: Any) -> Any:
    return json.loads(json.dumps(facts))


def without_options(saved: Any) -> Any:
    if isinstance(saved, dict):
        return {key: without_options(value) for key, value in saved.items() if key != OPTIONS}
    return list(map(without_options, saved)) if isinstance(saved, list) else saved


def _all_options(facts: Fingerprint, prefix: str = "") -> dict[str, Any]:
    """Returns a dataset's options and those of its sources, in one mapping."""
    options = {f"{prefix}{name}": value for name, value in facts.get(OPTIONS, {}).items()}
    for key, value in facts.items():
        options |= _all_options(value, f"{prefix}{key}: ") if isinstance(value, Fingerprint) else {}
    return options


def changes(saved: Mapping[str, Any], current: Fingerprint, drawn: int, keeps_shares: bool = True) -> Iterator[Change]:
    """Yields what differs from a state that was saved when at most `drawn` rows of this dataset had been drawn.

    `keeps_shares` says that no view above has changed how a mixture's draws fall among its sources.
    """
    if ("source 0" in saved) != ("source 0" in current):
        # Every fact would differ, and say nothing more.
        kinds = ["read as it is", "wrapped in an operation, such as a split"]
        yield Change("the dataset", kinds["source 0" in saved], kinds["source 0" in current])
        return
    options, schedule = current.get(OPTIONS, {}), current.get("weights")
    keeps_shares = keeps_shares and not current.keys() & {CHOICE_OF_ROWS, ROW_WEIGHTS}
    counts = []
    if isinstance(schedule, Schedule):
        keeps_shares = keeps_shares and not any(isinstance(stage.start, str) for stage in schedule)
        counts = Quotas(schedule).counts_at(drawn) if keeps_shares else []
    drawn_from = {f"source {index}": count for index, count in enumerate(counts)}
    compared = [(key, saved.get(key), current.get(key)) for key in {**saved, **current} if key != OPTIONS]
    compared += [(name, value, options[name]) for name, value in saved.get(OPTIONS, {}).items() if name in options]
    for key, before, now in compared:
        if isinstance(now, Fingerprint) and isinstance(before, Mapping):
            within = changes(before, now, drawn_from.get(key, drawn), keeps_shares)
            yield from (change._replace(within=(key, *change.within)) for change in within)
        elif not (now.agrees(before, drawn) if isinstance(now, Schedule) else before == as_saved(now)):
            yield Change(key, before, as_saved(now))


def spread(rows: Any) -> Any:
    """Returns a sample of rows, evenly spaced along a sequence or an array."""
    if isinstance(rows, torch.Tensor) and not is_dense(rows):
        return rows
    return rows[:: max(1, len(rows) // _ROWS_SAMPLED)]


def digest(value: Any) -> str:
    """Returns a short hash of nested arrays and plain values, which is the same in every process."""
    hasher = hashlib.sha256()
    _feed(hasher, value)
    return hasher.hexdigest()[:16]


def digest_in_turn(makers: Mapping[str, Callable[[], Any]]) -> str:
    """Returns the `digest` of a mapping that is too large to hold, given a function that makes each value."""
    hasher = hashlib.sha256()
    _feed_parts(hasher, makers, lambda key: makers[key]())
    return hasher.hexdigest()[:16]


def _feed_parts(hasher: Any, keys: Iterable[Any], part: Callable[[Any], Any]) -> None:
    hasher.update(b"(")
    for key in sorted(keys, key=str):
        hasher.update(f"{key}:".encode())
        _feed(hasher, part(key))
    hasher.update(b")")


def _feed(hasher: Any, value: Any) -> None:
    if isinstance(value, torch.Tensor) and value.is_nested:
        _feed(hasher, spread(value.unbind()))
    elif isinstance(value, torch.Tensor) and not is_dense(value):
        cells = value.to_sparse_coo().coalesce()
        _feed(hasher, [tuple(value.shape), spread(cells.indices().T), spread(cells.values())])
    elif isinstance(value, torch.Tensor):
        hasher.update(f"{value.dtype}{tuple(value.shape)}".encode())
        hasher.update(value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        _feed(hasher, value.tolist())
    elif isinstance(value, np.generic):
        hasher.update(f"{value.dtype}{value.shape}".encode() + value.tobytes())
    elif isinstance(value, (np.ndarray, Widened)):
        array = value.array if isinstance(value, Widened) else value
        hasher.update(f"{np.dtype(value.dtype)}{array.shape}".encode())
        for part in in_chunks(len(cells := np.asarray(array).reshape(-1))):
            hasher.update(cells[part].astype(value.dtype, copy=False).tobytes())
    elif value is None or isinstance(value, (str, bytes, int, float, range)):
        hasher.update(repr(value).encode() + b",")
    elif (parts := children(value)) is not None:
        _feed_parts(hasher, parts, parts.__getitem__)
    elif hasattr(value, "__array_interface__"):
        _feed(hasher, np.asarray(value))
    else:
        # The repr of an arbitrary object may hold its address.
        hasher.update(type(value).__name__.encode())
