"""Telling Composer's FSDP which modules to wrap, and how to fill those that were built without memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.checkpoint import checkpoint

from loaderspec._errors import DataError
from loaderspec.specs._order import make_key

Fill = Callable[[nn.Module], None]


class _IsBlock:
    def __init__(self, model: Any) -> None:
        self._names = set(getattr(model, "_no_split_modules", None) or ())

    def __call__(self, module: nn.Module) -> bool:
        return type(module).__name__ in self._names


def shard_by_block(model: Any) -> None:
    """Has FSDP wrap each transformer block by itself. It would otherwise gather the whole model at once."""
    model.fsdp_wrap_fn = model.activation_checkpointing_fn = _IsBlock(model)


def recompute_by_block(model: Any) -> None:
    """Turns on gradient checkpointing. transformers' own switch works only in training mode, which DPO never uses."""
    if not (blocks := list(filter(_IsBlock(model), model.modules()))):
        raise DataError(f"{type(model).__name__} names no blocks to recompute. Leave gradient_checkpointing out.")
    for block in blocks:
        block.forward = partial(_recomputed, block.forward)


def _recomputed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(partial(forward, **options), *arguments, use_reentrant=False)


class SeededFill:
    """Seeds each module by its name, so that its first weights do not depend on when or where it is filled."""

    def __init__(self, model: nn.Module, fill: Fill) -> None:
        self._fill, seed = fill, int(torch.randint(1 << 31, (), device="cpu"))
        first_names: dict[int, str] = {}
        for name, module in model.named_modules():
            # Modules that share a weight get the same values.
            shared_name = first_names.setdefault(id(getattr(module, "weight", module)), name)
            module.first_seed = make_key(f"weights of {shared_name}", seed) >> 1

    def __call__(self, module: Any) -> None:
        with torch.no_grad(), _unsharded(module):
            tensors = [item for item in _own_tensors(module) if item.is_floating_point()]
            with torch.random.fork_rng({item.device for item in tensors if item.is_cuda}):
                torch.manual_seed(getattr(module, "first_seed", 0))
                for item in tensors:
                    item.fill_(torch.nan)
                self._fill(module)
            if any(item.isnan().any() for item in _own_tensors(module)):
                raise DataError(f"{type(module).__name__} cannot get its first weights alone. Set init_device to cpu.")


def _own_tensors(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


@contextmanager
def _unsharded(module: nn.Module) -> Iterator[None]:
    """Gives a module whole weights to fill, and then copies them into FSDP2's shards, for any number of ranks alike."""
    shards = {name: item for name, item in module.named_parameters(recurse=False) if isinstance(item, DTensor)}
    for name, shard in shards.items():
        setattr(module, name, nn.Parameter(torch.empty(shard.shape, dtype=shard.dtype, device=shard.device)))
    yield
    for name, shard in shards.items():
        shard.copy_(
            distribute_tensor(getattr(module, name).data, shard.device_mesh, shard.placements, src_data_rank=None)
        )
        setattr(module, name, shard)


def materialise(model: Any) -> None:
    """Gives first weights to a transformers model that was built on the meta device, when FSDP is not there to."""
    for module in model.modules():
        if any(item.is_meta for item in _own_tensors(module)):
            model.param_init_fn(module.to_empty(device="cpu", recurse=False))
    model.tie_weights()
