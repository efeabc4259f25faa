"""Reading and writing YAML files as plain values, within limits on size, and without evaluating anything."""

import operator
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from loaderspec._errors import DataError, MissingFileError, listing, suggest
from loaderspec._secrets import note_secret, note_secrets_in, without_secrets
from loaderspec._storage import File, read_pieces
from loaderspec.config._faults import Faults

RECIPES = Path(__file__).parent.parent / "yamls"
# What a run's config is called in its `save_folder`.
CONFIG_NAME = "config.yaml"
_LARGEST_FILE = 4 << 20
_DEEPEST_NESTING = 32
_MOST_NODES = 100_000
_REFERENCE = re.compile(r"(?<!\\)\$\{([^}]*)\}?")
_FROM_ENVIRONMENT = re.compile(r"(?<!\\)\$\{oc\.env:\w+(?:\s*,[^${}]*)?\}")
# This maps each value that a config has taken from the environment to the text with `${oc.env:NAME}` that gave it.
_as_written: dict[Any, str] = {}


def leaves(node: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yields each value that is neither a mapping nor a list, with the keys that lead to it."""
    if not isinstance(node, (dict, list)):
        yield path, node
        return
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield from leaves(value, (*path, key))


def _map_texts(function: Callable[[str], str], node: Any) -> Any:
    """Returns a copy of a config in which `function` has been applied to every string value."""
    if isinstance(node, dict):
        return {key: _map_texts(function, value) for key, value in node.items()}
    if isinstance(node, (list, tuple)):
        return [_map_texts(function, value) for value in node]
    return function(node) if isinstance(node, str) else node


def find_yaml(name: str) -> Path:
    """Returns the path of a file, or of the shipped recipe that has this name."""
    if "://" in name:
        raise DataError(f"{name} is not on a disk. Download the YAML first.")
    for path in Path(name).expanduser(), RECIPES / f"{name}.yaml":
        if path.is_file():
            return path
    recipes = listing(sorted(path.stem for path in RECIPES.glob("*.yaml")))
    raise MissingFileError(f"{name}: no such file. Give a YAML file's path, or one of the recipes: {recipes}.")


def read_yaml(path: Path) -> dict[str, Any]:
    """Returns the file's mapping, with each `${...}` left as it stands."""
    text = ""
    for piece in read_pieces(File(path)):
        text += piece
        if len(text) > _LARGEST_FILE:
            raise DataError(f"{path} is larger than {_LARGEST_FILE >> 20} MiB. Is it the right file?")
    try:
        _check_syntax(text, str(path))
        return OmegaConf.to_container(OmegaConf.create(text, max_yaml_expanded_nodes=_MOST_NODES))  # type: ignore[return-value]
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        hint = " Indent with spaces, not tabs." if "\\t" in cause else ""
        raise DataError(f"{path}{f', line {mark.line + 1}' if mark else ''}: {cause.rstrip('.')}.{hint}") from None


def _check_syntax(text: str, place: str, root: Any = yaml.MappingStartEvent) -> None:
    """Refuses deep nesting, Python tags, ambiguous numbers, and a document that does not begin with `root`."""
    depth, is_empty = 0, True
    for event in yaml.parse(text, yaml.SafeLoader):
        if not isinstance(event, (yaml.NodeEvent, yaml.CollectionEndEvent)):
            continue
        where = f"{place}, line {event.start_mark.line + 1}" if event.start_mark else place
        if is_empty and not isinstance(event, root):
            raise DataError(f"{where}: expected `key: value` lines. Is it the right file?")
        is_empty = False
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _DEEPEST_NESTING:
            raise DataError(f"{where}: nested more than {_DEEPEST_NESTING} deep. Flatten it.")
        if "python/" in (getattr(event, "tag", None) or ""):
            raise DataError(f"{where}: Python tags are never run. Name code as package.module:function.")
        is_bare = isinstance(event, yaml.ScalarEvent) and not event.style
        if is_bare and re.fullmatch(r"[-+]?(0[0-7_]+|\d+(:[0-5]?\d)+)", value := getattr(event, "value", "")):
            raise DataError(f"{where}: YAML reads {value} in base 8 or 60. Write it in decimal, or quote it as text.")
    if is_empty and root is yaml.MappingStartEvent:
        raise DataError(f"{place} is empty. `loaderspec train quickstart` runs an example.")


def with_overrides(config: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    merged = OmegaConf.create(config)
    for override in overrides:
        key, equals, value = override.partition("=")
        if not key or not equals or key.startswith("-"):
            raise DataError(f"The override {override!r} is not of the form key.path=value.")
        try:
            _check_syntax(value, f"The override of {key}", root=yaml.NodeEvent)
            merged.merge_with_dotlist([override])
        except (yaml.YAMLError, OmegaConfBaseException, ValueError, TypeError) as error:
            cause = getattr(error, "problem", None) or str(error).splitlines()[0]
            raise DataError(f"The override of {key} cannot be applied: {cause}") from None
    result: Any = OmegaConf.to_container(merged)
    _refuse_idle_variables(result, [override.partition("=")[0] for override in overrides])
    return result


def _refuse_idle_variables(config: dict[str, Any], keys: Sequence[str]) -> None:
    """Refuses a misspelt variable, or any given to a saved config.yaml, whose references are already filled in."""
    used = references_in(config)
    for key in keys:
        path = key.split(".")
        if path[0] == "variables" and not any(all(map(operator.eq, path, reference)) for reference in used):
            known = sorted({".".join(map(str, reference)) for reference in used})
            hint = suggest(key, known) if known else "Override its place, such as eval_loader.dataset.path."
            raise DataError(f"{key} does nothing, as no ${{{key}}} is in the file. {hint}")


def references_in(config: dict[str, Any]) -> set[tuple[Any, ...]]:
    """Returns the keys that lead to each value which a `${...}` names."""
    return {found for path, value in leaves(config) for found in _parts(value, path)}


def resolved(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config with every `${...}` filled in, and notes its secrets so that they are never shown."""
    sizes: dict[tuple[Any, ...], int] = {}
    try:
        _expanded_size(config, (), sizes, 0)
        _check_nothing_is_missing(config)
        found = _filled_in(config)
        if any(_FROM_ENVIRONMENT.search(value) for _, value in leaves(config) if isinstance(value, str)):
            _note_environment(config, found)
        note_secrets_in(found)
        return found
    except OmegaConfBaseException as error:
        raise DataError(f"{error.full_key}: {str(error).splitlines()[0]}. Check the ${{...}} reference.") from None


def _filled_in(config: dict[str, Any]) -> dict[str, Any]:
    return OmegaConf.to_container(OmegaConf.create(config), resolve=True, throw_on_missing=True)  # type: ignore[return-value]


def _note_environment(config: dict[str, Any], found: dict[str, Any]) -> None:
    """Notes how the values that come from the environment were written, and hides them as secrets."""
    escaped = _map_texts(lambda text: _FROM_ENVIRONMENT.sub(r"\\\g<0>", text), config)
    for (_, value), (_, written) in zip(leaves(found), leaves(_filled_in(escaped))):
        if isinstance(written, str) and value != written:
            _as_written[value] = written
    # The names of runs and folders are no secrets, and error messages need them.
    places = str([found.get(key) for key in ("run_name", "save_folder", "load_path")])
    for name in re.findall(r"oc\.env:(\w+)", str(config)):
        value = os.environ.get(name, "")
        if not (value in places or os.path.exists(value)):
            note_secret(value, f"${{oc.env:{name}}}")


def as_recorded(config: Any) -> Any:
    """Returns a copy to save, with `${oc.env:NAME}` for values from the environment and `???` for other secrets."""

    def written(text: str) -> str:
        return _Reference(_as_written[text]) if text in _as_written else text

    def left_out(value: Any) -> Any:
        is_safe = isinstance(value, _Reference) and without_secrets(rest := _FROM_ENVIRONMENT.sub("", value)) == rest
        return value if is_safe and not re.search(r"\$\{oc\.env:\w+\s*,", value) else MISSING

    return without_secrets(_map_texts(written, config), left_out)


class _Reference(str):
    """Text whose `${oc.env:NAME}` is saved as a reference, where any other `${` is escaped."""


def read_recorded(path: Path) -> dict[str, Any]:
    """Reads a saved config back as `as_recorded` gave it, without looking up any reference."""
    return _map_texts(lambda text: re.sub(r"(\\*)\1\\\$\{", r"\1${", text), read_yaml(path))


def _check_nothing_is_missing(config: dict[str, Any]) -> None:
    faults = Faults()
    for path, value in leaves(config):
        if value == MISSING:
            key = ".".join(map(str, path))
            faults.add(f"{key} has no value. Give it one: {key}=...")
    faults.raise_any()


def _expanded_size(config: Any, path: tuple[Any, ...], sizes: dict[tuple[Any, ...], int], depth: int) -> int:
    """Returns the size at `path` with references filled in. Refuses resolvers, cycles and huge expansions."""
    if path in sizes:
        return sizes[path]
    name = ".".join(map(str, path))
    if depth > 4 * _DEEPEST_NESTING:
        raise DataError(f"{name}: its ${{...}} references lead back to it. Break the cycle.")
    node = config
    for at, key in enumerate(path):
        if isinstance(node, str):
            return _expanded_size(config, path[:at], sizes, depth + 1)
        entries = dict(enumerate(node)) if isinstance(node, list) else node if isinstance(node, dict) else {}
        node = entries.get(key, entries.get(int(key)) if str(key).isdigit() else None)
    size = len(node) if isinstance(node, str) else 1
    size += sum(_expanded_size(config, part, sizes, depth + 1) for part in _parts(node, path))
    if size > _LARGEST_FILE:
        raise DataError(f"{name or 'The file'} expands past {_LARGEST_FILE >> 20} MiB. Use fewer ${{...}} references.")
    sizes[path] = size
    return size


def _parts(node: Any, path: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """Yields the paths that a node is made of: a container's items, or what a string's references name."""
    if isinstance(node, (dict, list)):
        yield from ((*path, key) for key in (node if isinstance(node, dict) else range(len(node))))
    for reference in _REFERENCE.findall(_FROM_ENVIRONMENT.sub("", node)) if isinstance(node, str) else ():
        if ":" in reference or "$" in reference:
            raise DataError(
                f"{'.'.join(map(str, path))}: ${{{reference}}} is neither a plain reference nor ${{oc.env:NAME}}, and "
                "nothing is run. Use an override."
            )
        dots = len(reference.strip()) - len(reference.strip().lstrip("."))
        yield (*(path[:-dots] if dots else ()), *re.findall(r"[^.\[\]\s]+", reference))


def to_yaml(config: Any) -> str:
    """Returns YAML that reads back as `config`. A `${` within a value is escaped, and so stays text."""

    def escaped(text: str) -> str:
        return str(text) if isinstance(text, _Reference) else re.sub(r"(\\*)\$\{", r"\1\1\\${", text)

    return OmegaConf.to_yaml(OmegaConf.create(_map_texts(escaped, config)))
