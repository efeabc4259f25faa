"""Signatures read from source, so that a config is checked without the seconds that importing Composer takes."""

import ast
import inspect
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any, NamedTuple


class Parameter(NamedTuple):
    annotation: str
    required: bool


class Signature(NamedTuple):
    parameters: dict[str, Parameter]
    takes_any: bool


@cache
def _source(module: str) -> tuple[ast.Module, str]:
    """A module's syntax tree and its package."""
    top, *rest = module.split(".")
    spec = find_spec(top)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"{top} is not installed.")
    path = Path(spec.origin).parent.joinpath(*rest)
    if (path / "__init__.py").is_file():
        return ast.parse((path / "__init__.py").read_bytes()), module
    return ast.parse(path.with_suffix(".py").read_bytes()), module.rpartition(".")[0]


def exported_names(module: str) -> list[str]:
    for node in _source(module)[0].body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return ast.literal_eval(node.value)
    return []


def static_signature(module: str, name: str) -> Signature:
    tree, package = _source(module)
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name == name:
            return _from_arguments(node.args, skip=0)
        if isinstance(node, ast.ClassDef) and node.name == name:
            for member in node.body:
                if isinstance(member, ast.FunctionDef) and member.name == "__init__":
                    return _from_arguments(member.args, skip=1)
            bases = [base.id for base in node.bases if isinstance(base, ast.Name)]
            return static_signature(module, bases[0]) if bases else Signature({}, False)
        if isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                if (alias.asname or alias.name) == name and origin.split(".")[0] == module.split(".")[0]:
                    return static_signature(origin, alias.name)
    return Signature({}, False)


def _from_arguments(arguments: ast.arguments, skip: int) -> Signature:
    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    parameters = {
        argument.arg: Parameter(ast.unparse(argument.annotation) if argument.annotation else "Any", default is None)
        for argument, default in list(zip(positional + arguments.kwonlyargs, defaults))[skip:]
    }
    return Signature(parameters, arguments.kwarg is not None)


def live_signature(function: Callable[..., Any]) -> Signature:
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:
        return Signature({}, True)
    parameters = {
        parameter.name: Parameter(_annotation_text(parameter.annotation), parameter.default is parameter.empty)
        for parameter in found
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }
    return Signature(parameters, any(parameter.kind is parameter.VAR_KEYWORD for parameter in found))


def _annotation_text(annotation: Any) -> str:
    if annotation is inspect.Parameter.empty:
        return "Any"
    return annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
