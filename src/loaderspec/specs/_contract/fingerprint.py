"""Recognising data by what it holds, so that a resume on other data is refused."""

import hashlib
import json
from collections.abc import Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from loaderspec.specs._batch.trees import ARRAYS, children

_ROWS_SAMPLED = 256


def fingerprint_of(dataset: Any) -> dict[str, Any]:
    """Facts about a dataset that are known without running its `__getitem__`."""
    facts: dict[str, Any] = {"rows": len(dataset)} if isinstance(dataset, Sized) else {}
    if callable(getattr(dataset, "fingerprint", None)):
        own = dataset.fingerprint()
        facts.update(own if isinstance(own, dict) else {"content": own})
    elif isinstance(dataset, TensorDataset):
        facts["content"] = digest([spread(tensor) for tensor in dataset.tensors])
    elif isinstance(dataset, Subset):
        facts["content"] = digest([spread(dataset.indices), fingerprint_of(dataset.dataset)])
    elif isinstance(dataset, ConcatDataset):
        facts["content"] = digest([fingerprint_of(part) for part in dataset.datasets])
    elif type(dataset) in (list, tuple, range) or isinstance(dataset, ARRAYS):
        facts["content"] = digest(spread(dataset))
    return json.loads(json.dumps(facts))


def spread(rows: Any) -> Any:
    """Rows from all along a sequence or array."""
    return rows[:: max(1, len(rows) // _ROWS_SAMPLED)]


def digest(value: Any) -> str:
    """A short hash of nested arrays and plain values that is the same in every process."""
    hasher = hashlib.sha256()
    _feed(hasher, value)
    return hasher.hexdigest()[:16]


def _feed(hasher: Any, value: Any) -> None:
    if isinstance(value, torch.Tensor):
        hasher.update(f"{value.dtype}{tuple(value.shape)}".encode())
        hasher.update(value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        _feed(hasher, value.tolist())
    elif isinstance(value, (np.ndarray, np.generic)):
        hasher.update(f"{value.dtype}{value.shape}".encode() + value.tobytes())
    elif value is None or isinstance(value, (str, bytes, int, float, range)):
        hasher.update(repr(value).encode() + b",")
    elif (parts := children(value)) is not None:
        hasher.update(b"(")
        for key in sorted(parts, key=str):
            hasher.update(f"{key}:".encode())
            _feed(hasher, parts[key])
        hasher.update(b")")
    elif hasattr(value, "__array_interface__"):
        _feed(hasher, np.asarray(value))
    else:
        # The repr of an arbitrary object may hold its address.
        hasher.update(type(value).__name__.encode())


def differences(
    saved: dict[str, Any], current: dict[str, Any], wording: str = "{key} was {0!r} and is now {1!r}"
) -> list[str]:
    changed = [key for key in {**saved, **current} if saved.get(key) != current.get(key)]
    return [wording.format(saved.get(key), current.get(key), key=key) for key in changed]
