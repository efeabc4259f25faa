"""Seeding the global generators around users' code, and leaving the caller's as they were."""

import ctypes
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from loaderspec.specs._contract.own_generators import owned_by

# The generator's state is 624 words and its place among them. NumPy's own `get_state` copies these one by one.
_MT19937_BYTES = 625 * 4


def seed_host(key: int, owner: Any = None) -> None:
    """Seeds `random`, NumPy and torch's CPU generator. `torch.manual_seed` would cost twenty times as much.

    `owner` is the user's dataset or function that runs next. While a Loader reads, its own generators are seeded too.
    """
    if (owned := owned_by(owner)) is not None:
        owned.seed(key)
    random.seed(key)
    # NumPy and torch run the same generator from 32 bits, so each takes its own half of the key.
    np.random.seed(key >> 32)
    torch.default_generator.manual_seed(key)


def seed_all(key: int, owner: Any = None) -> None:
    """Seeds the host's generators and that of the accelerator in use."""
    seed_host(key, owner)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(key)


def save_generators(device: bool = False) -> tuple[Any, ...]:
    cuda = torch.cuda.get_rng_state() if device and torch.cuda.is_initialized() else None
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), cuda


def restore_generators(saved: tuple[Any, ...]) -> None:
    python, numpy, cpu, cuda = saved
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(cpu)
    if cuda is not None:
        torch.cuda.set_rng_state(cuda)


def mark_of_host() -> tuple[Any, ...]:
    """Returns a value that any draw from the host's generators changes. It is far quicker than `save_generators`."""
    bits: Any = np.random.get_bit_generator()  # type: ignore[attr-defined]
    is_usual = type(bits) is np.random.MT19937
    numpy = ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES) if is_usual else repr(bits.state)
    return random.getstate(), numpy, torch.get_rng_state().numpy().tobytes()


@contextmanager
def borrowed_generators(device: bool = False) -> Iterator[None]:
    saved = save_generators(device)
    try:
        yield
    finally:
        restore_generators(saved)


def next_draws(after_seed: int | None = None, owner: Any = None) -> tuple[Any, ...]:
    """Draws from each of the host's generators and marks the owner's, to tell whether other code has drawn."""
    if after_seed is not None:
        seed_host(after_seed, owner)
    mark = "" if (owned := owned_by(owner)) is None else owned.mark()
    return random.random(), np.random.rand(), torch.rand((), dtype=torch.float64, device="cpu").item(), mark
