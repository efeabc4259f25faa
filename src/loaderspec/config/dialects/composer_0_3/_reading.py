"""Reading Composer 0.3's YAML: `inherits`, overrides, choices as one-key mappings, and values coerced to a type."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from loaderspec._errors import DataError, MissingFileError, listing, suggest
from loaderspec.config._faults import Faults
from loaderspec.config._yaml import read_yaml, with_overrides

_MOST_INHERITED = 256
_CHOICES = ("train_dataset", "val_dataset", "model", "optimizer", "device")
_LISTS = ("schedulers", "loggers", "callbacks", "algorithms")


def is_composers(config: Mapping[str, Any]) -> bool:
    marks = {"train_dataset", "val_dataset", "max_epochs", "total_batch_size", "inherits"}
    return "train_loader" not in config and bool(marks & set(config))


def with_inherited(config: dict[str, Any], path: Path, notes: list[str]) -> dict[str, Any]:
    """Returns the config with the files that its `inherits` keys name merged in, at any depth."""
    budget = iter(range(_MOST_INHERITED))

    def expand(node: Any, keys: tuple[str, ...], chain: tuple[Path, ...]) -> Any:
        if not isinstance(node, dict):
            return node
        merged: dict[str, Any] = {}
        parents = node.get("inherits") or []
        for name in parents if isinstance(parents, list) else [parents]:
            parent = (chain[-1].parent / str(name)).resolve()
            if parent in chain:
                raise DataError(f"inherits goes in a cycle: {' -> '.join(file.name for file in (*chain, parent))}.")
            if next(budget, None) is None or len(chain) > 32:
                raise DataError(f"inherits reads over {_MOST_INHERITED} files, or goes over 32 deep. Flatten it.")
            if not parent.is_file():
                raise MissingFileError(f"{chain[-1]} inherits {parent}, which is missing. Check the path.")
            subtree: Any = read_yaml(parent)
            for depth, key in enumerate(keys):
                if isinstance(subtree, dict) and "inherits" in subtree:
                    subtree = expand(subtree, keys[:depth], (*chain, parent))
                subtree = subtree.get(key) if isinstance(subtree, dict) else None
            if isinstance(subtree, dict):
                merged = _merged(merged, expand(subtree, keys, (*chain, parent)), keys)
            else:
                notes.append(f"{parent.name} has no {'.'.join(keys)} to inherit.")
        own = {key: expand(value, (*keys, key), chain) for key, value in node.items() if key != "inherits"}
        return _merged(merged, own, keys)

    return expand(config, (), (path.resolve(),))


def _merged(base: Any, own: Any, keys: tuple[str, ...]) -> Any:
    """Merges `own` over `base`, leaf by leaf. A null wins too, and another choice replaces the inherited one."""
    if not isinstance(base, dict) or not isinstance(own, dict):
        return own
    if len(keys) == 1 and keys[0] in _CHOICES and own and not own.keys() & base.keys():
        return own
    return base | {key: _merged(base.get(key), value, (*keys, key)) for key, value in own.items()}


def with_old_overrides(config: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    for override in overrides:
        key, _, value = override.partition("=")
        top, *rest = key.split(".")
        if top in _LISTS and rest and not rest[0].isdigit():
            # Composer 0.3's command line named a list's entry by its key, not by its position.
            entries = _entries(config.get(top))
            place = next(
                (at for at, entry in enumerate(entries) if isinstance(entry, dict) and rest[0] in entry), len(entries)
            )
            config = {**config, top: entries + [{rest[0]: {}}] * (place == len(entries))}
            override = f"{'.'.join([top, str(place), *rest])}={value}"
        elif top in _CHOICES and isinstance(config.get(top), dict) and (not rest or rest[0] not in config[top]):
            # Another choice replaces the file's.
            config = {name: block for name, block in config.items() if name != top}
        config = with_overrides(config, [override])
    return config


def _entries(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [{name: options} for name, options in value.items()]
    return [] if value in (None, "") else value if isinstance(value, list) else [value]


class Required(NamedTuple):
    """A field that must be given. `kind` converts its value."""

    kind: Callable[[Any], Any]


class Nullable(NamedTuple):
    """A field that is null by default. `kind` converts its value."""

    kind: Callable[[Any], Any]


def boolean(value: Any) -> bool:
    return {**dict.fromkeys(("t", "true", "y", "yes"), True), **dict.fromkeys(("f", "false", "n", "no"), False)}[
        str(value).lower()
    ]


def integer(value: Any) -> int:
    if isinstance(value, bool) or float(value) % 1:
        raise ValueError
    return value if isinstance(value, int) else int(float(value))


def number(value: Any) -> float:
    if isinstance(value, bool):
        raise ValueError
    return float(value)


def text(value: Any) -> str:
    if isinstance(value, (dict, list, bool)):
        raise ValueError
    return str(value)


def time(value: Any) -> str:
    if not re.fullmatch(r"(\d+ep)?(\d+ba)?", value := text(value).lower()) or not value:
        raise ValueError
    return value


def one_of(*names: str) -> Callable[[Any], str]:
    def choose(value: Any) -> str:
        return names[names.index(text(value).lower())]

    choose.__name__ = f"one of {listing(names)}"
    return choose


def list_of(kind: Callable[[Any], Any]) -> Callable[[Any], list[Any]]:
    def convert(value: Any) -> list[Any]:
        return [kind(item) for item in (value if isinstance(value, list) else [value])]

    convert.__name__ = f"a list of {kind.__name__}"
    return convert


def anything(value: Any) -> Any:
    return value


_KINDS: dict[type, Callable[[Any], Any]] = {bool: boolean, int: integer, float: number, str: text, dict: dict}


def fields(given: Any, known: Mapping[str, Any], place: str) -> dict[str, Any]:
    """Returns a value for each field of `known`: a Required, a Nullable, a default, or a (kind, default) pair."""
    given = {} if given is None else given
    if not isinstance(given, dict):
        raise DataError(f"{place}: expected its options as a mapping, or {{}}, not {given!r}.")
    prefix = f"{place}." if place else ""
    result, faults = {}, Faults()
    for key in (key for key in given if key not in known):
        faults.add(f"{prefix}{key}: unknown key. {suggest(key, known)}")
    for key, field in known.items():
        with faults.noted():
            result[key] = _value_of(field, given.get(key), prefix + key)
    faults.raise_any()
    return result


def _value_of(field: Any, value: Any, place: str) -> Any:
    is_bare = not isinstance(field, tuple)
    kind, default = (_KINDS[type(field)], field) if is_bare else (field[0], field[1] if len(field) > 1 else None)
    if value is None or (isinstance(field, Nullable) and str(value).lower() in ("", "none")):
        if isinstance(field, Required):
            raise DataError(f"{place} is required. Add it, or pass {place}=... after the file.")
        return default
    try:
        return kind(value)
    except (ValueError, TypeError, KeyError):
        raise DataError(f"{place}: expected {kind.__name__}, not {value!r}.") from None


def choice(given: Any, known: Mapping[str, Mapping[str, Any]], place: str) -> tuple[str, dict[str, Any]]:
    """Reads a mapping whose one key chooses among `known`, and returns that name and its fields."""
    given = {given: {}} if isinstance(given, str) else given
    if not isinstance(given, dict) or len(given) != 1:
        raise DataError(f"{place}: expected exactly one of {listing(known)}, with its options, not {given!r:.80}.")
    [(name, options)] = given.items()
    if name in ("unet", "brats"):
        raise DataError(f"{place}.{name} has no equivalent. Name your own code in a YAML of today's form.")
    if name not in known:
        raise DataError(f"{place}: there is no {name!r}. {suggest(name, known)}")
    return name, fields(options, known[name], f"{place}.{name}")


def choices(given: Any, known: Mapping[str, Mapping[str, Any]], place: str) -> list[tuple[str, dict[str, Any]]]:
    chosen: list[tuple[str, dict[str, Any]]] = []
    faults = Faults()
    for entry in _entries(given):
        with faults.noted():
            name, options = choice(entry, known, place)
            if name in dict(chosen) and (place != "schedulers" or name == "warmup"):
                faults.add(f"{place} has {name} twice. Keep one.")
            chosen.append((name, options))
    faults.raise_any()
    return chosen
