"""What a checkpoint says about its Hugging Face model: its config and its tokenizer, which no load reads."""

from functools import partial
from typing import Any

from composer.core import State

from loaderspec.callbacks._plugin.storing import boxed
from loaderspec.callbacks._plugin.tokenizers import hugging_face_model


def keep_integrations(state: State, keep: bool) -> None:
    """Not during a load: a sharded one insists on every key of the fresh state."""
    state._get_integrations_state_dict = partial(_integrations, state) if keep else dict  # noqa: SLF001


def _integrations(state: State) -> dict[str, Any]:
    """Composer's own misses a compiled model, and would give each token a key in a sharded checkpoint's index."""
    if (model := hugging_face_model(state)) is None:
        return {}
    metadata = model.get_metadata()
    return {"huggingface": boxed(metadata) if state.fsdp_sharded_state_dict_enabled else metadata}
