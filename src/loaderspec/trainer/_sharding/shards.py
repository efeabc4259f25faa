"""Which part of each parameter a rank holds."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from composer.core import State
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState
from torch.distributed.fsdp._runtime_utils import _reshard
from torch.distributed.tensor import DTensor

from loaderspec.callbacks._plugin import ranks_per_batch


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Returns this rank's values of a tensor, which FSDP2 keeps inside a DTensor."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def fsdp1_wrappers(model: nn.Module) -> Iterator[Any]:
    """Yields the wrappers of FSDP1 that have parameters of their own, which they keep in one flat tensor."""
    return (item for item in model.modules() if isinstance(item, FullyShardedDataParallel) and item._handle)


def parameters_of(wrapper: Any) -> list[torch.Tensor]:
    """Returns the parameters that the optimizer sees of an FSDP1 wrapper's flat tensor."""
    flat = wrapper._handle.flat_param
    return [flat] if flat._params is None else list(flat._params)


def replicated_parameters(model: nn.Module) -> list[torch.Tensor]:
    """Returns the parameters that FSDP leaves whole, such as those that the model holds directly, or all without it."""
    sharded = {parameter for wrapper in fsdp1_wrappers(model) for parameter in parameters_of(wrapper)}
    return [item for item in model.parameters() if item not in sharded and not isinstance(item, DTensor)]


def first_copies(state: State) -> set[torch.Tensor]:
    """Returns the parameters whose values no earlier rank holds. Over all ranks, they make up the model once."""
    found = set(replicated_parameters(state.model)) if dist.get_rank() == 0 else set()
    for wrapper in fsdp1_wrappers(state.model):
        is_sharded = wrapper._handle.uses_sharded_strategy
        first_of_group = min(dist.get_process_group_ranks(wrapper.process_group)) if is_sharded else dist.get_rank()
        for parameter, layout in zip(parameters_of(wrapper), wrapper._handle.flat_param._param_extensions):
            is_tensor_parallel = layout is not None and any(item.is_shard() for item in layout.placements)
            if first_of_group < (ranks_per_batch(state) if is_tensor_parallel else 1):
                found.add(parameter)
    for parameter in state.model.parameters():
        if isinstance(parameter, DTensor):
            places = zip(parameter.placements, parameter.device_mesh.get_coordinate() or ())
            if not any(place for placement, place in places if placement.is_replicate()):
                found.add(parameter)
    return found


def reshard(model: nn.Module) -> None:
    """Frees the whole weights that a forward pass leaves behind if no backward pass follows it, or if it fails.

    FSDP would use them again although the optimizer has since changed the shards.
    """
    for wrapper in fsdp1_wrappers(model):
        handle, is_sharded = wrapper._handle, wrapper._handle.uses_sharded_strategy
        is_whole = is_sharded and hasattr(handle.flat_param, "_full_param_padded") and not handle.needs_unshard()
        if is_whole or handle._training_state != HandleTrainingState.IDLE:
            wrapper.training_state, handle._training_state = TrainingState.IDLE, HandleTrainingState.IDLE
            _reshard(wrapper, handle, is_sharded)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def whole_state_dict(model: nn.Module) -> dict[str, Callable[[], Any]]:
    """Returns a function that gathers each entry, under its name without FSDP. All ranks must call them alike."""
    return {name: partial(made_whole, value) for name, value in get_model_state_dict(model).items()}


def made_whole(value: Any) -> Any:
    """Gathers a sharded tensor from all ranks, and returns anything else as it is."""
    if hasattr(value, "local_shards"):
        own = [(shard.metadata.shard_offsets, shard.tensor.cpu()) for shard in value.local_shards()]
        gathered: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(gathered, own)
        by_offset = {offsets[0]: tensor for theirs in gathered for offsets, tensor in theirs}
        return torch.cat([by_offset[offset] for offset in sorted(by_offset)])
    return value.full_tensor() if isinstance(value, DTensor) else value
