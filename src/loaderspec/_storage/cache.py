"""The cache's prepared data, such as tokenised text. An entry is a folder, whose manifest holds its files' seals."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from loaderspec._errors import DataError, warn, writing
from loaderspec._storage.atomic import cleared, discard, put_in_place
from loaderspec._storage.cache_folder import DERIVED_ENTRY, cache_root, make_root
from loaderspec._storage.entries import UNFINISHED, Seal, blaming_the_cache, found_or_locked
from loaderspec._storage.file import Folder
from loaderspec._storage.inputs import hash_of
from loaderspec._storage.locks import locked
from loaderspec._storage.prepared import SharedEntry, current_preparation

# It is part of every key, so that an entry with another kind of manifest is never opened.
_VERSION = 3
_MANIFEST = "manifest.json"


def cached(kind: str, key: object, build: Callable[[Folder], None], is_shared: bool = True) -> Folder:
    """Returns the folder that `build` fills, once for each `key`. The key is made of plain values and `Inputs`.

    If there is a prepared folder, the entry is copied from there, or else to there. An entry that is of use only on
    this machine is not `is_shared`.
    """
    path, shared = place_of(kind, key), shared_entry(kind, key) if is_shared else None
    is_for_others = current_preparation().is_for_others
    if_damaged = f"{path}, in the cache, is damaged, and is being made again."
    with ExitStack() as locks:
        with blaming_the_cache(f"Cannot write to the cache {path.parent}"):
            make_root()
            found = found_or_locked(str(path), _opened, f"{path}.lock", locks, if_damaged)
        with writing(f"{path} (in the cache, which LOADERSPEC_CACHE moves)"):
            is_new = not isinstance(found, Folder) and _make(path, build, shared)
    try:
        if shared and (is_new or (is_for_others and isinstance(found, Folder) and not shared.is_there(reads_it=True))):
            shared.publish(file for file in path.iterdir() if file.name != _MANIFEST)
        elif shared and is_for_others:
            shared.remember_inputs()
    except (DataError, OSError) as error:
        if is_for_others:
            raise
        warn(f"This machine had to prepare data for itself, and cannot add it to prepared_folder: {error}")
    return Folder(path)


def place_of(kind: str, key: object) -> Path:
    return cache_root() / f"{kind}-{hash_of([_VERSION, key])}"


def is_cached(kind: str, key: object) -> bool:
    return _opened(str(place_of(kind, key))) is not None


def shared_entry(kind: str, key: object) -> SharedEntry | None:
    preparation = current_preparation()
    return None if preparation.folder is None else SharedEntry(preparation, kind, [_VERSION, key])


def _make(path: Path, build: Callable[[Folder], None], shared: SharedEntry | None) -> bool:
    """Makes an entry, and returns whether it had to be built, for want of one to copy."""
    with cleared(path.with_suffix(UNFINISHED)) as unfinished:
        unfinished.mkdir(0o700)
        if is_new := shared is None or not shared.copy_into(unfinished):
            build(Folder(unfinished))
        seals = {}
        for file in filter(Path.is_file, unfinished.rglob("*")):
            seals[str(file.relative_to(unfinished))] = seal = Seal.of(file.stat().st_size, _pieces(file))
            seal.set_date_of(file)
        (unfinished / _MANIFEST).write_text(json.dumps(seals))
        put_in_place(unfinished, path)
    return is_new


def _opened(path: str) -> Folder | None:
    damage = FileNotFoundError, NotADirectoryError, ValueError, TypeError, AttributeError
    with blaming_the_cache(f"Cannot read the cache {path}"), suppress(*damage):
        seals = json.loads(Path(path, _MANIFEST).read_bytes())
        if seals and all(_is_as_written(Path(path, name), Seal(*seal)) for name, seal in seals.items()):
            return Folder(path)
    return None


def _is_as_written(file: Path, seal: Seal) -> bool:
    status = file.stat()
    return seal.fits(status.st_size, status.st_mtime, _pieces(file))


def _pieces(file: Path) -> Iterator[bytes]:
    with file.open("rb") as stream:
        yield from iter(lambda: stream.read(1 << 20), b"")


def derived_sizes() -> dict[Path, int]:
    """Returns the size of each entry of prepared data. Whatever else lies in the cache's folder is passed over."""
    entries = (path for path in cache_root().glob("*") if DERIVED_ENTRY.fullmatch(path.name) and path.is_dir())
    return {entry: sum(path.stat().st_size for path in entry.rglob("*") if path.is_file()) for entry in entries}


def clear_derived() -> None:
    """Removes all prepared data, except the entries that are being made."""
    for entry in derived_sizes():
        with suppress(BlockingIOError), locked(entry.with_suffix(".lock"), waiting=None):
            discard(entry)
