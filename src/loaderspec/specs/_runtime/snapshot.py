"""Noticing that a dataset has changed between passes, so that its workers' copies are out of date."""

import functools
import inspect
import sys
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType
from typing import Any

import numpy as np
import torch

from loaderspec.specs._contract import BuiltIn, spread

# Objects nearest the dataset are looked at first.
_MOST_OBJECTS = 100_000
_LARGEST_HASHED_BYTES = 64 << 20
_PLAIN = (type(None), str, bytes, int, float, np.generic, range)
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_LIBRARIES = ("loaderspec", "numpy", "pandas", "PIL", "pyarrow", "torch", "torchvision", "transformers")


def snapshot_of(*roots: Any) -> object:
    """Equal to an earlier one unless something that the roots hold has changed. With a `set_epoch` in them, never."""
    marks: list[Any] = []
    waiting, seen = deque(roots), {}
    while waiting and len(marks) < _MOST_OBJECTS:
        value = waiting.popleft()
        if isinstance(value, _PLAIN):
            marks.append(repr(value) if isinstance(value, (float, np.generic)) else value)
        elif id(value) not in seen:
            # Held, so that no later object gets its id.
            seen[id(value)] = value
            if hasattr(type(value), "set_epoch") and not isinstance(value, BuiltIn):
                return object()
            mark, parts = _look_at(value)
            marks.append(mark)
            waiting += parts
    return marks


def _look_at(value: Any) -> tuple[Any, list[Any]]:
    """What shows a change in the object itself, and the objects within it."""
    if isinstance(value, torch.Tensor):
        # A write through NumPy or `.data` leaves the version as it was.
        with suppress(RuntimeError, TypeError):
            return (id(value), _checksum(value.detach().numpy()), value._version), []
        return (id(value), None if value.is_inference() else value._version), []
    if isinstance(value, np.ndarray):
        return (id(value), value.shape, _checksum(value)), []
    if isinstance(value, (dict, *_COLLECTIONS)):
        # Past a subclass's own `values`, which may load whatever it stands for.
        items = list(dict.values(value) if isinstance(value, dict) else value)
        return (id(value), hash(tuple(map(id, items)))), spread(items)
    if inspect.ismodule(value):
        return id(value), []
    return id(value), _held_by(value)


def _checksum(array: np.ndarray) -> int | None:
    if not array.flags.writeable or isinstance(array, np.memmap):
        return None
    return zlib.crc32((array if array.nbytes <= _LARGEST_HASHED_BYTES else spread(array)).tobytes())


def _held_by(value: Any) -> list[Any]:
    if inspect.isfunction(value):
        return _variables_of(value)
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if isinstance(value, (staticmethod, classmethod)):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type):
        return [] if _is_a_librarys(value.__module__) else [*_public(vars(value)), *value.__bases__]
    if str(type(value).__module__).startswith("loaderspec._"):
        # Our files and their caches, which fill as they are read.
        return []
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    return [*getattr(value, "__dict__", {}).values(), *slots, type(value)]


def _variables_of(function: Any) -> list[Any]:
    """What it has closed over, the globals that it names, and what it may name in those that are modules."""
    if _is_a_librarys(function.__module__):
        return []
    names = sorted(set(_names_in(function.__code__)))
    found = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        # A cell may be empty.
        with suppress(ValueError):
            found.append(cell.cell_contents)
    modules = [vars(item) for item in found if inspect.ismodule(item) and not _is_a_librarys(item.__name__)]
    return found + [module[name] for module in modules for name in names if name in module]


def _names_in(code: CodeType) -> Iterator[str]:
    """Also in its comprehensions and inner functions."""
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)


def _public(attributes: Mapping[str, Any]) -> list[Any]:
    """Python itself adds dunder attributes to a class, as when it is first pickled."""
    return [item for name, item in attributes.items() if inspect.isfunction(item) or not name.startswith("__")]


def _is_a_librarys(module: str | None) -> bool:
    """Libraries keep caches and counters in their classes and globals, which say nothing of a dataset."""
    package = str(module).partition(".")[0]
    return package in sys.stdlib_module_names or package in _LIBRARIES
