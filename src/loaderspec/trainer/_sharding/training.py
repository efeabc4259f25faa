"""The places where Composer's FSDP would train otherwise than one device does."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from composer import algorithms
from composer.core import State
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from loaderspec._composer import (
    clipping_with,
    device_of,
    keep_from_offloading,
    leaving_whole,
    sam_norm_from,
    sam_optimizer,
)
from loaderspec._errors import DataError
from loaderspec.trainer._replicas import (
    average_gradients,
    drop_unused_gradients,
    on_any_rank,
    saved_buffers,
    take_rank_zeros,
)
from loaderspec.trainer._sharding.norms import clip_gradients, gradient_norm
from loaderspec.trainer._sharding.optimizers import check_optimizer, like
from loaderspec.trainer._sharding.shards import fsdp1_wrappers, replicated_parameters, reshard
from loaderspec.trainer._sharding.units import FlatUnit, units_of


@contextmanager
def wrapping_in_fsdp(state: State, model: nn.Module, to_the_bit: bool) -> Iterator[None]:
    """Surrounds Composer's wrapping of the model: refuses what FSDP would train wrongly, and mends what it leaves."""
    for fault, remedy in _faults_in_algorithms(state):
        raise DataError(f"FSDP cannot train with {fault}. {remedy}, or train without FSDP.")
    for optimizer in state.optimizers if state.train_dataloader is not None else ():
        check_optimizer(optimizer, state, to_the_bit)
    tensors, device = [*model.parameters(), *model.buffers()], device_of(state)
    if not on_any_rank([any(tensor.is_meta for tensor in tensors)], device)[0]:
        # DDP does this too. Composer seeds ranks differently, and algorithms have just drawn new layers.
        take_rank_zeros(tensors, device)
    begin_with_state = [optimizer for optimizer in state.optimizers if optimizer.state]
    with _leaving_other_types_whole(model, state):
        yield
    for wrapper in fsdp1_wrappers(model):
        _mend_handle(wrapper._handle)
    for optimizer in begin_with_state:
        # Wrapping has cleared the state, and some optimizers, such as Adagrad, make it only when they are built.
        optimizer.state = like(optimizer, map(dict, optimizer.param_groups)).state


class Sharding:
    """Makes a wrapped model train as it would on one device. Without FSDP it has no `units`."""

    def __init__(self, state: State, to_the_bit: bool) -> None:
        self._state, self._to_the_bit = state, to_the_bit
        self.units = units_of(state.model) if state.fsdp_enabled else []
        self._flat_units = [unit for unit in self.units if isinstance(unit, FlatUnit)]
        for parameter in replicated_parameters(state.model) if state.fsdp_enabled else ():
            parameter.data = parameter.data.to(device_of(state))
        if state.fsdp_config_version == 1 and state.device.name == "cpu":
            keep_from_offloading(state)

    @contextmanager
    def training(self) -> Iterator[None]:
        state = self._state
        for child in state.model.children():
            if isinstance(child, FullyShardedDataParallel):
                # This casts the buffers, which would otherwise happen in the midst of the first step.
                child.check_is_root()
        with ExitStack() as changes:
            if state.fsdp_enabled:
                # Composer clips each of the model's children by its own norm, and scales where it should clip by value.
                changes.enter_context(clipping_with(partial(clip_gradients, state, to_the_bit=self._to_the_bit)))
                if (sam := sam_optimizer(state)) is not None:
                    changes.enter_context(sam_norm_from(sam, partial(gradient_norm, state)))
            for unit in self._flat_units:
                changes.enter_context(unit.noting_use())
            yield

    def reshard(self) -> None:
        if self.units:
            reshard(self._state.model)

    def agree_on_replicas(self) -> None:
        """Does DDP's work for all that is not sharded, and drops the zero gradients that FSDP1 gives unused weights."""
        model, device = self._state.model, device_of(self._state)
        take_rank_zeros(saved_buffers(model), device)
        average_gradients([item for item in replicated_parameters(model) if item.requires_grad], device)
        parameters = [parameter for unit in self._flat_units for parameter in unit.parameters]
        drop_unused_gradients(parameters, {item for unit in self._flat_units for item in unit.used}, device)
        self.forget_use()

    def forget_use(self) -> None:
        for unit in self.units:
            unit.used.clear()


@contextmanager
def _leaving_other_types_whole(model: nn.Module, state: State) -> Iterator[None]:
    """Keeps float32 adapters on bfloat16 weights out of FSDP, whose blocks must have one dtype."""
    frozen = {item.dtype for item in model.parameters() if not item.requires_grad and item.element_size() < 4}
    own = {module: list(module.parameters(recurse=False)) for module in model.modules()}
    others = [module for module, items in own.items() if items and all(item.dtype not in frozen for item in items)]
    if not frozen or not others or not any("lora_" in name for name, _ in model.named_parameters()):
        yield
        return
    device = device_of(state)
    for module in others:
        module.to_empty(device=device, recurse=False) if own[module][0].is_meta else module.to(device)
    whole = [item for module in others for item in module.parameters(recurse=False)]
    take_rank_zeros(whole, device)
    with leaving_whole(state, others, whole):
        yield


def _mend_handle(handle: Any) -> None:
    """Keeps FSDP1 on one rank from leaving views in place of a frozen unit's parameters, on which it then fails."""
    if handle._use_orig_params and not handle.uses_sharded_strategy and not handle.flat_param.requires_grad:
        use_views = handle._use_unsharded_views
        handle._use_unsharded_views = lambda as_params: use_views(as_params=True)


def _faults_in_algorithms(state: State) -> Iterator[tuple[str, str]]:
    for algorithm in state.algorithms:
        if isinstance(algorithm, algorithms.GradientClipping) and algorithm.clipping_type not in ("norm", "value"):
            yield f"{algorithm.clipping_type} clipping, which needs each parameter whole", "Clip by norm or by value"
        elif isinstance(algorithm, (algorithms.EMA, algorithms.SWA)):
            yield f"{type(algorithm).__name__}, whose copy of the weights is not saved or kept by shard", "Leave it out"
        elif isinstance(algorithm, algorithms.ChannelsLast) and state.fsdp_config_version == 2:
            yield "ChannelsLast, whose layout FSDP2 cannot shard", "Leave it out"
