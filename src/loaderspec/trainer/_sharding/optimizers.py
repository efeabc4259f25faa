"""Trying whether an optimizer does to sharded matrices what it does to whole ones."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from composer.core import State
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.optim import Optimizer

from loaderspec._composer import device_of
from loaderspec._errors import DataError
from loaderspec.trainer._sharding.shards import made_whole

_STEPS = 3
_TOLERANCE = 1e-3
# There are two, which do not divide evenly, since an optimizer may go wrong only where it joins parameters.
_SHAPES = (7, 6), (3, 5)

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
    """Returns how far a few steps move small matrices. Each share of them has its own optimizer, as on a rank."""
    generator, moves = torch.Generator().manual_seed(0), []
    starts, targets = (
        [cut(torch.randn(shape, generator=generator, dtype=torch.float64).to(device)) for shape in _SHAPES]
        for _ in range(2)
    )
    for share, goals in zip(zip(*starts), zip(*targets)):
        moves.append([end - start for start, end in zip(share, _fitted(optimizer, share, goals))])
    return torch.cat([made_whole(part).flatten() for parts in zip(*moves) for part in parts])


def _fitted(optimizer: Optimizer, starts: Sequence[torch.Tensor], goals: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    parameters = [torch.nn.Parameter(start.clone()) for start in starts]
    own = like(optimizer, parameters)

    def closure() -> float:
        for parameter, goal in zip(parameters, goals):
            parameter.grad = (parameter.detach() - goal) ** 3
        return 1.0

    for _ in range(_STEPS):
        closure()
        own.step(closure)
    return [parameter.detach() for parameter in parameters]
