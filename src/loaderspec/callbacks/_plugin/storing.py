"""Fitting what checkpoints hold to a sharded load, which fills in the state of a fresh Trainer key by key."""

from functools import partial
from typing import Any

from composer.core import State

from loaderspec._composer import set_integrations
from loaderspec.callbacks._plugin.tokenizers import hugging_face_model
from loaderspec.specs import Loader

_BOX = "boxed"


def boxed(state: dict[str, Any]) -> dict[str, Any]:
    """One key, whatever `state` holds: torch looks into mappings and lists, but stores a tuple whole."""
    return {_BOX: (state,)}


def unboxed(saved: dict[str, Any]) -> dict[str, Any]:
    return saved[_BOX][0] if _BOX in saved else saved


def keep_dataset_state(state: State, keep: bool) -> None:
    """Never for a Loader: Composer would call its dataset's state_dict with arguments that only Streaming's takes."""
    names = [name for name in state.serialized_attributes if name != "dataset_state"]
    is_kept = keep and not isinstance(state.train_dataloader, Loader)
    state.serialized_attributes = [*names, "dataset_state"] if is_kept else names


def keep_integrations(state: State, keep: bool) -> None:
    """Not during a load: a sharded one insists on every key of the fresh state."""
    set_integrations(state, partial(_integrations, state) if keep else dict)


def _integrations(state: State) -> dict[str, Any]:
    """Composer's own misses a compiled model, and would give each token a key in a sharded checkpoint's index."""
    if (model := hugging_face_model(state)) is None:
        return {}
    metadata = model.get_metadata()
    return {"huggingface": boxed(metadata) if state.fsdp_sharded_state_dict_enabled else metadata}
