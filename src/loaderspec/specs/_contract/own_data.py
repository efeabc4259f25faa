"""Recognising a user's dataset by its attributes, so that a resume notices another one and yet reads no row."""

import copy
import math
import os
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset

from loaderspec._secrets import without_secrets
from loaderspec.specs._batch import children, is_dense
from loaderspec.specs._contract.borrowing import borrowed_generators
from loaderspec.specs._contract.dataset import BuiltIn
from loaderspec.specs._contract.fingerprint import Change, digest
from loaderspec.specs._contract.own_dataset import OwnDataset
from loaderspec.specs._contract.seeding import OwnGenerators, seed_host
from loaderspec.specs._contract.view import View

_ROWS_SAMPLED, _PROBES, _PROBE_BYTES = 32, 4, 512
_MOST_DATASETS, _DEEPEST, _MOST_ATTRIBUTES = 16, 6, 64
_WORD = re.compile(r"[a-z]{1,10}\d{0,2}")
_MOST_NUMBERS = 4
# What a training loop tells a dataset, or what that counts itself.
_PROGRESS = re.compile(r"(^|_)(epoch|step|iteration)$")
_NOT_DATA = (".log", ".lock")


class OwnData:
    """What the users' datasets within a spec held when its Loader was made, before the run could change any of it.

    `facts` has a hash of each attribute that is data, and the value of each that is a number or a word.
    """

    def __init__(self, dataset: Any) -> None:
        self._datasets = dict(islice(_own_datasets(dataset, "dataset"), _MOST_DATASETS))
        self.facts: dict[str, dict[str, Any]] = {"data": {}, "settings": {}}
        for path, own in self._datasets.items():
            attributes = {f"{path}.{name}": value for name, value in _attributes(own).items()}
            self.facts["data"] |= _hashes(attributes, len(own))
            self.facts["settings"] |= _settings(attributes)

    def changes(self, saved: Mapping[str, Any]) -> Iterator[Change]:
        """Compares the facts that both sides have. Others may come of changed code, or of a cache that has filled."""
        for name, now in self.facts["data"].items():
            if (before := saved.get("data", {}).get(name, now)) != now:
                yield Change(f"the hash of {name}", before, now)
        for name, now in self.facts["settings"].items():
            before, (path, _, attribute) = saved.get("settings", {}).get(name, now), name.rpartition(".")
            if before != now and _chooses_rows(self._datasets[path], attribute, before, now):
                yield Change(name, before, now)

    def keep_to(self, saved: Mapping[str, Any]) -> None:
        """Forgets the data that a run did not begin with, since the run itself has made that."""
        if "data" in saved:
            self.facts["data"] = {name: value for name, value in self.facts["data"].items() if name in saved["data"]}


