"""Checksums of gradients and weights by module. Each is a sum over the numbers, so sharding does not change it."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
from composer.core import State
from composer.utils import dist
from torch._utils import _flatten_dense_tensors

from loaderspec._composer import device_of
from loaderspec._weight_names import WRAPPERS
from loaderspec.trainer._sharding import Unit, local_part

_NUMBERS_AT_ONCE = 1 << 22
# What each later copy of a parameter is multiplied by. Any large odd number would do.
_OF_A_COPY = 0x2545F491


class ModuleChecksums:
    """Works out this rank's terms, on its device. `names` are the modules that have trained parameters of their own."""

    def __init__(self, state: State, units: Sequence[Unit]) -> None:
        trained = {WRAPPERS.sub("", name): item for name, item in state.model.named_parameters() if item.requires_grad}
        # A parameter that the model holds directly stands for itself.
        owners = [name.rpartition(".")[0] or name for name in trained]
        numbers = {name: number for number, name in enumerate(dict.fromkeys(owners))}
        self.names, self._device, self._parameters = list(numbers), device_of(state), list(trained.values())
        shards = {parameter: unit.shards for unit in units for parameter in unit.parameters}
        self._owners = torch.tensor([numbers[name] for name in owners], device=self._device)
        self._factors = torch.tensor([_factor(shards.get(item, 1)) for item in self._parameters], device=self._device)

    def of_gradients(self) -> torch.Tensor:
        """Returns a sum for each parameter, for `by_module`."""
        return self._of(
            [local_part(item).new_empty(0) if item.grad is None else local_part(item.grad) for item in self._parameters]
        )

    def of_weights(self) -> torch.Tensor:
        return self._of(list(map(local_part, self._parameters)))

    @torch.no_grad()
    def _of(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat([_sums(group).to(self._device) for group in _groups(tensors)])

    def by_module(self, sums: Sequence[torch.Tensor]) -> torch.Tensor:
        """Returns the terms of each module in turn, for each of the sums by parameter."""
        totals = torch.zeros(len(sums), len(self.names), dtype=torch.int64, device=self._device)
        return totals.index_add_(1, self._owners, torch.stack(list(sums)) * self._factors) % 2**32


def _factor(shards: int) -> int:
    """Returns what this rank's term is multiplied by, so that copies which agree count once, and any other shows."""
    copies = dist.get_world_size() // shards
    return (1 - _OF_A_COPY * (copies - 1)) % 2**32 if dist.get_global_rank() < shards else _OF_A_COPY


def _groups(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Yields small tensors of one type together, since each operation has a fixed cost."""
    for _, alike in groupby(tensors, lambda tensor: (tensor.dtype, tensor.device)):
        group, size = list[torch.Tensor](), 0
        for tensor in alike:
            if (size := size + tensor.numel()) > _NUMBERS_AT_ONCE and group:
                yield group
                group, size = [], tensor.numel()
            group.append(tensor)
        yield group


def _sums(group: list[torch.Tensor]) -> torch.Tensor:
    """Returns the sum of each tensor's scrambled bits, in 32 bits."""
    size = group[0].element_size()
    bits = _flatten_dense_tensors(group).view({1: torch.int8, 2: torch.int16}.get(size, torch.int32))
    if len(group) == 1:
        parts = [_scrambled(part).sum(dtype=torch.int32) for part in bits.split(_NUMBERS_AT_ONCE)]
        return torch.stack(parts).sum(0, keepdim=True, dtype=torch.int32)
    counts = np.array([tensor.numel() for tensor in group]) * max(1, size // 4)
    if bits.is_cpu and counts.all():
        # One call, where torch needs one for each tensor.
        return torch.from_numpy(np.add.reduceat(_scrambled(bits).numpy(), counts.cumsum() - counts, dtype=np.int32))
    return torch.stack([part.sum(dtype=torch.int32) for part in _scrambled(bits).split(counts.tolist())])


def _scrambled(bits: torch.Tensor) -> torch.Tensor:
    """Maps 32 bits one to one, and keeps 0. A change to one number always shows in a sum, and several seldom cancel."""
    bits = bits.int()
    return torch.addcmul(bits, bits, bits, value=2)
