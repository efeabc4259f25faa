"""Finding the newest whole checkpoint in a folder."""

import glob
import os
import re
import tarfile
import warnings
import zipfile
import zlib
from pathlib import Path

from loaderspec._errors import DataError, listing

_PLACEHOLDER = re.compile(r"\{(\w+)[^}]*\}")
# The counts that never go down in a run, then the ones that order checkpoints within an epoch.
_CLOCKS = ("batch", "sample", "token", "iteration", "epoch", "batch_in_epoch", "sample_in_epoch", "token_in_epoch")


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def point_link(link: Path, target: Path) -> None:
    if link.absolute() == target.absolute():
        return
    link.parent.mkdir(parents=True, exist_ok=True)
    unfinished = link.with_name(f".{link.name}.unfinished")
    unfinished.unlink(missing_ok=True)
    unfinished.symlink_to(os.path.relpath(target, link.parent))
    unfinished.replace(link)


def is_whole(path: Path) -> bool:
    try:
        if path.is_dir():
            return (path / ".metadata").is_file()
        if re.search(r"\.(tar|tgz)(\.\w+)?$", path.name):
            with tarfile.open(path) as archive:
                return bool(archive.getmembers())
        if re.search(r"\.pt\.\w+$", path.name):
            # Compressed by an outside program, which the load itself runs.
            return path.stat().st_size > 0
        with zipfile.ZipFile(path) as archive:
            has_checksums = any(entry.CRC for entry in archive.infolist())
            return not has_checksums or archive.testzip() is None
    except (FileNotFoundError, EOFError, zipfile.BadZipFile, tarfile.TarError, zlib.error):
        return False


def _newest_first(pattern: str) -> list[Path]:
    parts = _PLACEHOLDER.split(os.path.abspath(pattern))
    literals, fields = parts[::2], parts[1::2]
    expression = re.compile(r"([\d.:]+)".join(map(re.escape, literals)))
    found = {}
    for name in glob.glob("*".join(map(glob.escape, literals))):
        if (match := expression.fullmatch(name)) and not os.path.islink(name):
            values = dict(zip(fields, match.groups()))
            found[Path(name)] = [int(values[clock]) for clock in _CLOCKS if clock in values], os.path.getmtime(name)
    return sorted(found, key=found.__getitem__, reverse=True)


def repair_latest(pattern: str, link: Path) -> None:
    """Point `link` at the newest whole checkpoint that matches `pattern`, and set damaged later ones aside."""
    candidates = _newest_first(pattern)
    linked = link.resolve() if link.exists() else None
    if linked is not None:
        # A later step with an earlier date belongs to a run that this one has been overwriting.
        place = next((at for at, path in enumerate(candidates) if path.resolve() == linked), len(candidates))
        later = [path for path in candidates[:place] if path.stat().st_mtime >= linked.stat().st_mtime]
        candidates = later + (candidates[place:] or [linked])
    damaged: list[Path] = []
    for path in candidates:
        if is_whole(path):
            for broken in damaged:
                warnings.warn(f"{broken} is damaged; renamed to *.damaged. Resuming from {path}.", stacklevel=2)
                broken.rename(f"{broken}.damaged")
            if linked != path.resolve():
                point_link(link, path)
            return
        damaged.append(path)
    if damaged or link.is_symlink():
        found = f"{listing(damaged, 3)} cannot be read" if damaged else f"{link} points to a missing file"
        raise DataError(
            f"There is no whole checkpoint to resume from: {found}. Restore one, or, to start again from step 0, "
            "remove them or use another save_folder."
        )
