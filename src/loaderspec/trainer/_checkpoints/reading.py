"""Reading a checkpoint, sharded or full, wherever it lies: its model alone, or all of it into a Trainer."""

import os
import re
import shutil
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from composer.core import State, Timestamp
from composer.utils import (
    dist,
    get_compressor,
    is_compressed_pt,
    maybe_create_object_store_from_uri,
    parse_uri,
    partial_format,
)
from torch.distributed.checkpoint import StorageReader

from loaderspec._composer import filling_with, load_sharded, loading_as, unboxed
from loaderspec._errors import DataError, MissingFileError, writing
from loaderspec._storage import File, temporary_folder
from loaderspec._weight_names import OF_REFERENCE
from loaderspec.trainer._checkpoints import bucket
from loaderspec.trainer._checkpoints.earlier import prepare_sharded_load
from loaderspec.trainer._checkpoints.files import is_whole
from loaderspec.trainer._checkpoints.sharded import INDEX, Key, blank_of, read_parts, reader_of, with_plain_errors
from loaderspec.trainer._checkpoints.stores import CheckpointStore
from loaderspec.trainer._checkpoints.together import on_first_rank, patiently_together
from loaderspec.trainer._checkpoints.unpickling import running_no_code

LATEST = "latest-rank0.pt"
_PARTS = ("model", "algorithms", "timestamp", "integrations")
_CALLBACK_KEY = ("state", "callbacks", "SpecCallback")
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
    state = _state_in(place, [*(("state", part) for part in _PARTS), _CALLBACK_KEY])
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


def place_in(place: str) -> tuple[list[int], dict[str, Any] | None]:
    """Returns a checkpoint's clock, as its steps, epoch, step in that and tokens, and its Loader's state."""
    state = _state_in(place, [("state", "timestamp"), _CALLBACK_KEY])
    clock, callback = state.get("timestamp", {}), unboxed(state.get("callbacks", {}).get("SpecCallback", {}))
    counts = (
        clock.get(Timestamp.__name__, clock).get(name, 0) for name in ("batch", "epoch", "batch_in_epoch", "token")
    )
    return list(map(int, counts)), callback.get("train")


def is_there(place: str) -> bool:
    """Whether a checkpoint is on the disk, or has arrived in a bucket."""
    return bucket.has_arrived(place) if bucket.is_in_a_bucket(place) else os.path.exists(place)


def notes_in(place: str) -> dict[str, Any]:
    """Returns what the Trainer has noted in a checkpoint about its run. Every rank calls this together."""
    return dict(
        unboxed(_state_in(place, [_CALLBACK_KEY]).get("callbacks", {}).get("SpecCallback", {})).get("notes", {})
    )


def _state_in(place: str, parts: list[Key]) -> dict[str, Any]:
    """Returns a checkpoint's state, with at least those parts."""
    with _at_hand(place) as (found, is_sharded):
        saved = read_parts(found, parts) if is_sharded else _read_file(Path(found))
    return saved["state"] if isinstance(saved, dict) and isinstance(saved.get("state"), dict) else {}


@contextmanager
def _at_hand(place: str) -> Iterator[tuple[str, bool]]:
    """Gives a place where a whole checkpoint can be read, and whether it is sharded. All ranks call it together."""
    if bucket.is_in_a_bucket(place):
        is_sharded, has_arrived = on_first_rank(lambda: (bucket.is_sharded(place), bucket.has_arrived(place)))
        if not has_arrived:
            raise DamagedError(f"There is no whole checkpoint at {place}. Train first, or name another.")
        if is_sharded:
            yield place, True
            return
    with _on_this_machine(place) as path:
        with patiently_together(f"check {place}"):
            if dist.get_local_rank() == 0 and not is_whole(path):
                raise DamagedError(f"{place} is damaged, or is not a checkpoint. Name another.")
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
    """Gives the checkpoint's path, or that of a copy on each machine's disk that lasts as long as the block."""
    scheme, _, name = parse_uri(place)
    if not scheme:
        yield Path(place)
        return
    is_in_a_bucket, leader = bucket.is_in_a_bucket(place), dist.get_global_rank() - dist.get_local_rank()
    with temporary_folder() as own:
        path = Path(dist.all_gather_object(str(own))[leader], Path(place if is_in_a_bucket else name).name)
        with patiently_together(f"download {place}"):
            stores = (_store_of(place, is_sharded) for is_sharded in (False, True))
            if dist.get_local_rank() == 0 and is_in_a_bucket:
                with writing(path), path.open("wb") as file:
                    file.writelines(File(place).pieces())
            elif dist.get_local_rank() == 0 and not any(store.download(name, path) for store in stores):
                raise MissingFileError(f"There is no whole checkpoint at {place}. Train first, or name another.")
        yield path
        dist.barrier()


def load_any_kind(load: Callable[..., Any], path: str, *, state: State, **options: Any) -> Any:
    """Loads from the disk, a bucket, or the `object_store` among the options. `load` is Composer's function."""
    with running_no_code(), with_plain_errors(), filling_with(_fill):
        place = partial_format(path, run_name=state.run_name)
        if options.get("object_store") is not None or not (bucket.is_in_a_bucket(place) or Path(place).exists()):
            return load(path=path, state=state, **options)
        # Composer would expect the kind of checkpoint that the run will save.
        with _at_hand(place) as (found, is_sharded), loading_as(state, is_sharded):
            if is_sharded:
                return load_sharded(reader_of(found), state, **options)
            return load(path=found, state=state, **options)


def _fill(fill: Callable[..., None], *, state_dict: dict[str, Any], storage_reader: StorageReader, **more: Any) -> None:
    """Fits a fresh Trainer's state to a sharded checkpoint, since `fill` insists on every key, and then fills it."""
    index, fresh = storage_reader.read_metadata(), state_dict["state"]
    if "SpecCallback" in fresh.get("callbacks", {}):
        # Which keys it has depends on the checkpoint, and not on the kind that this run will save.
        fresh["callbacks"]["SpecCallback"] = blank_of(index, _CALLBACK_KEY)
    optimized = {
        key[4] for key in index.planner_data.values() if key[:2] + key[3:4] == ("state", "optimizers", "state")
    }
    for optimizer in fresh.get("optimizers", {}).values():
        # A parameter that has had no gradient yet has no state.
        optimizer["state"] = {name: each for name, each in optimizer["state"].items() if name in optimized}
    # The checkpoint that DPO starts from has no reference, which then stays as it was built.
    saved = {key[2] for key in index.planner_data.values() if key[:2] == ("state", "model")}
    lacking = [name for name in fresh.get("model", ()) if OF_REFERENCE.search(name) and name not in saved]
    as_built = {name: fresh["model"].pop(name) for name in lacking}
    prepare_sharded_load(fresh, saved)
    fill(state_dict=state_dict, storage_reader=storage_reader, **more)
    fresh.get("model", {}).update(as_built)
