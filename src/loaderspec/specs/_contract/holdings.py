"""Finding the random generators that a user's object holds, without running any of its code."""

import dis
import gc
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from logging import Logger
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch

_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random, torch.Generator)
_PLAIN = (type(None), str, bytes, int, float, range, np.generic, np.ndarray, torch.Tensor, ModuleType, Logger)
_COLLECTIONS = (dict, list, tuple, deque, set, frozenset)
_CACHED_FUNCTION = type(lru_cache(print))
# These libraries' objects are searched, but not their code, which keeps no generator in a global.
_LIBRARIES = {
    *("albumentations", "datasets", "h5py", "imgaug", "kornia", "monai", "numpy", "pandas", "PIL", "pyarrow"),
    *("scipy", "sklearn", "streaming", "tokenizers", "torch", "torchvision", "transformers", "webdataset"),
}
# Objects nearest the owner are looked at first.
_MOST_OBJECTS = 10_000
# A longer collection is taken for data. A sample of it is searched, and the rest only if that holds a generator.
_SHORT, _SAMPLED, _MOST_ITEMS = 64, 4, 1000
_MOST_WATCHED = 64

_Parts = Iterable[tuple[Any, Any]]
# An object, the names that lead to it, and what is left of the long collections on the way there.
_Visit = tuple[Any, str, tuple[Iterator[Any], ...]]


class Holdings:
    """Finds the generators that `owner` can reach through attributes, items, closures, its class and its globals.

    Attributes:
        generators: All but the global ones, by their path from the owner, which is the same in every process.
        takes_torchs_generator: Whether it holds or names `torch.default_generator` itself.
    """

    def __init__(self, owner: Any) -> None:
        self.generators: dict[str, Any] = {}
        self.takes_torchs_generator = False
        self._watched: list[Iterable[Any]] = []
        self._search(owner)
        self._types = self._watched_types()

    @property
    def may_have_grown(self) -> bool:
        """Whether an attribute or item near the owner has appeared, or changed its type. This is quick to ask."""
        return self._watched_types() != self._types

    def _watched_types(self) -> list[type]:
        return list(map(type, chain.from_iterable(self._watched)))

    def _search(self, owner: Any) -> None:
        waiting: deque[_Visit] = deque([(owner, type(owner).__name__, ())])
        # The objects are held, so that no later one gets the same id.
        seen = {id(known): known for known in _global_generators()}
        # Collections within collections are mostly data, such as annotations, and must not use up the search.
        nested: deque[_Visit] = deque()
        while (waiting or nested) and len(seen) < _MOST_OBJECTS:
            value, path, unsampled = (waiting or nested).popleft()
            self.takes_torchs_generator |= value is torch.default_generator
            if issubclass(kind := type(value), _PLAIN) or id(value) in seen:
                continue
            seen[id(value)] = value
            if issubclass(kind, _GENERATORS):
                if kind is not random.SystemRandom:
                    self.generators[path] = value
                    waiting += chain(*unsampled)
                continue
            parts = self._attributes_of(value, is_watched=not unsampled)
            waiting += ((part, f"{path}.{name}", unsampled) for name, part in parts)
            if issubclass(kind, _COLLECTIONS):
                for visit in self._items_of(value, path, unsampled):
                    (nested if issubclass(type(visit[0]), _COLLECTIONS) else waiting).append(visit)

    def _items_of(self, collection: Any, path: str, unsampled: tuple[Iterator[Any], ...]) -> Iterator[_Visit]:
        # A subclass's own methods are bypassed, since they may load whatever it stands for.
        base: Any = next(base for base in _COLLECTIONS if isinstance(collection, base))
        items = list(islice(dict.values(collection) if base is dict else base.__iter__(collection), _MOST_ITEMS))
        keys = list(islice(dict.keys(collection), _MOST_ITEMS)) if base is dict else []

        def visits(places: Iterable[int], rest: tuple[Iterator[Any], ...]) -> Iterator[_Visit]:
            # A key that is no string may be a worker's number or a process's, on which no draw must depend.
            return (
                (items[at], f"{path}[{keys[at] if keys and type(keys[at]) is str else at!r}]", rest) for at in places
            )

        if len(items) > _SHORT:
            one_of_each_type = dict(zip(map(type, items), range(len(items)))).values()
            return visits([*range(_SAMPLED), *one_of_each_type], (*unsampled, visits(range(len(items)), unsampled)))
        if base is dict and not unsampled:
            self._watch(dict.values(collection))
        return visits(range(len(items)), unsampled)

    def _attributes_of(self, value: Any, is_watched: bool) -> _Parts:
        kind = type(value)
        if kind in _COLLECTIONS or str(kind.__module__).startswith("loaderspec._"):
            return ()
        if kind is FunctionType:
            return _variables_of(value)
        if kind is _CACHED_FUNCTION:
            # There is no other way to its results.
            return enumerate(gc.get_referents(value))
        if kind is BuiltinMethodType:
            return [("__self__", value.__self__)]
        if issubclass(kind, type):
            return _class_attributes(value)
        own: dict[str, Any] = {}
        with suppress(Exception):
            own = vars(value)
        if is_watched:
            self._watch(own.values())
        parts = [*own.items(), *_slots_of(value), ("__class__", kind)]
        if kind.__module__ == "datasets.iterable_dataset":
            # Hugging Face seeds a stream's shuffles itself, and `take` and `skip` may hold rows out by their order.
            return [(name, part) for name, part in parts if not issubclass(type(part), _GENERATORS)]
        return parts

    def _watch(self, values: Iterable[Any]) -> None:
        if len(self._watched) < _MOST_WATCHED:
            self._watched.append(values)