def _own_datasets(dataset: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yields users' datasets, the outermost first. One that has a `fingerprint` of its own is known by that alone."""
    parts: dict[str, Any] = {}
    has_no_fingerprint = getattr(type(dataset), "fingerprint", None) in (BuiltIn.fingerprint, View.fingerprint)
    if has_no_fingerprint and getattr(dataset, "is_extension", False):
        yield path, dataset
    if isinstance(dataset, OwnDataset):
        parts = {path: dataset.dataset}
    elif isinstance(dataset, View):
        parts = {f"{path}.sources[{at}]": source.dataset for at, source in enumerate(dataset.sources)}
    elif isinstance(dataset, ConcatDataset):
        parts = {f"{path}.datasets[{at}]": part for at, part in enumerate(dataset.datasets)}
    elif isinstance(dataset, BuiltIn) or "fingerprint" not in dir(dataset):
        if not isinstance(dataset, (BuiltIn, IterableDataset)) and hasattr(dataset, "__len__"):
            yield path, dataset
        inner = _attributes(dataset).items()
        parts = {f"{path}.{name}": value for name, value in inner if isinstance(value, Dataset) or name == "dataset"}
    for name, part in parts.items() if path.count(".") < _DEEPEST else ():
        yield from _own_datasets(part, name)


def _attributes(dataset: Any) -> dict[str, Any]:
    if _is_hugging_faces(dataset):
        return {"rows": dataset}
    return dict(islice(getattr(dataset, "__dict__", {}).items(), _MOST_ATTRIBUTES))


def _is_hugging_faces(value: Any) -> bool:
    return type(value).__module__ == "datasets.arrow_dataset"


def _settings(attributes: Mapping[Any, Any], is_outermost: bool = True) -> dict[str, Any]:
    """Returns the attributes that are numbers, one word or a group of those. Other text may be a secret."""
    found = {}
    for path, value in islice(attributes.items(), _MOST_ATTRIBUTES):
        name = str(path).rpartition(".")[2]
        if type(path) is not str or _PROGRESS.search(name) or without_secrets({name: 1}) != {name: 1}:
            continue
        if _is_number(value) or (type(value) is str and _is_word(value)):
            found[path] = value
        elif type(value) in (tuple, list) and 0 < len(value) <= _MOST_NUMBERS and all(map(_is_number, value)):
            found[path] = list(value)
        elif is_outermost and (group := _settings(_fields_of(value), is_outermost=False)):
            found[path] = group
    return found


def _is_number(value: Any) -> bool:
    return type(value) in (bool, int, float) and math.isfinite(value)


def _is_word(text: str) -> bool:
    return _WORD.fullmatch(text) is not None and not os.path.exists(text) and without_secrets(text) == text


def _fields_of(group: Any) -> dict[Any, Any]:
    if is_dataclass(group) or isinstance(group, (Namespace, SimpleNamespace)):
        return getattr(group, "__dict__", {})
    return group if type(group) is dict else {}


def _with_setting(value: Any, setting: Any) -> Any:
    if not isinstance(setting, dict):
        return setting
    _fields_of(group := copy.copy(value)).update(setting)
    return group


def _hashes(attributes: dict[str, Any], rows: int) -> dict[str, str]:
    """Hashes each attribute that holds data for every row, or that names files."""
    paths = {name: os.fspath(value) for name, value in attributes.items() if isinstance(value, (str, os.PathLike))}
    folders = {name: path for name, path in paths.items() if os.path.isdir(path)}
    found = {}
    for name, value in attributes.items():
        # A user's object may raise anything.
        with suppress(Exception):
            if (sample := _sample_of(value, rows)) is not None:
                found[name] = digest(_wherever_it_lies(sample, ["", *folders.values()]))
    for name, folder in () if found else folders.items():
        with suppress(OSError):
            if len(names := _commonest_kind(os.listdir(folder))) >= rows:
                found[name] = digest(_wherever_it_lies(_spread(names), [folder]))
    return found


def _commonest_kind(names: list[str]) -> list[str]:
    """Returns the names that have the commonest ending, sorted. That leaves out strays such as a README."""
    suffixes = {name: os.path.splitext(name)[1] for name in sorted(names)}
    commonest = [suffix for suffix, _ in Counter(suffixes.values()).most_common(1)]
    return [name for name, suffix in suffixes.items() if suffix in commonest]


def _sample_of(value: Any, rows: int) -> Any:
    """Returns some of an attribute's rows, or None if it is not data."""
    if isinstance(value, (str, os.PathLike)):
        return value if _is_data_file(os.fspath(value)) else None
    if _is_hugging_faces(value):
        # As they are stored, without the transform that may be set.
        return value.with_format("arrow")[_spread(range(len(value)))].to_pylist()
    if hasattr(value, "iloc"):
        return value.iloc[list(_spread(range(len(value))))].to_numpy() if len(value) >= rows else None
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        if len(value) < rows or (torch.is_tensor(value) and not is_dense(value)):
            return None
        # Zeros are a cache or a tally that has yet to be filled.
        return sample if (sample := _spread(value)).astype(bool).any() else None
    if type(value) in (list, tuple, range):
        is_data = len(value) == rows or all(
            isinstance(item, (str, os.PathLike)) and _is_data_file(item) for item in value
        )
        return _spread(value) if is_data and value and value[0] is not None else None
    if isinstance(value, Mapping) and len(value) <= _MOST_ATTRIBUTES:
        return {key: part for key, item in value.items() if (part := _sample_of(item, rows)) is not None} or None
    return None


def _spread(rows: Any) -> Any:
    sample = rows[:: max(1, len(rows) // _ROWS_SAMPLED)]
    if not torch.is_tensor(sample):
        return sample
    return sample.detach().cpu().to(torch.float32 if sample.dtype == torch.bfloat16 else sample.dtype).numpy()


def _is_data_file(path: Any) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0 and not os.fspath(path).endswith(_NOT_DATA)


def _wherever_it_lies(value: Any, folders: list[str]) -> Any:
    """Replaces each file's path by probes of its bytes, and each other path or URL by its last name."""
    if isinstance(value, (str, os.PathLike)):
        path = next(filter(_is_data_file, (os.path.join(folder, value) for folder in folders)), None)
        if path is None:
            return os.fspath(value).partition("?")[0].rpartition("/")[2] if " " not in str(value) else str(value)
        size = os.path.getsize(path)
        starts = (max(0, size - _PROBE_BYTES) * probe // (_PROBES - 1) for probe in range(_PROBES))
        return size, [np.fromfile(path, np.uint8, _PROBE_BYTES, offset=start) for start in starts]
    if isinstance(value, np.ndarray):
        return _wherever_it_lies(value.tolist(), folders) if value.dtype.kind in "OU" else value
    parts = children(value)
    return value if parts is None else {key: _wherever_it_lies(part, folders) for key, part in parts.items()}


def _chooses_rows(dataset: Any, attribute: str, before: Any, now: Any) -> bool:
    """Whether a setting bears on the rows, as a fold's number does and `verbose` does not. It reads copies."""

    def rows_with(value: Any) -> str:
        twin = copy.copy(dataset)
        vars(twin).update({name: copy.copy(item) for name, item in vars(twin).items() if type(item) in (list, dict)})
        vars(twin)[attribute], rows = _with_setting(vars(twin)[attribute], value), []
        with borrowed_generators(), OwnGenerators().lent():
            for index in _spread(range(len(dataset))):
                seed_host(index, twin)
                rows.append(twin[index])
        return digest(rows)

    with suppress(Exception):
        return rows_with(before) != rows_with(now) == rows_with(now)
    return False
