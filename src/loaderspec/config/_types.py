"""Checking a YAML value against a type annotation that is given as text. The annotation is parsed, never run."""

import ast
from types import NoneType
from typing import Any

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
KNOWN_NAMES = {*_ACCEPTED, *_LISTS, *_FORMS}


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
