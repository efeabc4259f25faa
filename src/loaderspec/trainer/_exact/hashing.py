"""A short hash of a model's weights."""

from composer.core import State
from composer.utils import dist
from torch.distributed.tensor import DTensor

from loaderspec.specs._contract import digest


def weights_hash(state: State) -> str:
    """Of the parameters and buffers. All ranks call it. Under FSDP it is of their shards, and so tied to the ranks."""
    model = state.model.module if state.is_model_ddp else state.model
    if not state.fsdp_enabled:
        return digest(model.state_dict())
    own = [item.to_local() if isinstance(item, DTensor) else item for item in (*model.parameters(), *model.buffers())]
    return digest(dist.all_gather_object(digest(own)))
