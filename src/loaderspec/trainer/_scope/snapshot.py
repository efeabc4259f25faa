"""Undoing what running a model does to it."""

import copy
import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.modules.batchnorm import _BatchNorm

from loaderspec.specs._contract import borrowed_generators, restore_states, state_of

_TORCHS_OWN = frozenset(vars(nn.Module())) - {"training", "_buffers"}
_GENERATORS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)
_CONTAINERS = (list, dict, set, deque)
# A longer container is taken for a table, such as a vocabulary, which would be slow to copy in every step.
_MOST_ITEMS = 4096


class Snapshot:
    """The buffers of a model's modules, their other attributes, and the random generators among those."""

    def __init__(self, model: nn.Module) -> None:
        modules = [module for module in model.modules() if not isinstance(module, FullyShardedDataParallel)]
        self._attributes = {module: _attributes_of(module) for module in modules}
        held = [value for attributes in self._attributes.values() for value in attributes.values()]
        self._contents = {
            id(item): (item, copy.copy(item))
            for item in held
            if isinstance(item, _CONTAINERS) and len(item) <= _MOST_ITEMS
        }
        tensors = [*model.buffers(), *filter(_is_a_plain_tensor, held)]
        self._values = [(tensor, tensor.detach().clone()) for tensor in tensors if not nn.parameter.is_lazy(tensor)]
        self._generators = [(item, state_of(item)) for item in held if type(item) in _GENERATORS]

    def restore(self, with_generators: bool = True) -> None:
        for module, attributes in self._attributes.items():
            for name in vars(module).keys() - attributes.keys() - _TORCHS_OWN:
                del vars(module)[name]
            vars(module).update(attributes)
        for container, contents in self._contents.values():
            refill(container, contents)
        for tensor, values in self._values:
            # This goes through `data`, since a backward pass that is still to come would refuse a changed tensor.
            if (tensor.shape, tensor.dtype) == (values.shape, values.dtype):
                tensor.data.copy_(values)
            else:
                tensor.data = values.clone()
        if with_generators:
            restore_states(self._generators)

    def has_changed(self) -> bool:
        """Whether an attribute or a buffer is no longer as it was. A generator of the model's is taken not to be."""
        has_other_values = any(not torch.equal(tensor, values) for tensor, values in self._values)
        return has_other_values or any(self.changed_attributes()) or bool(self._generators) or self._has_other_buffers()

    def _has_other_buffers(self) -> bool:
        return any(self._has_other_items(attributes["_buffers"]) for attributes in self._attributes.values())

    def changed_attributes(self) -> Iterator[tuple[nn.Module, str]]:
        """Yields the attributes that have since been set, or been given other items. Buffers are not among them."""
        for module, attributes in self._attributes.items():
            for name, value in _attributes_of(module).items():
                is_new = name not in attributes or value is not attributes[name]
                if name != "_buffers" and (is_new or self._has_other_items(value)):
                    yield module, name

    def _has_other_items(self, container: Any) -> bool:
        if id(container) not in self._contents:
            return False
        now, then = (item.values() if isinstance(item, dict) else item for item in self._contents[id(container)])
        return list(map(id, now)) != list(map(id, then))


def refill(container: Any, contents: Any) -> None:
    """Replaces a container's contents in place, since something else may hold it too."""
    container.clear()
    if isinstance(container, (list, deque)):
        container.extend(contents)
    else:
        container.update(contents)


def _attributes_of(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _TORCHS_OWN}


def _is_a_plain_tensor(value: Any) -> bool:
    """Returns whether this is a tensor that is neither trained nor a view, whose memory FSDP may have freed."""
    return isinstance(value, torch.Tensor) and not value.requires_grad and not value._is_view()


@contextmanager
def on_trial(model: nn.Module) -> Iterator[None]:
    """Within it the model can be run on any rows without a trace, and BatchNorm treats each row by itself."""
    snapshot = Snapshot(model)
    try:
        for norm in (module for module in model.modules() if isinstance(module, _BatchNorm)):
            norm.eval()
            if norm.running_mean is None:
                like = next(model.parameters())
                norm.running_mean = torch.zeros(norm.num_features, dtype=like.dtype, device=like.device)
                norm.running_var = torch.ones_like(norm.running_mean)
        # A compiled model would be compiled again for these shapes.
        with borrowed_generators(device=True), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        snapshot.restore()
