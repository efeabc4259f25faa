"""Reading a checkpoint without running code: it may name only classes that are known to hold plain data."""

import ast
import enum
import os
import pickle
import re
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from composer import algorithms
from torch._weights_only_unpickler import _get_allowed_globals

from loaderspec._composer import checking_algorithms
from loaderspec._errors import DataError

_VARIABLE = "LOADERSPEC_SAFE_CLASSES"
_SAFE = re.compile(
    r"""(builtins|__builtin__)\.(set|frozenset|range|xrange|slice|complex|bytes|bytearray|list|dict|tuple|int|long|float|str|unicode|bool)
    |collections\.(OrderedDict|Counter|defaultdict|deque)
    |datetime\.(date|time|datetime|timedelta|timezone) |decimal\.Decimal |fractions\.Fraction |uuid\.UUID
    |pathlib(\._local)?\.(Pure)?(Posix)?Path
    |numpy\.(ndarray|dtype) |numpy\._?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer)
    |torch\.torch_version\.TorchVersion
    |torch\.distributed\.checkpoint\.(metadata\.\w*(Metadata|MetadataIndex|Meta|Properties|ENCODING)|filesystem\._StorageInfo)
    |composer\.core\.time\.(Time|Timestamp)""",
    re.VERBOSE,
)
# Their enumerations are safe too.
_KNOWN_PACKAGES = ("composer", "peft", "torch", "transformers")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        if "." not in name and (_SAFE.fullmatch(full_name) or full_name in _get_allowed_globals()):
            return super().find_class(module, name)
        if full_name in _allowed_by_user():
            return super().find_class(module, name)
        if module.partition(".")[0] in _KNOWN_PACKAGES and "__main__" not in module:
            found = super().find_class(module, name)
            if isinstance(found, enum.EnumType):
                return found
        raise DataError(
            f"The checkpoint names {full_name}, which is not known to be safe: loading it could run any code. If you "
            f"trust the checkpoint, set {_VARIABLE}={full_name}, with commas between several, or pass the class to "
            "torch.serialization.add_safe_globals."
        )


def _allowed_by_user() -> set[str]:
    added = torch.serialization.get_safe_globals()
    names = {item[1] if isinstance(item, tuple) else f"{item.__module__}.{item.__qualname__}" for item in added}
    return names | {name.strip() for name in os.environ.get(_VARIABLE, "").split(",")}


def _unpickled(file: Any, **options: Any) -> Any:
    return _Unpickler(file, **options).load()


_PICKLE = SimpleNamespace(__name__="safe", Unpickler=_Unpickler, load=_unpickled)


@contextmanager
def running_no_code() -> Iterator[None]:
    """Within it, torch and Composer read checkpoints as data, and unpack archives only into their own folder."""
    with (
        patch.object(torch, "load", partial(_load, torch.load)),
        # Newer releases of torch have no such function, and refuse a program themselves.
        patch.object(torch.jit, "load", _refuse_program, create=True),
        patch("torch.distributed.checkpoint.filesystem.pickle", _PICKLE),
        patch.object(tarfile.TarFile, "extraction_filter", staticmethod(tarfile.data_filter)),
        checking_algorithms(_check_algorithms),
    ):
        try:
            yield
        except tarfile.FilterError as error:
            raise DataError(f"The checkpoint is not safe to unpack: {error}. Name another.") from error


def _load(load: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    as_data = {} if options.get("weights_only") else {"weights_only": False, "pickle_module": _PICKLE}
    return load(*arguments, **options | as_data)


def _refuse_program(*_: Any, **__: Any) -> None:
    raise DataError("The file is a TorchScript program, and not a checkpoint. Name another.")


def _check_algorithms(saved: Any) -> None:
    """Refuses an algorithm whose saved text is code, since Composer makes it again by evaluating that text."""
    for name, state in saved if isinstance(saved, list) else ():
        kind = getattr(algorithms, name, None)
        if kind is not None and kind.required_on_load() and not _is_a_plain_call(state.get("repr", f"{name}()"), name):
            raise DataError(
                f"The checkpoint describes its algorithm {name} as {state['repr']!r:.200}, which is code and is not "
                "run. Give the Trainer that algorithm, and name it in load_exclude_algorithms."
            )


def _is_a_plain_call(text: Any, name: str) -> bool:
    """Returns whether the text only calls `name` with constants, or is no Python at all, which is harmless."""
    try:
        call = ast.parse(f"{text}", mode="eval").body
    except SyntaxError:
        return type(text) is str and text.startswith(f"{name}(")
    if type(text) is not str or not isinstance(call, ast.Call) or getattr(call.func, "id", None) != name:
        return False
    # Composer writes an event as Event.INIT, which only looks up names.
    allowed = ast.Constant, ast.Tuple, ast.List, ast.UnaryOp, ast.USub, ast.Load, ast.keyword, ast.Name, ast.Attribute
    nodes = [node for argument in (*call.args, *call.keywords) for node in ast.walk(argument)]
    return all(isinstance(node, allowed) and getattr(node, "attr", "INIT").isupper() for node in nodes)
