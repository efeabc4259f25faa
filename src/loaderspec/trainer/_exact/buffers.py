"""Buffers that a forward pass changes. Every microbatch starts from those of the step's start, on whatever rank."""

from typing import NamedTuple, TypeGuard

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from loaderspec.trainer._exact.exchange import Terms

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Statistics:
    """The running statistics of normalisation layers, which end as if one device had run the microbatches in turn.

    An update is linear, so what is left of a microbatch's move at the step's end is known, and can be summed.
    """

    def __init__(self, model: nn.Module) -> None:
        self._norms = {
            f"statistics of {name}": module
            for name, module in model.named_modules()
            if _keeps_statistics(module) and module.training
        }
        self.at_start: Terms = {name: _packed(norm) for name, norm in self._norms.items()}

    def moves(self, span: range, count: int) -> Terms:
        """Returns what the microbatches that have just run, `span` of `count`, will have added by the step's end."""
        moves = {}
        for name, norm in self._norms.items():
            moves[name] = move = _packed(norm) - self.at_start[name]
            # A layer may be called several times in each. Instance norms do not count their calls.
            earlier, calls = self.at_start[name][-1], (move[-1] / max(1, len(span))).clamp(min=1)
            if norm.momentum is None:
                move[:-1] *= (earlier + calls * len(span)) / (earlier + calls * count)
            else:
                move[:-1] *= (1 - norm.momentum) ** (calls * (count - span.stop))
        return moves

    def restore(self) -> None:
        for name, norm in self._norms.items():
            _unpack(self.at_start[name], norm)

    def add(self, moves: Terms) -> None:
        for name in self._norms.keys() & moves.keys():
            _unpack(_packed(self._norms[name]) + moves[name], self._norms[name])


def _keeps_statistics(module: nn.Module) -> TypeGuard[_NormBase]:
    return isinstance(module, _NormBase) and all(getattr(module, key) is not None for key in _STATISTICS)


def _packed(norm: _NormBase) -> torch.Tensor:
    """Returns a layer's statistics as one flat tensor, in double precision, which holds the count exactly."""
    return torch.cat([getattr(norm, key).reshape(-1).double() for key in _STATISTICS])


def _unpack(packed: torch.Tensor, norm: _NormBase) -> None:
    buffers = [getattr(norm, key) for key in _STATISTICS]
    for buffer, values in zip(buffers, packed.split([buffer.numel() for buffer in buffers])):
        # This goes through `data`, since a backward pass that is still to come would refuse a changed buffer.
        buffer.data.copy_(values.view_as(buffer))


class _Buffer(NamedTuple):
    module: nn.Module
    key: str
    tensor: torch.Tensor | None
    at_start: torch.Tensor | None

    @property
    def now(self) -> torch.Tensor | None:
        return getattr(self.module, self.key)

    @property
    def has_changed(self) -> bool:
        if self.now is not self.tensor:
            # One that is not saved is a cache, such as rotary angles, whose size the module remembers elsewhere.
            return self.key not in self.module._non_persistent_buffers_set
        return self.now is not None and self.at_start is not None and not torch.equal(self.now, self.at_start)

    def assign(self, value: torch.Tensor | None) -> None:
        """Sets the buffer, in place if the value fits, since other modules may hold the same tensor."""
        tensor = self.tensor
        if tensor is None or value is None or (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
            tensor = None if value is None else value.clone()
        else:
            tensor.detach().copy_(value)
        setattr(self.module, self.key, tensor)


class OtherBuffers:
    """All other buffers. How they move is unknown, so the first microbatch's values stand, like rank 0's in DDP."""

    def __init__(self, model: nn.Module) -> None:
        self._buffers = {
            f"{name}.{key}": _Buffer(module, key, tensor, None if tensor is None else tensor.detach().clone())
            for name, module in model.named_modules()
            for key, tensor in module._buffers.items()
            if not (key in _STATISTICS and _keeps_statistics(module))
        }

    def changes(self) -> dict[str, torch.Tensor | None]:
        return {
            name: None if buffer.now is None else buffer.now.detach().to("cpu", copy=True)
            for name, buffer in self._buffers.items()
            if buffer.has_changed
        }

    def restore(self) -> None:
        for buffer in self._buffers.values():
            if buffer.has_changed:
                buffer.assign(buffer.at_start)

    def apply(self, changes: dict[str, torch.Tensor | None], device: torch.device) -> None:
        for name, value in changes.items():
            self._buffers[name].assign(None if value is None else value.to(device))
