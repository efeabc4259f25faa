"""What a checkpoint holds of its model, read without the Trainer, the ranks or the sharding that saved it."""

import re
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from composer.core import Timestamp
from composer.utils import dist, get_compressor, is_compressed_pt, maybe_create_object_store_from_uri, parse_uri

from loaderspec._errors import DataError, MissingFileError
from loaderspec.callbacks._plugin import unboxed
from loaderspec.trainer._checkpoints.files import is_whole
from loaderspec.trainer._checkpoints.sharded import INDEX, read_parts
from loaderspec.trainer._checkpoints.stores import Store
from loaderspec.trainer._checkpoints.together import patiently_together

LATEST = "latest-rank0.pt"
_PARTS = ("model", "algorithms", "timestamp", "integrations")
_NAME_IN_TAR = "composer_states.pt"


class Checkpoint(NamedTuple):
    place: str
    step: int
    weights: dict[str, Any]
    algorithms: Any
    loader_state: dict[str, Any] | None
    hugging_face: dict[str, Any] | None


def find_checkpoint(location: str, latest: str = LATEST) -> str:
    """`location` is a checkpoint, a link to one, or a run's folder, whose link `latest` is then followed."""
    scheme, bucket, name = parse_uri(location)
    if scheme:
        store, name = _store_of(location, is_sharded=False), name.strip("/")
        return f"{scheme}://{bucket}/{store.pointed_at(f'{name}/{latest}') or store.pointed_at(name) or name}"
    path = Path(location).expanduser()
    if path.is_dir() and not (path / INDEX).exists():
        path /= latest
    if not path.exists():
        raise MissingFileError(f"There is no checkpoint at {path}. Train first, or name a checkpoint that exists.")
    return str(path.resolve() if path.is_symlink() else path)


def read_checkpoint(place: str) -> Checkpoint:
    """Every rank calls this together. As in Composer, it unpickles the file, which can run any code."""
    with _on_this_machine(place) as path:
        if not is_whole(path):
            raise DataError(f"{place} is damaged, or is not a checkpoint. Name another.")
        parts = [*(("state", part) for part in _PARTS), ("state", "callbacks", "SpecCallback")]
        saved = read_parts(path, parts) if path.is_dir() else _read_file(path)
    state = saved.get("state") if isinstance(saved, dict) else None
    if not isinstance(state, dict) or "model" not in state:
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


def _read_file(path: Path) -> Any:
    is_tar = re.search(r"\.(tar|tgz)(\.\w+)?$", path.name)
    if not is_tar and not is_compressed_pt(path.name):
        # Mapped, so that the optimizer's state is never read.
        return torch.load(path, map_location="cpu", mmap=True, weights_only=False)
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder, _NAME_IN_TAR)
        if is_tar:
            with tarfile.open(path) as archive:
                archive.extractall(folder, filter="data")
        else:
            with get_compressor(path.name).decompress(str(path)) as stream, plain.open("wb") as file:
                shutil.copyfileobj(stream, file)
        return _read_file(plain) if plain.exists() else None


def _store_of(place: str, is_sharded: bool) -> Store:
    try:
        return Store(maybe_create_object_store_from_uri(place), is_sharded, progress_bar=False)
    except NotImplementedError as error:
        raise DataError(f"{place} is not on a disk or in a bucket. Download it first.") from error


@contextmanager
def _on_this_machine(place: str) -> Iterator[Path]:
    scheme, _, name = parse_uri(place)
    if not scheme:
        yield Path(place)
        return
    with tempfile.TemporaryDirectory() as own:
        leader = dist.get_global_rank() - dist.get_local_rank()
        path = Path(dist.all_gather_object(own)[leader], Path(name).name)
        with patiently_together():
            stores = (_store_of(place, is_sharded) for is_sharded in (False, True))
            if dist.get_local_rank() == 0 and not any(store.download(name, path) for store in stores):
                raise MissingFileError(f"There is no whole checkpoint at {place}. Train first, or name another.")
        yield path
        dist.barrier()
