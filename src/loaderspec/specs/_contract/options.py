"""Recording a spec's options, so that a resume with other options is refused."""

import inspect
import math
import os
import re
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any, ParamSpec

import numpy as np

from loaderspec.specs._batch import ARRAYS
from loaderspec.specs._contract.dataset import Dataset
from loaderspec.specs._contract.fingerprint import digest, spread
from loaderspec.specs._contract.spec import DataloaderSpec

_Arguments = ParamSpec("_Arguments")
_MakeSpec = Callable[_Arguments, DataloaderSpec]

# The fingerprint already has the content of what the rows come from, and the order's name has how they are batched.
_NEVER_COMPARED = ("path", "spec", "specs", "shuffle", "drop_last", "bucket", "max_tokens", "collate_fn")
# This decides whether the data is refused, and not which rows it has.
_BOUNDS = ("max_ragged_rows",)
# What a split or an evaluation may have to change.
_SET_FOR_HELD_OUT_DATA = {"augment", "src_vocab", "tgt_vocab", "label_names", "categories", "statistics", "units"}


def compared_on_resume(*, but: tuple[str, ...] = ()) -> Callable[[_MakeSpec[_Arguments]], _MakeSpec[_Arguments]]:
    """Puts every argument of a `spec` function into its dataset's `options`, so that a new one cannot be forgotten.

    `but` names those that shape no row, or that the fingerprint already has. Where a default stands for a value that
    is worked out later, the dataset sets that value in `options` itself.
    """

    def decorate(make: _MakeSpec[_Arguments]) -> _MakeSpec[_Arguments]:
        signature = inspect.signature(make)

        @wraps(make)
        def make_and_record(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> DataloaderSpec:
            spec = make(*arguments, **keywords)
            given = signature.bind(*arguments, **keywords)
            given.apply_defaults()
            left_out = _NEVER_COMPARED + _BOUNDS + but
            options = {name: value for name, value in given.arguments.items() if name not in left_out}
            if "encoding" in options:
                options["encoding"] = re.sub(r"[-_]", "", str(options["encoding"]).lower())
            spec.dataset.options = describe({**options, **spec.dataset.options})
            if isinstance(spec.dataset, Dataset) and given.arguments.keys() & _SET_FOR_HELD_OUT_DATA:
                spec.dataset.remake = partial(make_and_record, **given.arguments)
            return spec

        return make_and_record

    return decorate


def describe(value: Any) -> Any:
    """Returns a small JSON-safe stand-in for an option, which is the same in every process and on every machine."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, Mapping):
        return {str(key): describe(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, range)):
        return [describe(item) for item in value]
    if isinstance(value, ARRAYS):
        return digest(spread(value) if value.ndim else value)
    return "a path" if isinstance(value, os.PathLike) else _describe_code(value)


def _describe_code(code: Any) -> Any:
    """Describes a function or a transform by name and settings. Other objects' attributes may change with use."""
    if isinstance(code, partial):
        given = [*enumerate(code.args), *code.keywords.items()]
        numbers = {key: item for key, item in given if isinstance(item, (int, float))}
        return [describe(code.func), describe(numbers)]
    if inspect.isfunction(code) and code.__name__ == "<lambda>":
        constants = [item for item in code.__code__.co_consts if isinstance(item, (int, float, str))]
        return ["lambda", *code.__code__.co_names, *describe(constants)]
    kind = type(code)
    if kind.__module__.startswith("torchvision."):
        # The repr of one that holds others has theirs in it, and a user's may differ from process to process.
        inner = getattr(code, "transforms", None)
        return re.sub(r" at 0x\w+", "", repr(code)) if inner is None else [kind.__name__, describe(list(inner))]
    return getattr(code, "__name__", kind.__name__)
