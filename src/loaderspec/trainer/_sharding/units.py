"""FSDP's units, which are the groups of parameters that it gathers and reduces together, behind one interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional

from loaderspec.specs._batch import leaves
from loaderspec.trainer._sharding.shards import fsdp1_wrappers, parameters_of

# A receiver gets a backward pass's whole gradient for a unit, a row for each shard. It must not keep the tensor.
Receiver = Callable[[torch.Tensor], None]


class Unit(ABC):
    """One of FSDP's units.

    Attributes:
        parameters: Those of its parameters that are trained, as the optimizer sees them.
        used: Those that have had a gradient since the set was last cleared.
        shards: The number of ranks that hold one copy between them.
        replicas: The ranks that hold the same shard as this one. None if there is only one copy.
        dtype: The dtype of the gradient that the optimizer gets.
    """

    parameters: list[torch.Tensor]
    shards: int
    replicas: dist.ProcessGroup | None
    dtype: torch.dtype

    def __init__(self) -> None:
        self.used: set[torch.Tensor] = set()

    @abstractmethod
    @contextmanager
    def diverted_to(self, receiver: Receiver) -> Iterator[None]:
        """Within it, gradients go to `receiver`, and FSDP does not sum them."""

    @abstractmethod
    def set_gradient(self, shard: torch.Tensor) -> None:
        """Gives the parameters their gradients, from the sum of this rank's rows of what a receiver was given."""


def units_of(model: nn.Module) -> list[Unit]:
    """Returns the model's units that have something to train."""
    groups = (
        module._get_fsdp_state()._fsdp_param_group for module in model.modules() if isinstance(module, FSDPModule)
    )
    units = [*map(FlatUnit, fsdp1_wrappers(model)), *map(_DTensorUnit, filter(None, groups))]
    return [unit for unit in units if unit.parameters]


class FlatUnit(Unit):
    """A unit of FSDP1."""

    def __init__(self, wrapper: Any) -> None:
        super().__init__()
        self._wrapper, self._flat = wrapper, wrapper._handle.flat_param
        self.parameters = [item for item in parameters_of(wrapper) if item.requires_grad]
        self.dtype = self._flat.dtype
        is_sharded = wrapper._handle.uses_sharded_strategy
        self.shards = wrapper.world_size if is_sharded else 1
        self.replicas = getattr(wrapper, "_inter_node_pg", None) if is_sharded else wrapper.process_group

    @contextmanager
    def noting_use(self) -> Iterator[None]:
        """Keeps `used` up to date. FSDP1 itself cannot tell a parameter without a gradient from one with zeros."""

        def watch_views(*_: Any) -> None:
            for parameter, view in zip(parameters_of(self._wrapper), self._flat._tensors or [self._flat]):
                if parameter not in self.used and view is not None and view.requires_grad:
                    view.register_hook(partial(self._note, parameter))

        with self._wrapper.module.register_forward_pre_hook(watch_views):
            yield

    def _note(self, parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self.used.add(parameter)

    @contextmanager
    def diverted_to(self, receiver: Receiver) -> Iterator[None]:
        def divert(_: Any, whole: torch.Tensor, shard: torch.Tensor | None = None) -> None:
            receiver(whole.view(self.shards, -1))
            (whole if shard is None else shard).zero_()

        # `register_comm_hook` refuses hybrid sharding, and cannot be undone.
        earlier, self._wrapper._comm_hook = self._wrapper._comm_hook, divert
        try:
            yield
        finally:
            self._wrapper._comm_hook = earlier

    def set_gradient(self, shard: torch.Tensor) -> None:
        self._flat.grad.copy_(shard)


class _DTensorUnit(Unit):
    """A unit of FSDP2."""

    def __init__(self, group: Any) -> None:
        super().__init__()
        self._group = group
        self._members = [member for member in group.fsdp_params if member.sharded_param.requires_grad]
        self.parameters = [member.sharded_param for member in self._members]
        self.dtype = (self.parameters or [group.fsdp_params[0].sharded_param])[0].dtype
        self.shards = group.mesh_info.shard_mesh_size
        self.replicas = getattr(group.mesh_info, "replicate_process_group", None)
        self._widths = [member.padded_sharded_param_size.numel() for member in self._members]
        self._is_awaited = False

    @contextmanager
    def diverted_to(self, receiver: Receiver) -> Iterator[None]:
        group, self._is_awaited = self._group, False
        group.post_backward = partial(self._after_backward, group.post_backward, receiver)
        group._register_post_backward_hook = self._await_backward
        try:
            yield
        finally:
            del group.post_backward, group._register_post_backward_hook

    def _await_backward(self, arguments: Any, keywords: Any) -> tuple[Any, Any]:
        """Hooks the end of the backward pass. FSDP2's own hook adds a node, which reorders the sums of gradients."""
        if torch.is_grad_enabled() and not self._is_awaited:
            # Of several calls, the first is the last to be differentiated.
            self._is_awaited = True
            inputs = [leaf for _, leaf in leaves([arguments, keywords]) if getattr(leaf, "grad_fn", None) is not None]
            torch.autograd.graph.register_multi_grad_hook(inputs, self._group.post_backward, mode="any")
        return arguments, keywords

    @torch.no_grad()
    def _after_backward(self, reshard: Callable[[], None], receiver: Receiver, *_: Any) -> None:
        self._is_awaited = False
        gradients = [self._take_gradient(member) for member in self._members]
        reshard()
        if (sample := next((item for item in gradients if item is not None), None)) is None:
            return
        flat = (sample.new_empty(0) if item is None else item.reshape(-1) for item in gradients)
        # Adding -0.0 changes no number.
        rows = [
            functional.pad(item, (0, self.shards * width - len(item)), value=-0.0).view(self.shards, width)
            for item, width in zip(flat, self._widths)
        ]
        receiver(torch.cat(rows, dim=1))

    def _take_gradient(self, member: Any) -> torch.Tensor | None:
        whole = getattr(member, "_unsharded_param", None)
        if whole is None or whole.grad is None:
            return None
        gradient, whole.grad = whole.grad, None
        self.used.add(member.sharded_param)
        return gradient

    def set_gradient(self, shard: torch.Tensor) -> None:
        for member, padded in zip(self._members, shard.split(self._widths)):
            own = padded[: member.sharded_size.numel()].view(member.sharded_size)
            member.sharded_param.grad = member.to_sharded_dtensor(own)
