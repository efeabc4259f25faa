"""Whether a YAML value fits a type annotation, given as text. The annotation is parsed, never run."""

import ast
from typing import Any

_SCALARS: dict[str, tuple[type, ...]] = {
    "int": (int,),
    "float": (int, float),
    "bool": (bool,),
    "str": (str,),
    "Path": (str,),
    "PathLike": (str,),
    "Time": (str,),
    "Tensor": (),
    "TextIO": (),
    "Device": (),
    "Precision": (str,),
    "Paths": (str, list),
}
_LISTS = {"list", "List", "Sequence", "Iterable", "tuple", "Tuple"}
_MAPPINGS = {"dict", "Dict", "Mapping"}


def fits(value: Any, annotation: str) -> bool:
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
    if name == "Literal":
        return any(isinstance(option, ast.Constant) and option.value == value for option in inner)
    if name in _SCALARS:
        return type(value) in _SCALARS[name]
    if name in _LISTS:
        return isinstance(value, list) and (len(inner) != 1 or all(_fits(item, inner[0]) for item in value))
    if name in _MAPPINGS:
        return isinstance(value, dict)
    if name == "Callable":
        return isinstance(value, dict) or (isinstance(value, str) and ":" in value)
    return True
