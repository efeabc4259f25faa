"""Saving the global generators, and putting them back.

This is done around every batch of a user's dataset. Python and NumPy make an object of each of a state's 625 numbers,
which takes as long as reading a hundred light rows, so their bytes are copied instead.
"""

import ctypes
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

PYTHONS_GENERATOR: Any = random.random.__self__  # type: ignore[attr-defined]

# A Mersenne Twister is 624 words and its place among them. Python's has them right after the header of its object.
_STATE_BYTES = 625 * 4
assert random.Random.__mro__[1].__basicsize__ - object.__basicsize__ in (_STATE_BYTES, _STATE_BYTES + 4)
_Words = ctypes.c_char * _STATE_BYTES
PYTHONS_WORDS = _Words.from_address(id(PYTHONS_GENERATOR) + object.__basicsize__)

Restore = Callable[[], None]


def save_generators(device: bool = False) -> Restore:
    """Returns a function that puts the generators back as they are now. With `device`, the accelerator's too."""
    python, kept_normal = PYTHONS_WORDS.raw, PYTHONS_GENERATOR.gauss_next
    restore_numpy, cpu = _save_numpy(), torch.default_generator.get_state()
    cuda = torch.cuda.get_rng_state() if device and torch.cuda.is_initialized() else None

    def restore() -> None:
        PYTHONS_WORDS.raw, PYTHONS_GENERATOR.gauss_next = python, kept_normal
        restore_numpy()
        torch.default_generator.set_state(cpu)
        if cuda is not None:
            torch.cuda.set_rng_state(cuda)

    return restore


@contextmanager
def borrowed_generators(device: bool = False) -> Iterator[None]:
    """Leaves the generators after the block as they were before it."""
    restore = save_generators(device)
    try:
        yield
    finally:
        restore()


def mark_of_host() -> tuple[Any, ...]:
    """Returns a value for each of Python's, NumPy's and torch's generators, which changes when that one moves."""
    bits: Any = np.random.get_bit_generator()  # type: ignore[attr-defined]
    numpy = words_of(bits).raw if type(bits) is np.random.MT19937 else repr(bits.state)
    return PYTHONS_WORDS.raw, numpy, mark_of_torch()


def mark_of_torch() -> bytes:
    state = torch.default_generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.nbytes)


def words_of(bits: np.random.MT19937) -> "ctypes.Array[ctypes.c_char]":
    """Returns the memory that holds a NumPy generator's state."""
    return _Words.from_address(bits.ctypes.state_address)


def _save_numpy() -> Restore:
    bits: Any = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is not np.random.MT19937:
        return partial(np.random.set_state, np.random.get_state(legacy=False))
    words = words_of(bits)
    saved = words.raw
    # Normal draws come in pairs. One that does not move the generator was kept from the last pair.
    normal = np.random.standard_normal()
    was_kept = words.raw == saved

    def restore() -> None:
        # This forgets any draw that is kept now.
        np.random.set_bit_generator(bits)  # type: ignore[attr-defined]
        words.raw = saved
        if was_kept:
            np.random.set_state(np.random.get_state(legacy=False) | {"has_gauss": 1, "gauss": normal})

    restore()
    return restore
