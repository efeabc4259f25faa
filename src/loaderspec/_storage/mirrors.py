"""Keeping whole datasets in the cache, as a full shuffle needs."""

import gc
import weakref
from collections.abc import Sequence

from loaderspec._progress import progress_bar
from loaderspec._storage.block_cache import KEPT_SHARE, cache_limit, in_units, too_small
from loaderspec._storage.file import File
from loaderspec._storage.remote import RemoteFile
from loaderspec._threads import in_parallel

_FILES_AT_ONCE = 8


class Room:
    """A claim on the cache, for as long as a dataset holds it."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self.sizes = sizes


_claims: weakref.WeakSet[Room] = weakref.WeakSet()


def claim_room(sizes: dict[str, int], place: str) -> Room:
    """For all of these files, beside those that other datasets of this process need whole."""
    limit, own = KEPT_SHARE * cache_limit(), sum(sizes.values())

    def total() -> int:
        return sum({name: size for claim in [*_claims, Room(sizes)] for name, size in claim.sizes.items()}.values())

    if own <= limit < total():
        gc.collect()
    if (needed := total()) > limit:
        others = f", and other datasets {in_units(needed - own)}" if needed > own else ""
        need = f"{place}: a full shuffle needs all {in_units(own)} of it on every machine{others}"
        raise too_small(need, ', or set order="blocks"')
    _claims.add(room := Room(sizes))
    return room


def mirror(files: Sequence[File], place: str) -> None:
    """Brings those that are remote to hand."""
    if not (remote := [file for file in files if isinstance(file, RemoteFile)]):
        return
    room = claim_room({str(file): file.size for file in remote}, place)
    with progress_bar("Downloading", total=sum(room.sizes.values()), delay=2) as bar:
        for size in in_parallel(lambda file: file.mirror(room), remote, _FILES_AT_ONCE):
            bar.update(size)
