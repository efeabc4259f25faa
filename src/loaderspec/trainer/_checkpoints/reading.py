"""What a checkpoint holds of its model, read without the Trainer, the ranks or the sharding that saved it."""

import re
import shutil
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from composer.core import Timestamp
from composer.utils import dist, get_compressor, is_compressed_pt, maybe_create_object_store_from_uri, parse_uri

from loaderspec._errors import DataError, MissingFileError
from loaderspec._storage import temporary_folder
from loaderspec.callbacks._plugin import unboxed
from loaderspec.trainer._checkpoints import bucket
from loaderspec.trainer._checkpoints.files import is_whole
from loaderspec.trainer._checkpoints.sharded import INDEX, Key, read_parts
from loaderspec.trainer._checkpoints.stores import CheckpointStore
from loaderspec.trainer._checkpoints.together import patiently_together, together
from loaderspec.trainer._checkpoints.unpickling import running_no_code

LATEST = "latest-rank0.pt"
_PARTS = ("model", "algorithms", "timestamp", "integrations")
CALLBACK_KEY = ("state", "callbacks", "SpecCallback")
_NAME_IN_TAR = "composer_states.pt"


class DamagedError(DataError):
    """A checkpoint is not all there, or cannot be read."""


class Checkpoint(NamedTuple):
    place: str
    step: int
    weights: dict[str, Any]
    algorithms: Any
    loader_state: dict[str, Any] | None
    hugging_face: dict[str, Any] | None


def find_checkpoint(location: str, latest: str = LATEST) -> str:
    """Returns the checkpoint at `location`, which is one, a link to one, or a folder with the link `latest`."""
    if bucket.is_in_a_bucket(location):
        location = location.rstrip("/").removesuffix(bucket.POINTER)
        return bucket.pointed_at(f"{location}/{latest}") or bucket.pointed_at(location) or location
    scheme, host, name = parse_uri(location)
    if scheme:
        store, name = _store_of(location, is_sharded=False), name.strip("/")
        return f"{scheme}://{host}/{store.pointed_at(f'{name}/{latest}') or store.pointed_at(name) or name}"
    path = Path(location).expanduser()
    if path.is_dir() and not (path / INDEX).exists():
        path /= latest
    if not path.exists():
        raise MissingFileError(f"There is no checkpoint at {path}. Train first, or name a checkpoint that exists.")
    return str(path.resolve() if path.is_symlink() else path)


def read_checkpoint(place: str) -> Checkpoint:
    """Reads what a checkpoint holds of its model and its data. Every rank calls this together."""
    state = _state_in(place, [*(("state", part) for part in _PARTS), CALLBACK_KEY])
    if "model" not in state:
        raise DataError(f"{place} holds no model that Composer saved. Name a checkpoint from a run's save_folder.")
    timestamp = state.get("timestamp", {})
    return Checkpoint(
        place,
        int(timestamp.get(Timestamp.__name__, timestamp).get("batch", 0)),
        state["model"],
        state.get("algorithms", []),
        unboxed(state.get("callbacks", {}).get("SpecCallback", {})).get("train"),
        unboxed(state.get("integrations", {}).get("huggingface", {})) or None,
    )


def notes_in(place: str) -> dict[str, Any]:
    """Returns what the Trainer has noted in a checkpoint about its run. Every rank calls this together."""
    return dict(unboxed(_state_in(place, [CALLBACK_KEY]).get("callbacks", {}).get("SpecCallback", {})).get("notes", {}))


def _state_in(place: str, parts: list[Key]) -> dict[str, Any]:
    """Returns a checkpoint's state, with at least those parts."""
    with at_hand(place) as (found, is_sharded):
        saved = read_parts(found, parts) if is_sharded else _read_file(Path(found))
    return saved["state"] if isinstance(saved, dict) and isinstance(saved.get("state"), dict) else {}


@contextmanager
def at_hand(place: str) -> Iterator[tuple[str, bool]]:
    """Gives a place where a whole checkpoint can be read, and whether it is sharded. All ranks call it together."""
    damaged = DamagedError(f"{place} is damaged, or is not a checkpoint. Name another.")
    if bucket.is_in_a_bucket(place):
        with together():
            found = dist.get_global_rank() == 0 and (bucket.is_sharded(place), bucket.has_arrived(place))
        is_sharded, has_arrived = dist.all_gather_object(found)[0]
        if not has_arrived:
            raise DamagedError(f"There is no whole checkpoint at {place}. Train first, or name another.")
        if is_sharded:
            yield place, True
            return
    with bucket.downloaded(place) if bucket.is_in_a_bucket(place) else _on_this_machine(place) as path:
        with patiently_together(f"check {place}"):
            if dist.get_local_rank() == 0 and not is_whole(path):
                raise damaged
        yield str(path), path.is_dir()


@running_no_code()
def _read_file(path: Path) -> Any:
    is_tar = re.search(r"\.(tar|tgz)(\.\w+)?$", path.name)
    if not is_tar and not is_compressed_pt(path.name):
        # The file is mapped, so that the optimizer's state is never read.
        return torch.load(path, map_location="cpu", mmap=True, weights_only=False)
    with temporary_folder() as folder:
        plain = Path(folder, _NAME_IN_TAR)
        if is_tar:
            with tarfile.open(path) as archive:
                archive.extractall(folder, filter="data")
        else:
            with get_compressor(path.name).decompress(str(path)) as stream, plain.open("wb") as file:
                shutil.copyfileobj(stream, file)
        return _read_file(plain) if plain.exists() else None


def _store_of(place: str, is_sharded: bool) -> CheckpointStore:
    try:
        return CheckpointStore(maybe_create_object_store_from_uri(place), is_sharded, progress_bar=False)
    except NotImplementedError as error:
        raise DataError(f"{place} is not on a disk or in a bucket. Download it first.") from error


@contextmanager
def _on_this_machine(place: str) -> Iterator[Path]:
    scheme, _, name = parse_uri(place)
    if not scheme:
        yield Path(place)
        return
    with temporary_folder() as own:
        leader = dist.get_global_rank() - dist.get_local_rank()
        path = Path(dist.all_gather_object(str(own))[leader], Path(name).name)
        with patiently_together(f"download {place}"):
            stores = (_store_of(place, is_sharded) for is_sharded in (False, True))
            if dist.get_local_rank() == 0 and not any(store.download(name, path) for store in stores):
                raise MissingFileError(f"There is no whole checkpoint at {place}. Train first, or name another.")
        yield path
        dist.barrier()
