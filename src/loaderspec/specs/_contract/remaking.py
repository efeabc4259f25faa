"""Making a dataset again with other options, beneath whatever wraps it: to learn from other rows, or not to augment."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from loaderspec._errors import DataError
from loaderspec.specs._contract.dataset import Dataset, Lesson
from loaderspec.specs._contract.origins import origins_of
from loaderspec.specs._contract.own_dataset import OwnDataset
from loaderspec.specs._contract.reading import Reader
from loaderspec.specs._contract.traits import to_json
from loaderspec.specs._contract.view import View


def with_learned(dataset: Any, learned: Mapping[str, Any]) -> Any:
    """Returns `dataset` with these vocabularies, classes and statistics wherever it has others."""

    def change(source: Dataset) -> Dataset:
        assert source.remake is not None
        own = source.traits.learned
        taken = {name: value for name, value in learned.items() if value and name in source.remake.keywords}
        return source if all(_is_alike(taken[name], own.get(name)) for name in taken) else _remade(source, taken)

    return with_each_source(dataset, change)


def without_augmentation(dataset: Any) -> Any:
    """Returns `dataset` without the random crops and flips that built-in datasets make by themselves."""
    return with_each_source(dataset, lambda each: _remade(each, {"augment": False}) if each.is_augmented else each)


def learning_from(dataset: Any, indices: np.ndarray, is_chosen: bool) -> Any:
    """Returns `dataset` with what these rows alone teach it, as a `Lesson`. What its spec was given stays.

    Sources that are joined have agreed on what they learned, so they all go on to share the first one's.
    """
    for origin in origins_of(dataset, indices):
        if not isinstance(source := origin.dataset, Dataset) or source.remake is None:
            continue
        teacher, rows = source, origin.rows()
        if source.lesson is not None:
            # An earlier split's held-out part, split again, must not teach after all.
            teacher, rows = source.lesson.teacher, np.intersect1d(rows, source.lesson.indices)
        if 0 < len(rows) < len(teacher) and (learned := teacher.learn(rows)):
            return _taught(dataset, learned, source, Lesson(teacher, rows, is_chosen))
    return dataset


def _is_alike(first: Any, second: Any) -> bool:
    return first is second or to_json(first) == to_json(second)


def _taught(dataset: Any, learned: Mapping[str, Any], first: Dataset, lesson: Lesson) -> Any:
    def change(source: Dataset) -> Dataset:
        other = with_learned(source, learned)
        if source is first:
            other = copy.copy(source) if other is source else other
            other.lesson = lesson
        return other

    return with_each_source(dataset, change)


def _remade(dataset: Dataset, options: Mapping[str, Any]) -> Dataset:
    """Makes the same rows with the same `spec` function, but with these options in place of those that it had."""
    assert dataset.remake is not None
    other = dataset.remake(**options).dataset
    if len(other) != len(dataset) or other.fingerprint().get("content") != dataset.fingerprint().get("content"):
        raise DataError(f"The files of {dataset} have changed since its spec was made. Make the spec again.")
    if other.padding.pad_values != dataset.padding.pad_values:
        raise DataError(f"{dataset} pads with another id. Give its spec the same {' and '.join(options)}.")
    # A resume compares the options that the user gave, and the wrappers above know the first collate_fn.
    other.options, other.collate_fn = dataset.options, dataset.collate_fn
    return other


def with_each_source(dataset: Any, change: Callable[[Dataset], Dataset]) -> Any:
    """Applies `change` to each dataset within that can be made again. The wrappers above those are copied."""
    done: dict[int, Any] = {}

    def changed(node: Any) -> Any:
        if id(node) not in done:
            can_change = isinstance(node, Dataset) and node.remake is not None
            done[id(node)] = change(node) if can_change else _rewrapped(node, changed)
        return done[id(node)]

    return changed(dataset)


def _rewrapped(wrapper: Any, changed: Callable[[Any], Any]) -> Any:
    """Returns a copy of a wrapper around its changed sources, or the wrapper itself if none has changed."""
    held: dict[str, Any] = {}
    if isinstance(wrapper, View) and any(changed(each.dataset) is not each.dataset for each in wrapper.sources):
        held["sources"] = [Reader(changed(each.dataset), each.collate_fn) for each in wrapper.sources]
    if isinstance(wrapper, ConcatDataset) and any(changed(part) is not part for part in wrapper.datasets):
        held["datasets"] = list(map(changed, wrapper.datasets))
    if isinstance(wrapper, (View, OwnDataset, Subset)):
        # Some views also keep what they were given, beside its reader.
        given = {name: vars(wrapper)[name] for name in ("dataset", "wrapper") if name in vars(wrapper)}
        held |= {name: changed(inner) for name, inner in given.items() if changed(inner) is not inner}
    if not held:
        return wrapper
    other = copy.copy(wrapper)
    vars(other).update(held)
    return other
