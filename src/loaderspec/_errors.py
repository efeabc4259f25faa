"""Errors whose message is the whole story, and helpers that word them."""

import difflib
import errno
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module, metadata
from typing import Any

_DISK_REMEDIES = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some space or raise your quota",
    errno.EFBIG: "Raise the limit on a file's size",
    errno.EROFS: "Mount it for writing",
}


class DataError(ValueError):
    """Data, an option or a saved state cannot be used. The message gives the place, the cause and the fix."""


class MissingFileError(DataError, FileNotFoundError):
    """A path leads to no data."""


class WriteError(DataError, OSError):
    """The disk would not take a file."""


def disk_fault(error: BaseException | None) -> OSError | None:
    """The refusal of a write that led to `error`: libraries often raise something else on top of it."""
    while error is not None and not isinstance(error, WriteError):
        if isinstance(error, OSError) and error.errno in _DISK_REMEDIES:
            return error
        error = error.__cause__ or error.__context__
    return None


def cannot_write(path: object, fault: OSError) -> WriteError:
    code = fault.errno or 0
    error = WriteError(f"Cannot write {path}: {os.strerror(code)}. {_DISK_REMEDIES[code]}, or choose another place.")
    error.errno = code
    return error


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Names `path` if the disk refuses a write within the block."""
    try:
        yield
    except Exception as error:
        if (fault := disk_fault(error)) is None:
            raise
        raise cannot_write(path, fault) from error


def suggest(name: object, known: Iterable[object], most: int = 30) -> str:
    """A sentence that offers the nearest of `known`, or else lists them."""
    names = [str(item) for item in known]
    lowered = {item.lower(): item for item in names}
    close = difflib.get_close_matches(str(name).lower(), lowered, n=1)
    if close:
        return f"Did you mean {lowered[close[0]]!r}?"
    return f"Choose from: {listing(names, most)}."


def listing(items: Iterable[object], most: int = 30) -> str:
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return (", ".join(names[:most]) or "(none)") + rest


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise DataError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise DataError(f"{name} cannot be {value!r}. {suggest(value, choices)}")


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        # Metadata first: from the repository root, our `datasets` link imports as an empty package.
        if module == "datasets":
            metadata.version(module)
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs the {module} package ({error}). From the loaderspec folder, run: pip install '.[{extra}]'"
        ) from error
