"""The cache's folder: where it is, what in it is derived data, and waiting for others who write to it."""

import os
import re
from contextlib import AbstractContextManager
from pathlib import Path

import platformdirs

from loaderspec._progress import saying_if_slow

DERIVED_ENTRY = re.compile(r"[a-z]+-[0-9a-f]{16}(\.unfinished)?")


def cache_root() -> Path:
    return (
        Path(os.environ.get("LOADERSPEC_CACHE") or platformdirs.user_cache_path("loaderspec")).expanduser().absolute()
    )


def is_derived(path: Path) -> bool:
    return any(DERIVED_ENTRY.fullmatch(folder.name) and folder.parent == cache_root() for folder in path.parents)


def waiting_for_a_writer() -> AbstractContextManager[None]:
    """A process that is killed gives up its locks, but one that is suspended keeps them."""
    return saying_if_slow(
        f"Waiting for a file that is being written to the cache {cache_root()}. If a suspended process is writing it, "
        "continue or end that process."
    )
