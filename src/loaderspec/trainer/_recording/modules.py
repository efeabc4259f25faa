"""Checksums of gradients and weights by module. Each is a sum over the numbers, so sharding does not change it."""

from collections.abc import Iterator, Sequence

import torch
from composer.core import State
from composer.utils import dist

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
        return self._of([parameter.grad for parameter in self._parameters])

    def of_weights(self) -> torch.Tensor:
        return self._of(self._parameters)

    @torch.no_grad()
    def _of(self, tensors: Sequence[torch.Tensor | None]) -> torch.Tensor:
        nothing = torch.empty(0, dtype=torch.int32, device=self._device)
        bits = [nothing if tensor is None else _bits_of(local_part(tensor)).to(self._device) for tensor in tensors]
        sums = torch.stack([each for group in _groups(bits) for each in _sums(group)])
        totals = torch.zeros(len(self.names), dtype=torch.int64, device=self._device)
        return totals.index_add_(0, self._owners, sums * self._factors) % 2**32


def _factor(shards: int) -> int:
    """Returns what this rank's term is multiplied by, so that copies which agree count once, and any other shows."""
    copies = dist.get_world_size() // shards
    return (1 - _OF_A_COPY * (copies - 1)) % 2**32 if dist.get_global_rank() < shards else _OF_A_COPY


def _bits_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view({1: torch.int8, 2: torch.int16}.get(tensor.element_size(), torch.int32))


def _groups(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Yields small tensors together, since each operation has a fixed cost."""
    group, size = list[torch.Tensor](), 0
    for tensor in tensors:
        if group and size + tensor.numel() > _NUMBERS_AT_ONCE:
            yield group
            group, size = [], 0
        group.append(tensor)
        size += tensor.numel()
    yield group


def _sums(group: list[torch.Tensor]) -> list[torch.Tensor]:
    if len(group) == 1:
        parts = [_scrambled(part).sum(dtype=torch.int32) for part in group[0].split(_NUMBERS_AT_ONCE)]
        return [torch.stack(parts).sum(dtype=torch.int32)]
    return [
        part.sum(dtype=torch.int32) for part in _scrambled(torch.cat(group)).split([item.numel() for item in group])
    ]


def _scrambled(bits: torch.Tensor) -> torch.Tensor:
    """Maps 32 bits one to one, and 0 to 0. A change to one number always shows in a sum, and several seldom cancel."""
    bits = bits.int()
    folded = (bits >> 16).bitwise_and_(0xFFFF).bitwise_xor_(bits)
    return folded.addcmul_(folded, folded, value=2)
