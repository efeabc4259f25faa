"""Seeding the global generators around users' code, and leaving the caller's as they were."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed_host(key: int) -> None:
    """Seed `random`, NumPy and torch's CPU generator. `torch.manual_seed` would cost twenty times as much."""
    random.seed(key)
    # NumPy and torch run the same generator from 32 bits, so each takes its own half of the key.
    np.random.seed(key >> 32)
    torch.default_generator.manual_seed(key)


def seed_all(key: int) -> None:
    """Seed the host's generators and that of the accelerator in use."""
    seed_host(key)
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


@contextmanager
def borrowed_generators(device: bool = False) -> Iterator[None]:
    saved = save_generators(device)
    try:
        yield
    finally:
        restore_generators(saved)


def next_draws(after_seed: int | None = None) -> tuple[float, ...]:
    """A number from each of the host's generators, by which to tell whether some code has drawn from one."""
    if after_seed is not None:
        seed_host(after_seed)
    return random.random(), np.random.rand(), torch.rand((), dtype=torch.float64, device="cpu").item()
