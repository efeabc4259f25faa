"""Reads Merlin's schema files, which give a table's columns, their tags and their fixed shapes."""

import codecs
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from loaderspec._errors import DataError, warn
from loaderspec._storage import File, Folder, read_json, read_pieces

_TOKEN = re.compile(r"""#[^\n]*|("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[{}]|[^\s{}:,;"'#\[\]]+)""")
_DEEPEST_NESTING = 32


class Described(NamedTuple):
    tags: frozenset[str]
    # A list's shape in one row, if that is fixed.
    shape: tuple[int, ...] | None
    cardinality: int | None


def find_schema(folder: Folder, root: Folder, columns: Collection[str]) -> dict[str, Described]:
    """Reads a schema in `folder` or its parent. One above `root`, the user's path, counts only if it fits `columns`."""
    for name in ".merlin/schema.json", "schema.pbtxt":
        for holder in folder, folder.parent:
            if not (file := holder.file(name)).exists():
                continue
            described = _read_schema(file)
            if holder.parts_below(root) is not None:
                return described
            if all(name in columns or "target" in found.tags for name, found in described.items()):
                warn(
                    f"{file}, which is above the given path, sets the columns, labels and shapes of {root}. To "
                    "confirm, copy it there."
                )
                return described
    return {}


def _read_schema(file: File) -> dict[str, Described]:
    try:
        if file.suffix == ".json":
            features = read_json(file)["feature"]
        else:
            tokens = (token for token in _TOKEN.findall("".join(read_pieces(file))) if token)
            features = [_as_json(feature) for feature in _message(tokens, 0)["feature"]]
        return {feature["name"]: _describe(feature) for feature in features}
    except DataError:
        raise
    except Exception as error:
        raise DataError(
            f"{file} is not a Merlin schema ({type(error).__name__}: {error}). Mend or remove it."
        ) from error


def _message(tokens: Iterator[str], depth: int) -> dict[str, list[Any]]:
    """Parses protobuf's text format, with every field as a list. Its own parser would need TensorFlow Metadata."""
    if depth > _DEEPEST_NESTING:
        raise ValueError("nested too deeply")
    fields: dict[str, list[Any]] = {}
    for name in tokens:
        if name == "}":
            return fields
        value = next(tokens)
        fields.setdefault(name, []).append(_message(tokens, depth + 1) if value == "{" else _unquoted(value))
    if depth:
        raise ValueError("a brace is not closed")
    return fields


def _unquoted(token: str) -> bytes:
    return codecs.escape_decode(token[1:-1].encode())[0] if token[0] in "\"'" else token.encode()  # type: ignore[return-value]


def _as_json(feature: dict[str, list[Any]]) -> dict[str, Any]:
    from google.protobuf import json_format, struct_pb2

    annotation, domain, count = (feature.get(key, [{}])[0] for key in ("annotation", "int_domain", "value_count"))
    extra = [struct_pb2.Struct.FromString(item.get("value", [b""])[0]) for item in annotation.get("extra_metadata", [])]
    return {
        "name": feature["name"][0].decode(),
        "annotation": {
            "tag": [tag.decode() for tag in annotation.get("tag", [])],
            "extraMetadata": list(map(json_format.MessageToDict, extra)),
        },
        "intDomain": {"max": domain.get("max", [0])[0], "isCategorical": domain.get("is_categorical") == [b"true"]},
        "valueCount": {key: value[0] for key, value in count.items()},
    }


def _describe(feature: dict[str, Any]) -> Described:
    annotation, domain, count = (feature.get(key) or {} for key in ("annotation", "intDomain", "valueCount"))
    tags = {tag.lower().removeprefix("tags.") for tag in annotation.get("tag", [])}
    tags |= {"categorical"} if domain.get("isCategorical") else set()
    dims = (annotation.get("extraMetadata") or [{}])[0].get("_dims")
    ranges = [[count.get("min", 0), count.get("max", 0)]] if not dims else dims[1:]
    ranges = [axis if isinstance(axis, list) else [axis, axis] for axis in ranges]
    is_fixed = ranges and all(high is not None and int(low or 0) == int(high) > 0 for low, high in ranges)
    cardinality = int(domain["max"]) + 1 if "categorical" in tags and int(domain.get("max", 0)) else None
    return Described(frozenset(tags), tuple(int(high) for _, high in ranges) if is_fixed else None, cardinality)
