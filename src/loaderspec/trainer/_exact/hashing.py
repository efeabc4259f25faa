"""A short hash of a model's weights."""

from composer.core import State

from loaderspec.specs._contract import digest, digest_in_turn
from loaderspec.trainer._sharding import whole_state_dict


def weights_hash(state: State) -> str:
    """Of the parameters and buffers, however they are sharded. All ranks call it."""
    if state.fsdp_enabled:
        return digest_in_turn(whole_state_dict(state.model))
    return digest((state.model.module if state.is_model_ddp else state.model).state_dict())
