"""Fitting what checkpoints hold to a sharded load, which fills in the state of a fresh Trainer key by key."""

from functools import partial
from typing import Any

from composer.core import State

from loaderspec._composer import set_integrations
from loaderspec.callbacks._plugin.model import hugging_face_model
from loaderspec.specs import Loader

_BOX = "boxed"


def boxed(state: dict[str, Any]) -> dict[str, Any]:
    """Puts `state` under one key, whatever it holds: torch looks into mappings and lists, but stores a tuple whole."""
    return {_BOX: (state,)}


def unboxed(saved: dict[str, Any]) -> dict[str, Any]:
    return saved[_BOX][0] if _BOX in saved else saved


def keep_dataset_state(state: State, keep: bool) -> None:
    """Sets whether Composer saves the dataset's state. For a Loader it never does: it expects Streaming's arguments."""
    names = [name for name in state.serialized_attributes if name != "dataset_state"]
    is_kept = keep and not isinstance(state.train_dataloader, Loader)
    state.serialized_attributes = [*names, "dataset_state"] if is_kept else names


def keep_integrations(state: State, keep: bool) -> None:
    """Sets whether the state describes its Hugging Face model. No load reads that, but a sharded one insists on it."""
    set_integrations(state, partial(_integrations, state) if keep else dict)


def _integrations(state: State) -> dict[str, Any]:
    """Describes a Hugging Face model, even if compiled, and without a key for each token in a sharded index."""
    if (model := hugging_face_model(state)) is None:
        return {}
    metadata = model.get_metadata()
    return {"huggingface": boxed(metadata) if state.fsdp_sharded_state_dict_enabled else metadata}
