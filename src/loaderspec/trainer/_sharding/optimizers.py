"""Trying whether an optimizer does to a sharded matrix what it does to a whole one."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from composer.core import State
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.optim import Optimizer

from loaderspec._composer import device_of
from loaderspec._errors import DataError

_STEPS = 3
_TOLERANCE = 1e-3

# Makes the tensors that stand for a matrix.
Cut = Callable[[torch.Tensor], list[torch.Tensor]]


def like(optimizer: Optimizer, parameters: Iterable[Any]) -> Optimizer:
    """Returns a new optimizer of the same class and settings."""
    accepted = inspect.signature(type(optimizer)).parameters
    settings = {name: value for name, value in optimizer.defaults.items() if name in accepted}
    return type(optimizer)(parameters, **settings)


def check_optimizer(optimizer: Optimizer, state: State, to_the_bit: bool) -> None:
    """Refuses an optimizer that moves a matrix otherwise in FSDP1's flat stretches or FSDP2's DTensors than whole."""
    device = device_of(state)
    try:
        expected = _movement(optimizer, lambda matrix: [matrix], device)
    except Exception:
        # One that cannot be made again from its settings cannot be tried.
        return
    cut = _over_mesh(state) if state.fsdp_config_version == 2 and not to_the_bit else _into_stretches
    with suppress(Exception):
        if (_movement(optimizer, cut, device) - expected).norm() <= _TOLERANCE * expected.norm():
            return
    raise DataError(
        f"{type(optimizer).__name__} does not update a parameter's shards as it would the whole parameter, so under "
        "FSDP the run would depend on the ranks. Use an optimizer that works value by value, such as AdamW, or train "
        "without FSDP."
    )


def _into_stretches(matrix: torch.Tensor) -> list[torch.Tensor]:
    return list(matrix.flatten().tensor_split([11]))


def _over_mesh(state: State) -> Cut:
    placements = [*[Replicate()] * (state.device_mesh.ndim - 1), Shard(0)]
    return lambda matrix: [distribute_tensor(matrix, state.device_mesh, placements, src_data_rank=None)]


def _movement(optimizer: Optimizer, cut: Cut, device: torch.device) -> torch.Tensor:
    """Returns how far a few steps move a small matrix, each part of which has its own optimizer, as on a rank."""
    start, target = torch.randn(2, 8, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64).to(device)
    ends = []
    for values, goal in zip(cut(start), cut(target)):
        parameter = torch.nn.Parameter(values.clone())
        own = like(optimizer, [parameter])

        def closure(parameter: Any = parameter, goal: torch.Tensor = goal) -> float:
            parameter.grad = (parameter.detach() - goal) ** 3
            return 1.0

        for _ in range(_STEPS):
            closure()
            own.step(closure)
        ends.append((parameter.full_tensor() if isinstance(parameter, DTensor) else parameter).detach().flatten())
    return torch.cat(ends) - start.flatten()
