"""Loading a checkpoint by what it is. Composer goes by the kind that the run will save."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from composer.core import State
from composer.utils import FSDPConfig, checkpoint, partial_format
from torch.distributed.checkpoint import Metadata, StorageReader

from loaderspec._errors import DataError
from loaderspec._weight_names import OF_REFERENCE
from loaderspec.callbacks._plugin import boxed
from loaderspec.trainer._checkpoints.bucket import is_in_a_bucket
from loaderspec.trainer._checkpoints.reading import at_hand
from loaderspec.trainer._checkpoints.sharded import blank_of, reader_of, with_plain_errors
from loaderspec.trainer._checkpoints.unpickling import running_no_code


def load_any_kind(load: Callable[..., Any], path: str, *, state: State, **options: Any) -> Any:
    """`load` is Composer's. `path` is on the disk, in a bucket, or in the `object_store` among the options."""
    with (
        running_no_code(),
        with_plain_errors(),
        patch.object(checkpoint, "dist_cp_load", partial(_fill, checkpoint.dist_cp_load)),
    ):
        place = partial_format(path, run_name=state.run_name)
        if options.get("object_store") is not None or not (is_in_a_bucket(place) or Path(place).exists()):
            return load(path=path, state=state, **options)
        with at_hand(place) as (found, is_sharded), _as_kind(state, is_sharded):
            if not is_sharded:
                return load(path=found, state=state, **options)
            with patch.object(checkpoint, "FileSystemReaderWithValidation", lambda _: reader_of(found)):
                return checkpoint.load_sharded_checkpoint(source_path=".", state=state, **options)


def _as_kind(state: State, is_sharded: bool) -> AbstractContextManager[Any]:
    if state.fsdp_enabled:
        return patch.object(state.fsdp_config, "state_dict_type", "sharded" if is_sharded else "full")
    # Composer asks for a config only to take a planner from it.
    return patch.object(state, "_fsdp_config", FSDPConfig()) if is_sharded and not state.fsdp_config else nullcontext()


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
    # The checkpoint that DPO starts from has no reference, which then stays as it was built.
    saved = {key[2] for key in index.planner_data.values() if key[:2] == ("state", "model")}
    lacking = [name for name in fresh.get("model", ()) if OF_REFERENCE.search(name) and name not in saved]
    as_built = {name: fresh["model"].pop(name) for name in lacking}
    if any(".token_adapter." in name and name not in saved for name in fresh.get("model", ())):
        raise DataError(
            "This sharded checkpoint did not train its added tokens beneath LoRA, and this model does. To go on as it "
            "was, set peft_config's trainable_token_indices to []."
        )
    fill(state_dict=state_dict, storage_reader=storage_reader, **more)
    fresh.get("model", {}).update(as_built)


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
