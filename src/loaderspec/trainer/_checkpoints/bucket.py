"""Checkpoints in a bucket, through our own client, whose process outlasts a SIGTERM and ends with the trainer.

A checkpoint is an object, or a sharded one's files beneath a prefix. `<latest>.symlink` holds the newest one's key.
"""

import os
from contextlib import suppress

from loaderspec._errors import ChangedFileError, DataError, MissingFileError
from loaderspec._storage import DeniedError, File, Folder
from loaderspec.trainer._checkpoints.names import NamePattern
from loaderspec.trainer._checkpoints.sharded import INDEX, shard_sizes

_SCHEMES = ("s3://", "gs://", "az://")
POINTER = ".symlink"


def is_in_a_bucket(location: object) -> bool:
    return str(location).startswith(_SCHEMES)


def origin_of(url: str) -> str:
    """Returns a URL's scheme and bucket, such as "s3://my-bucket"."""
    return "/".join(url.split("/")[:3])


def pointed_at(link: str) -> str | None:
    """Returns the URL of the checkpoint that a link names, or None if there is no such link."""
    while True:
        try:
            pointer = File(link + POINTER)
            return f"{origin_of(link)}/{b''.join(pointer.pieces()).decode().strip()}" if pointer.exists() else None
        except ChangedFileError:
            # A running job has just rewritten the link.
            continue


def point(link: str, checkpoint: str) -> None:
    with File(link + POINTER).written_atomically() as file:
        file.write_text(checkpoint.removeprefix(f"{origin_of(link)}/"))


def is_sharded(url: str) -> bool:
    return File(f"{url}/{INDEX}").exists()


def has_arrived(url: str) -> bool:
    if not is_sharded(url):
        return File(url).exists()
    sizes, folder = shard_sizes(url), Folder(url)
    return sizes is not None and all(
        (file := folder.file(name)).exists() and file.size >= size for name, size in sizes.items()
    )


def listed(origin: str, patterns: list[NamePattern]) -> dict[str, list[int]]:
    """Returns the URL and the clock of each checkpoint that fits a pattern, or none without the right to list."""
    found: dict[str, list[int]] = {}
    with suppress(DeniedError, MissingFileError):
        for file in Folder(f"{origin}/{os.path.dirname(patterns[0].prefix)}").files(recursive=True):
            key = str(file).removeprefix(f"{origin}/").removesuffix(f"/{INDEX}")
            found |= {f"{origin}/{key}": pattern.clock(key) for pattern in patterns if pattern.matches(key)}
    return found


def newest_first(link: str, patterns: list[NamePattern], is_overwriting: bool) -> list[str]:
    """Returns the URLs of a run's checkpoints. It lists them, since the link is written last and may be behind."""
    clocks, pointed = listed(origin_of(link), patterns), pointed_at(link)
    if pointed is not None:
        known = clocks.setdefault(pointed, max(clocks.values(), default=[]))
        # Later ones may belong to a run that this one has been overwriting.
        clocks = {url: clock for url, clock in clocks.items() if clock <= known or not is_overwriting}
    return sorted(clocks, key=lambda url: (clocks[url], url == pointed), reverse=True)


def none_whole(name: str) -> DataError:
    return DataError(
        f"There is no whole checkpoint to resume from: {name} was uploaded, but is missing or damaged. Restore it, "
        "or, to start again from step 0, use another run_name or save_folder."
    )
