"""The cache's folder: where it is, who may read it, and what in it is prepared data."""

import os
import re
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from loaderspec._errors import DataError

DERIVED_ENTRY = re.compile(r"[a-z]+-[0-9a-f]{16}(\.unfinished|\.tasks)?")
# Removing a file there breaks another machine's mapping of it, and locks may not reach other machines.
_SHARED_FILE_SYSTEMS = re.compile(r"nfs4?|lustre|gpfs|cifs|smb3|ceph|beegfs|wekafs|panfs|afs|9p|fuse\..*")


def cache_root() -> Path:
    if given := os.environ.get("LOADERSPEC_CACHE"):
        return Path(given).expanduser().absolute()
    return _on_this_machine(platformdirs.user_cache_path("loaderspec"))


@cache
def _on_this_machine(usual: Path) -> Path:
    """Returns the usual folder, or a temporary one if other machines share the usual one."""
    mounts = [line.split()[1:3] for line in Path("/proc/self/mounts").read_text().splitlines()]
    above = {place: kind for place, kind in mounts if usual.resolve().is_relative_to(place.replace("\\040", " "))}
    if not _SHARED_FILE_SYSTEMS.fullmatch(above.get(max(above, key=len, default=""), "")):
        return usual
    local = Path(tempfile.gettempdir(), f"loaderspec-cache-{os.getuid()}")
    local.mkdir(0o700, exist_ok=True)
    if local.lstat().st_uid != os.getuid():
        raise DataError(
            f"The home folder is shared, and {local} is someone else's. Point LOADERSPEC_CACHE at a local disk."
        )
    return local


def make_root() -> None:
    """Makes the cache's folder. One that the user has named, and that already exists, keeps its permissions."""
    cache_root().mkdir(0o700, parents=True, exist_ok=True)
    if not os.environ.get("LOADERSPEC_CACHE"):
        _close_to_others(cache_root())


def make_private(folder: str | Path) -> None:
    """Makes a folder of the cache, for its owner alone: it holds copies of files that others may not read."""
    if not os.path.isdir(folder):
        make_root()
        os.makedirs(folder, 0o700, exist_ok=True)
    _close_to_others(folder)


def _close_to_others(folder: str | Path) -> None:
    with suppress(OSError):
        if (mode := os.stat(folder).st_mode) & 0o077:
            os.chmod(folder, mode & 0o700)


def is_derived(path: Path) -> bool:
    return any(DERIVED_ENTRY.fullmatch(folder.name) and folder.parent == cache_root() for folder in path.parents)
