"""Loading a checkpoint by what it is. Composer goes by the kind that the run will save."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from composer.core import State
from composer.utils import FSDPConfig, checkpoint, partial_format
from torch.distributed.checkpoint import Metadata, StorageReader

from loaderspec.callbacks._plugin import boxed
from loaderspec.trainer._checkpoints.sharded import INDEX, blank_of


@contextmanager
def loading_any_kind() -> Iterator[None]:
    """Within it, a run on a disk can go from sharded to unsharded, or back."""
    with (
        patch.object(checkpoint, "load_checkpoint", partial(_load, checkpoint.load_checkpoint)),
        patch.object(checkpoint, "dist_cp_load", partial(_fill, checkpoint.dist_cp_load)),
    ):
        yield


def _load(load: Callable[..., Any], *, path: str, state: State, **options: Any) -> Any:
    found = Path(partial_format(path, run_name=state.run_name))
    is_sharded = (found / INDEX).is_file()
    if options.get("object_store") is not None or not (is_sharded or found.is_file()):
        return load(path=path, state=state, **options)
    if state.fsdp_enabled:
        with patch.object(state.fsdp_config, "state_dict_type", "sharded" if is_sharded else "full"):
            return load(path=path, state=state, **options)
    if not is_sharded:
        return load(path=path, state=state, **options)
    # Composer asks for a config only to take a planner from it.
    with patch.object(state, "_fsdp_config", state.fsdp_config or FSDPConfig()):
        return checkpoint.load_sharded_checkpoint(source_path=str(found), state=state, **options)


def _fill(fill: Callable[..., None], *, state_dict: dict[str, Any], storage_reader: StorageReader, **more: Any) -> None:
    """A sharded load fills in the state of a fresh Trainer, and insists on every key of it."""
    index, fresh = storage_reader.read_metadata(), state_dict["state"]
    if "SpecCallback" in fresh.get("callbacks", {}):
        _take_our_keys(fresh, index)
    optimized = {
        key[4] for key in index.planner_data.values() if key[:2] + key[3:4] == ("state", "optimizers", "state")
    }
    for optimizer in fresh.get("optimizers", {}).values():
        # A parameter that has had no gradient yet has no state.
        optimizer["state"] = {name: each for name, each in optimizer["state"].items() if name in optimized}
    fill(state_dict=state_dict, storage_reader=storage_reader, **more)


def _take_our_keys(fresh: dict[str, Any], index: Metadata) -> None:
    ours = fresh["callbacks"]["SpecCallback"] = blank_of(index, ("state", "callbacks", "SpecCallback"))
    if ours.keys() == boxed({}).keys():
        return
    # The first checkpoints spread the state over many keys, where an empty mapping left none. Their models had
    # fewer metrics.
    if isinstance(ours.get("train"), dict):
        ours["train"].setdefault("fingerprint", {})
    for metrics in "train_metrics", "eval_metrics":
        fresh.pop(metrics, None)
