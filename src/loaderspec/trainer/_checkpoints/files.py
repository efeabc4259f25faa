"""Checkpoints in a local folder: which are whole, which is the newest, and the link to that one."""

import errno
import glob
import lzma
import os
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from pathlib import Path

import torch
from composer.utils import dist

from loaderspec._errors import DataError, listing, warn
from loaderspec._journal import JOURNAL
from loaderspec._storage import discard, written_atomically
from loaderspec.trainer._checkpoints.names import NamePattern
from loaderspec.trainer._checkpoints.sharded import shard_sizes


def aside(path: Path) -> Path:
    """Returns where a checkpoint lies until it is whole. It keeps its name, by which Composer picks the format."""
    return path.parent / ".unfinished" / path.name


def point_link(link: Path, target: Path) -> None:
    if link.absolute() != target.absolute():
        with written_atomically(link, writer=str(dist.get_global_rank())) as unfinished:
            unfinished.symlink_to(os.path.relpath(target, link.parent))


def is_whole(path: Path) -> bool:
    try:
        if path.is_dir():
            sizes = shard_sizes(path)
            return sizes is not None and all((path / name).stat().st_size >= size for name, size in sizes.items())
        if re.search(r"\.(tar|tgz)(\.\w+)?$", path.name):
            with tarfile.open(path) as archive:
                return bool(archive.getmembers())
        if re.search(r"\.pt\.\w+$", path.name):
            # Compressed by an outside program, which the load itself runs.
            return path.stat().st_size > 0
        with zipfile.ZipFile(path) as archive:
            # Torch reads the directory more strictly than Python does, and Python alone checks the contents.
            torch.PyTorchFileReader(str(path))
            entries = archive.infolist()
            # Torch takes an entry with the folder attribute to have no contents.
            if any(entry.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY for entry in entries):
                return False
            return not any(entry.CRC for entry in entries) or archive.testzip() is None
    except DataError:
        raise
    except OSError as error:
        # A failing disk or a lack of access is no reason to set a checkpoint aside.
        if error.errno not in (None, errno.ENOENT, errno.EINVAL):
            raise
        return False
    except (EOFError, RuntimeError, ValueError, zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError):
        return False


def checkpoints_in(patterns: list[NamePattern]) -> list[Path]:
    """Returns the checkpoints whose names fit any of the patterns, newest first."""
    clocks = {
        name: (pattern.clock(name), os.path.getmtime(name))
        for pattern in patterns
        for name in glob.glob(pattern.glob)
        if pattern.matches(name) and not os.path.islink(name)
    }
    return [Path(name) for name in sorted(clocks, key=clocks.__getitem__, reverse=True)]


def repair_latest(patterns: list[NamePattern], link: Path) -> Path | None:
    """Returns the newest whole checkpoint, points `link` at it, and renames later ones that are damaged."""
    if link.is_symlink() and not link.exists() and is_whole(aside(link.resolve())):
        # A folder cannot replace another in one move, and the run was killed between the two.
        aside(link.resolve()).rename(link.resolve())
    candidates = checkpoints_in(patterns)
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
                warn(f"{broken} is damaged; renamed to *.damaged. Resuming from {path}.")
                discard(Path(f"{broken}.damaged"))
                broken.rename(f"{broken}.damaged")
            if linked != path.resolve():
                point_link(link, path)
            return path
        damaged.append(path)
    if damaged or link.is_symlink():
        found = f"{listing(damaged, 3)} cannot be read" if damaged else f"{link} points to a missing file"
        raise DataError(
            f"There is no whole checkpoint to resume from: {found}. Restore one, or, to start again from step 0, "
            f"remove {link} and the checkpoints beside it, or use another save_folder."
        )
    return None


def roll_back(target: Path, patterns: list[NamePattern], link: Path) -> Path:
    """Makes `target` the latest checkpoint. Returns the folder that has the later ones, and the journal as it was."""
    found = [path.resolve() for path in checkpoints_in(patterns)]
    later = found[: found.index(target.resolve())]
    names = (target.parent / f"rolled-back-{number}" for number in range(1, len(list(target.parent.iterdir())) + 2))
    folder = next(name for name in names if not name.exists())
    folder.mkdir()
    if (journal := link.parent / JOURNAL).is_dir():
        shutil.copytree(journal, folder / JOURNAL)
    # Newest first, and the link last, so that after a kill the same command finishes the job.
    for path in later:
        path.rename(folder / path.name)
    point_link(link, target)
    return folder