def _global_generators() -> list[Any]:
    python, numpy = random.random.__self__, np.random.mtrand._rand  # type: ignore[attr-defined]  # noqa: SLF001
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    return [python, numpy, bits, torch.default_generator, *torch.cuda.default_generators]


def _slots_of(value: Any) -> Iterator[tuple[str, Any]]:
    """Yields an object's slots, where Python also keeps the parts of a partial, a method and a property."""
    for name, slot in _slots_in(type(value)):  # type: ignore[arg-type]
        with suppress(AttributeError):
            yield name, slot.__get__(value)


@lru_cache(maxsize=1024)
def _slots_in(kind: type) -> list[tuple[str, Any]]:
    members = (member for base in kind.__mro__ for member in vars(base).items())
    return [(name, slot) for name, slot in members if type(slot) is MemberDescriptorType]


def _class_attributes(kind: type) -> _Parts:
    attributes = vars(kind).items()
    if _is_a_librarys(kind.__module__):
        found = [(name, value) for name, value in attributes if issubclass(type(value), _GENERATORS)]
    else:
        # What only the constructor names is not drawn from while rows are read.
        found = [(name, value) for name, value in attributes if name not in ("__init__", "__annotations__")]
    return [*found, *((base.__name__, base) for base in kind.__bases__ if base is not object)]


def _variables_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yields a function's attributes, its defaults, what it has closed over, and the globals that it names."""
    yield from vars(function).items()
    yield from enumerate(function.__defaults__ or ())  # type: ignore[misc]
    yield from (function.__kwdefaults__ or {}).items()
    variables: dict[str, Any] = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        # A cell may be empty.
        with suppress(ValueError):
            variables[name] = cell.cell_contents
    if _is_a_librarys(function.__globals__.get("__name__")):
        yield from variables.items()
        return
    global_names, attribute_names = _names_in(function.__code__)
    if "default_generator" in attribute_names:
        yield "default_generator", torch.default_generator
    for name, value in (variables | dict(_named(global_names, function.__globals__))).items():
        yield name, value
        if type(value) is ModuleType and not _is_a_librarys(value.__name__):
            yield from ((f"{name}.{inner}", part) for inner, part in _named(attribute_names, vars(value)))


def _named(names: Iterable[str], namespace: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(name, namespace[name]) for name in names if name in namespace]


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """Returns the globals that some code reads, and all the names that it uses, also in its inner functions."""
    global_names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    all_names = list(code.co_names)
    for inner_globals, inner_names in (_names_in(item) for item in code.co_consts if isinstance(item, CodeType)):
        global_names += inner_globals
        all_names += inner_names
    return global_names, all_names


def _is_a_librarys(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    if package in _LIBRARIES:
        # Many projects have a `datasets` package of their own.
        return "-packages" in str(getattr(sys.modules.get(package), "__file__", ""))
    return package == "loaderspec" or package in sys.stdlib_module_names
