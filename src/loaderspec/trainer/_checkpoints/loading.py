"""Loading a checkpoint, sharded or full. Composer would expect the kind that the run will save."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from composer.core import State
from composer.utils import partial_format
from torch.distributed.checkpoint import StorageReader

from loaderspec._composer import filling_with, load_sharded, loading_as
from loaderspec._weight_names import OF_REFERENCE
from loaderspec.trainer._checkpoints.bucket import is_in_a_bucket
from loaderspec.trainer._checkpoints.earlier import prepare_sharded_load
from loaderspec.trainer._checkpoints.reading import CALLBACK_KEY, at_hand
from loaderspec.trainer._checkpoints.sharded import blank_of, reader_of, with_plain_errors
from loaderspec.trainer._checkpoints.unpickling import running_no_code


def load_any_kind(load: Callable[..., Any], path: str, *, state: State, **options: Any) -> Any:
    """Loads from the disk, a bucket, or the `object_store` among the options. `load` is Composer's function."""
    with running_no_code(), with_plain_errors(), filling_with(_fill):
        place = partial_format(path, run_name=state.run_name)
        if options.get("object_store") is not None or not (is_in_a_bucket(place) or Path(place).exists()):
            return load(path=path, state=state, **options)
        with at_hand(place) as (found, is_sharded), loading_as(state, is_sharded):
            if is_sharded:
                return load_sharded(reader_of(found), state, **options)
            return load(path=found, state=state, **options)


def _fill(fill: Callable[..., None], *, state_dict: dict[str, Any], storage_reader: StorageReader, **more: Any) -> None:
    """Fits a fresh Trainer's state to a sharded checkpoint, since `fill` insists on every key, and then fills it."""
    index, fresh = storage_reader.read_metadata(), state_dict["state"]
    if "SpecCallback" in fresh.get("callbacks", {}):
        # Which keys it has depends on the checkpoint, and not on the kind that this run will save.
        fresh["callbacks"]["SpecCallback"] = blank_of(index, CALLBACK_KEY)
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
