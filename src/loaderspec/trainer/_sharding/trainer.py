"""The places where Composer's FSDP would train otherwise than one device does."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import composer
from composer import algorithms
from composer.core import State
from composer.utils import FSDPConfig
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from loaderspec._errors import DataError
from loaderspec.callbacks._plugin import sam_optimizer
from loaderspec.trainer._replicas import average_gradients, on_any_rank, saved_buffers, take_rank_zeros
from loaderspec.trainer._sharding.norms import clip_gradients, gradient_norm
from loaderspec.trainer._sharding.optimizers import check_optimizer, like
from loaderspec.trainer._sharding.shards import fsdp1_wrappers, replicated_parameters, reshard
from loaderspec.trainer._sharding.units import FlatUnit, Unit, units_of

_CLIPPING = import_module("composer.algorithms.gradient_clipping.gradient_clipping")


class ShardedTrainer(composer.Trainer):
    """The part of `loaderspec.Trainer` that FSDP turns on."""

    # `ExactTrainer` sets it, and then takes the step's sums itself.
    _is_exact = False

    def __init__(self, **arguments: Any) -> None:
        self._units: list[Unit] = []
        super().__init__(**arguments)
        if self.state.fsdp_enabled:
            self._units = units_of(self.state.model)
            for parameter in replicated_parameters(self.state.model):
                parameter.data = parameter.data.to(self.state.device._device)
        if self.state.fsdp_config_version == 1 and self.state.device.name == "cpu":
            for getter in "get_model_state_dict", "get_optim_state_dict":
                setattr(self.state, getter, _not_offloading(getattr(self.state, getter)))

    def _parse_parallelism_config(self, parallelism_config: Any) -> Any:
        parsed = super()._parse_parallelism_config(parallelism_config)
        if parsed is not None and isinstance(parsed.fsdp, FSDPConfig):
            # Composer's default gives no gradient to adapters on frozen layers, and adds gradients in another order.
            vars(parsed.fsdp).setdefault("activation_checkpointing_reentrant", False)
        return parsed

    def _wrap_model_for_distributed(self, model: Any, optimizers: Any) -> None:
        state, device = self.state, self.state.device._device
        if state.fsdp_config is None:
            super()._wrap_model_for_distributed(model, optimizers)
            return
        for fault, remedy in _faults_in_algorithms(state):
            raise DataError(f"FSDP cannot train with {fault}. {remedy}, or train without FSDP.")
        for optimizer in state.optimizers if state.train_dataloader is not None else ():
            check_optimizer(optimizer, state, self._is_exact)
        tensors = [*model.parameters(), *model.buffers()]
        if not on_any_rank([any(tensor.is_meta for tensor in tensors)], device)[0]:
            # As under DDP. Composer seeds ranks differently, and algorithms have just drawn new layers.
            take_rank_zeros(tensors, device)
        begin_with_state = [optimizer for optimizer in state.optimizers if optimizer.state]
        with _leaving_other_types_whole(model, state):
            super()._wrap_model_for_distributed(model, optimizers)
        for wrapper in fsdp1_wrappers(model):
            _mend_handle(wrapper._handle)
        for optimizer in begin_with_state:
            # Wrapping has cleared it, and some, such as Adagrad, make it only when they are built.
            optimizer.state = like(optimizer, map(dict, optimizer.param_groups)).state

    def _train_loop(self) -> None:
        with self._as_on_one_device() if self.state.fsdp_enabled else nullcontext():
            super()._train_loop()

    @contextmanager
    def _as_on_one_device(self) -> Iterator[None]:
        state = self.state
        for child in state.model.children():
            if isinstance(child, FullyShardedDataParallel):
                # This casts the buffers, which would otherwise happen in the midst of the first step.
                child.check_is_root()
        with ExitStack() as changes:
            changes.enter_context(patch.object(_CLIPPING, "apply_gradient_clipping", self._clip))
            if (sam := sam_optimizer(state)) is not None:
                changes.enter_context(patch.object(sam, "_grad_norm", partial(gradient_norm, state)))
            for unit in self._flat_units:
                changes.enter_context(unit.noting_use())
            yield

    @property
    def _flat_units(self) -> list[FlatUnit]:
        return [unit for unit in self._units if isinstance(unit, FlatUnit)]

    def _clip(self, clipping_type: str, clipping_threshold: float, **_: Any) -> None:
        """Composer clips each of the model's children by its own norm, and scales where it should clip by value."""
        clip_gradients(self.state, clipping_type, clipping_threshold, self._is_exact)

    def _reshard(self) -> None:
        if self._units:
            reshard(self.state.model)

    def _train_batch(self, use_grad_scaling: bool) -> Any:
        # An evaluation may have come before.
        self._reshard()
        return super()._train_batch(use_grad_scaling)

    def _train_microbatch(self, use_grad_scaling: bool, current_batch_size: float, is_final_microbatch: bool) -> Any:
        losses = super()._train_microbatch(use_grad_scaling, current_batch_size, is_final_microbatch)
        if is_final_microbatch:
            # Training metrics may have run the model.
            self._reshard()
            if self._units and not self._is_exact:
                self._agree_on_replicas()
        return losses

    def _agree_on_replicas(self) -> None:
        """Does DDP's work for all that is not sharded, and takes FSDP1's zeros from parameters that nothing used."""
        device = self.state.device._device
        take_rank_zeros(saved_buffers(self.state.model), device)
        average_gradients([item for item in replicated_parameters(self.state.model) if item.requires_grad], device)
        parameters = [(parameter, parameter in unit.used) for unit in self._flat_units for parameter in unit.parameters]
        for (parameter, _), is_used in zip(parameters, on_any_rank([used for _, used in parameters], device)):
            parameter.grad = parameter.grad if is_used else None
        for unit in self._units:
            unit.used.clear()


@contextmanager
def _leaving_other_types_whole(model: nn.Module, state: State) -> Iterator[None]:
    """FSDP lays a block's parameters end to end, which float32 adapters on bfloat16 weights do not allow."""
    frozen = {item.dtype for item in model.parameters() if not item.requires_grad and item.element_size() < 4}
    own = {module: list(module.parameters(recurse=False)) for module in model.modules()}
    others = [module for module, items in own.items() if items and all(item.dtype not in frozen for item in items)]
    if not frozen or not others or not any("lora_" in name for name, _ in model.named_parameters()):
        yield
        return
    device = state.device._device
    for module in others:
        module.to_empty(device=device, recurse=False) if own[module][0].is_meta else module.to(device)
    whole = [item for module in others for item in module.parameters(recurse=False)]
    take_rank_zeros(whole, device)
    if state.fsdp_config_version == 1:
        ignoring: Any = patch.object(state.fsdp_config, "ignored_modules", others)
    else:
        ignoring = patch("composer.distributed.fsdp2.fully_shard", partial(fully_shard, ignored_params=set(whole)))
    with ignoring:
        yield


def _not_offloading(get: Callable[[], Any]) -> Callable[[], Any]:
    """For a checkpoint, FSDP1 moves tensors to the CPU and reuses their memory, which on a CPU is the same."""

    def options(**given: Any) -> StateDictOptions:
        return StateDictOptions(**{**given, "cpu_offload": False})

    return patch("composer.core.state.StateDictOptions", options)(get)


def _mend_handle(handle: Any) -> None:
    """On one rank, FSDP1 leaves the views of a frozen unit in place of its parameters, and then fails on them."""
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
