"""Reading signatures, with their annotations as text, and checking YAML values against those without running them.

A built-in's is read from its source, so that a config is checked without the seconds that importing Composer takes.
"""

import ast
import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, ForwardRef, Literal, NamedTuple, Union, get_args, get_origin

_YAML_TYPES = (bool, int, float, str, list, dict)
# The types of the YAML values that each name accepts.
_ACCEPTED: dict[str, tuple[type, ...]] = {
    "int": (int,),
    "float": (int, float),
    "bool": (bool,),
    **dict.fromkeys(("str", "Path", "PathLike", "Time", "Precision", "Event"), (str,)),
    **dict.fromkeys(("dict", "Dict", "Mapping", "DataloaderSpec"), (dict,)),
    # Its items are text, but YAML reads the name of a class such as 1 as a number.
    "LabelNames": (str, list, NoneType),
}
_LISTS = {"list", "List", "Sequence", "Iterable", "Collection", "tuple", "Tuple", "set", "Set"}
_FORMS = {"Any", "Annotated", "Callable", "Literal", "Optional", "Union", "None", "True", "False"}
_KNOWN_NAMES = {*_ACCEPTED, *_LISTS, *_FORMS}


class Parameter(NamedTuple):
    annotation: str
    required: bool


class Signature(NamedTuple):
    parameters: dict[str, Parameter]
    takes_any: bool


@cache
def _source(module: str) -> tuple[ast.Module, str]:
    """Returns a module's syntax tree, and the package that its relative imports start from."""
    top, *rest = module.split(".")
    spec = find_spec(top)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"{top} is not installed.")
    path = Path(spec.origin).parent.joinpath(*rest)
    if (path / "__init__.py").is_file():
        return ast.parse((path / "__init__.py").read_bytes()), module
    return ast.parse(path.with_suffix(".py").read_bytes()), module.rpartition(".")[0]


def _definition(module: str, name: str) -> tuple[ast.AST | None, str]:
    """Finds a name's function, class or assigned value, and its module, following imports within one library."""
    tree, package = _source(module)
    for node in tree.body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)) and node.name == name:
            return node, module
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return node.value, module
        if isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                if (alias.asname or alias.name) == name and origin.split(".")[0] == module.split(".")[0]:
                    return _definition(origin, alias.name)
    return None, module


def exported_names(module: str) -> list[str]:
    names, _ = _definition(module, "__all__")
    return [] if names is None else ast.literal_eval(names)


def static_fields(module: str, name: str) -> list[str]:
    """Returns the names of a dataclass's fields."""
    members = getattr(_definition(module, name)[0], "body", ())
    return [ast.unparse(member.target) for member in members if isinstance(member, ast.AnnAssign)]


@cache
def static_signature(module: str, name: str) -> Signature:
    node, module = _definition(module, name)
    if isinstance(node, ast.FunctionDef):
        return _from_arguments(node.args, module, skip=0)
    if isinstance(node, ast.ClassDef):
        for member in node.body:
            if isinstance(member, ast.FunctionDef) and member.name == "__init__":
                return _from_arguments(member.args, module, skip=1)
        if bases := [base.id for base in node.bases if isinstance(base, ast.Name)]:
            return static_signature(module, bases[0])
    return Signature({}, False)


def _from_arguments(arguments: ast.arguments, module: str, skip: int) -> Signature:
    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    parameters = {
        argument.arg: Parameter(_static_text(argument.annotation, module), default is None)
        for argument, default in list(zip(positional + arguments.kwonlyargs, defaults))[skip:]
    }
    return Signature(parameters, arguments.kwarg is not None)


def _static_text(annotation: ast.expr | None, module: str) -> str:
    def meaning(name: str) -> str:
        node, home = _definition(module, name)
        return _static_text(node, home) if isinstance(node, ast.expr) else name

    return "Any" if annotation is None else _spelled_out(ast.unparse(annotation), meaning)


def _spelled_out(annotation: str, meaning: Callable[[str], str]) -> str:
    """Replaces each name that `fits` does not know with its `meaning`. Quoted text stays as it is."""

    def replaced(found: re.Match[str]) -> str:
        return meaning(found[1]) if found[1] and found[1].rpartition(".")[2] not in _KNOWN_NAMES else found[0]

    return re.sub(r"""'[^']*'|"[^"]*"|\b([^\W\d][\w.]*)""", replaced, annotation)


def live_signature(function: Callable[..., Any]) -> Signature:
    """Returns the signature of a user's function or class, which has been imported."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:
        return Signature({}, True)
    names = getattr(inspect.getmodule(function), "__dict__", {})
    parameters = {}
    for each in (each for each in found if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)):
        is_source = each.name == "spec" and each.annotation is each.empty
        annotation = "DataloaderSpec" if is_source else _live_text(each.annotation, names)
        parameters[each.name] = Parameter(annotation, each.default is each.empty)
    return Signature(parameters, any(parameter.kind is parameter.VAR_KEYWORD for parameter in found))


def _live_text(hint: Any, names: Mapping[str, Any]) -> str:
    """Writes an annotation as text. `names` are its module's. What cannot be looked up there becomes `Any`."""
    if isinstance(hint, (str, ForwardRef)):
        text = (hint if isinstance(hint, str) else hint.__forward_arg__).strip("'\"")
        # An alias may mention itself.
        return _spelled_out(text, lambda name: _live_text(names.get(name, Any), {**names, name: Any}))
    kind, arguments = get_origin(hint) or hint, get_args(hint)
    if kind is Literal:
        return f"Literal[{', '.join(map(repr, arguments))}]"
    inner = [_live_text(argument, names) for argument in (arguments[:1] if kind is Annotated else arguments)]
    if kind in (Union, UnionType, Annotated):
        return " | ".join(inner)
    if kind in (None, NoneType):
        return "None"
    if isinstance(kind, type) and kind.__name__ in _KNOWN_NAMES:
        return kind.__name__ + (f"[{', '.join(inner)}]" if inner else "")
    # This raises for what is no class, such as a TypeVar, and for a Protocol.
    with suppress(TypeError):
        if kind not in (object, inspect.Parameter.empty):
            related = [each.__name__ for each in _YAML_TYPES if issubclass(kind, each) or issubclass(each, kind)]
            return " | ".join(related) or kind.__name__
    return "Any"


def fits(value: Any, annotation: str) -> bool:
    """Returns whether the annotation allows the value. An unknown name is a class, which YAML cannot give."""
    try:
        return _fits(value, ast.parse(annotation, mode="eval").body)
    except SyntaxError:
        return True


def _fits(value: Any, node: ast.expr) -> bool:
    if isinstance(node, ast.BinOp):
        return _fits(value, node.left) or _fits(value, node.right)
    if isinstance(node, ast.Constant):
        return fits(value, node.value) if isinstance(node.value, str) else value is None
    inner: list[ast.expr] = []
    if isinstance(node, ast.Subscript):
        inner, node = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice], node.value
    name = ast.unparse(node).rpartition(".")[2]
    if name in ("Union", "Optional"):
        return (name == "Optional" and value is None) or any(_fits(value, option) for option in inner)
    if name == "Annotated":
        return _fits(value, inner[0])
    if name == "Literal":
        return repr(value) in map(ast.unparse, inner)
    if name in _LISTS:
        return isinstance(value, list) and (len(inner) != 1 or all(_fits(item, inner[0]) for item in value))
    if name == "Callable":
        return isinstance(value, dict) or (isinstance(value, str) and ":" in value)
    return name == "Any" or type(value) in _ACCEPTED.get(name, ())
