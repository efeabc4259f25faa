"""Our errors, whose messages need no traceback, and the helpers that word them."""

import difflib
import errno
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module, metadata
from typing import Any

from loaderspec._secrets import shown

_DISK_REMEDIES = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some space or raise your quota",
    errno.EFBIG: "Raise the limit on a file's size",
    errno.EROFS: "Mount it for writing",
}
_TOO_MANY_FILES = "Too many files are open. Raise the limit with `ulimit -n`, or keep fewer files and batches open"
# Remedies by the text of the system's error, since many libraries pass on that text without its number.
_SHORTAGES = {
    os.strerror(errno.EMFILE): _TOO_MANY_FILES,
    "received 0 items of ancdata": _TOO_MANY_FILES,
    os.strerror(errno.ENOMEM): "The machine is out of memory, or of mappings (vm.max_map_count). Raise that limit, "
    "or use fewer workers or smaller batches",
    os.strerror(errno.ENOSPC): "A disk, or the shared memory in /dev/shm, is full. Free some space",
    os.strerror(errno.EDQUOT): "A disk quota is used up. Free some space",
}


class DataError(ValueError):
    """Data, an option or a saved state cannot be used. The message gives the place, the cause and the fix."""

    def __str__(self) -> str:
        return shown(super().__str__())

    def __reduce__(self) -> str | tuple[Any, ...]:
        # Without one of our own, the pickling that Dask installs fails on the subclasses that are also an OSError.
        return super().__reduce__()


class DataWarning(UserWarning):
    """A warning of something harmless, or that cannot be known to be wrong. What is known raises a `DataError`."""


class MissingFileError(DataError, FileNotFoundError):
    """A path leads to no data."""


class NoHeldOutSplitError(DataError):
    """A dataset is asked for a held-out split of its own, and has none."""


class UsedFolderError(DataError, FileExistsError):
    """A run would replace the checkpoints of an earlier one."""


class WriteError(DataError, OSError):
    """The disk would not take a file."""


class NotTheRowsFaultError(DataError):
    """A read failed for a cause that another row would not cure, so `max_bad_rows` does not apply."""


class ChangedFileError(NotTheRowsFaultError):
    """A file is no longer what it was when its dataset was made."""


class ShortageError(NotTheRowsFaultError, OSError):
    """The machine has run out of something."""


class RemoteError(NotTheRowsFaultError):
    """An object store refuses, or cannot be reached."""


class MissingShardError(MissingFileError, NotTheRowsFaultError):
    """A file of many rows is not there."""


class FunctionError(DataError):
    """A user's function failed on a row that had been read."""


def replaced_in_use(file: object) -> ChangedFileError:
    return ChangedFileError(
        f"{file} was replaced or changed while it was in use. If it holds the same bytes, run again. If not, put "
        "the old ones back or start a new run: a resume only samples large files, and may miss the change."
    )


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error, and then each error that it was raised from or during."""
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def shortage(error: BaseException) -> str | None:
    """If the error says that the machine ran out of something, returns what that is and the remedy."""
    for cause in causes_of(error):
        if isinstance(cause, MemoryError):
            return _SHORTAGES[os.strerror(errno.ENOMEM)]
        for words, remedy in _SHORTAGES.items():
            if isinstance(cause, (OSError, RuntimeError)) and words in str(cause):
                return remedy
    return None


@contextmanager
def calling(function: str) -> Iterator[None]:
    """Raises any error within the block as a `FunctionError` that names the user's `function`."""
    try:
        yield
    except Exception as error:
        raise FunctionError(f"{function} raised {type(error).__name__}: {error}") from error


def disk_fault(error: BaseException | None) -> OSError | None:
    """Returns the disk's refusal of a write that led to `error`, if any. Libraries often wrap it in another."""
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
    """Raises a `WriteError` that names `path`, if the disk refuses a write within the block."""
    try:
        yield
    except Exception as error:
        if (fault := disk_fault(error)) is None:
            raise
        raise cannot_write(path, fault) from error


def suggest(name: object, known: Iterable[object], most: int = 30) -> str:
    """Returns a sentence that offers the one of `known` that is nearest to `name`, or else lists them."""
    names = [str(item) for item in known]
    lowered = {item.lower(): item for item in names}
    close = difflib.get_close_matches(str(name).lower(), lowered, n=1)
    if close:
        return f"Did you mean {lowered[close[0]]!r}?"
    return f"Choose from: {listing(names, most)}."


def listing(items: Iterable[object], most: int = 30) -> str:
    """Joins the first `most` items with commas, and says how many more there are."""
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


def warn(message: str) -> None:
    """Issues a `DataWarning`. Every warning of this package comes through here."""
    warnings.warn(shown(message), DataWarning, stacklevel=2)


def refuse_idle_options(reason: str, **is_given: object) -> None:
    """Refuses the first of these options that is given, since it would be ignored. `reason` completes the message."""
    for name in filter(is_given.get, is_given):
        raise DataError(f"{name} does nothing {reason}. Leave it out.")


def import_extra(module: str, extra: str) -> Any:
    """Imports an optional dependency, or says which extra installs it."""
    try:
        # From the repository's root, our `datasets` link would import as an empty package, so ask the metadata.
        if module == "datasets":
            metadata.version(module)
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs the {module} package ({error}). From the loaderspec folder, run: pip install '.[{extra}]'"
        ) from error
