"""Tensors whose values are fetched only when they are first read."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map_only

from loaderspec._errors import DataError

_DESCRIPTIONS = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "layout")),
    *(getattr(torch.Tensor, name).__get__ for name in ("is_cuda", "is_cpu", "is_sparse", "is_nested")),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "__len__", "is_floating_point")),
}


class Deferred(torch.Tensor):
    """A tensor that knows its shape, dtype and device, and passes any other use on to the one that `fetch` gives."""

    fetch: Callable[[], torch.Tensor]

    @staticmethod
    def __new__(
        cls: Any, fetch: Callable[[], torch.Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Any:
        tensor = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)  # type: ignore[attr-defined]
        tensor.fetch = cache(fetch)
        return tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in _DESCRIPTIONS and Unreadable not in types:
            return torch._C._disabled_torch_function_impl(function, types, arguments, keywords or {})
        return function(*fetched(arguments), **fetched(keywords or {}))

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        """Fetches for TorchScript, which does not call `__torch_function__`."""
        arguments, keywords = tree_map_only(Deferred, lambda tensor: tensor.fetch().detach(), (arguments, keywords))
        return function(*arguments, **(keywords or {}))


def fetched(node: Any) -> Any:
    """Returns a nested value with real tensors in place of deferred ones."""
    return tree_map_only(Deferred, lambda tensor: tensor.fetch(), node)


class Unreadable(Deferred):
    """Stands for a field that cannot be had for the whole batch. That is a fault only if it is read."""

    @staticmethod
    def __new__(cls: Any, fault: str) -> Any:
        def refuse() -> NoReturn:
            raise DataError(f'With loss_scope="batch", {fault}')

        return Deferred.__new__(cls, refuse, (), torch.float32, torch.device("cpu"))

    def __getattr__(self, name: str) -> Any:
        """Refuses any attribute, since the field that this stands for may be of any type."""
        if name.startswith("_"):
            raise AttributeError(name)
        return self.fetch()
