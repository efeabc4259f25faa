"""Seeding the global generators, and those that users' code owns."""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
import torch

from loaderspec._errors import NotTheRowsFaultError
from loaderspec.specs._contract.holdings import Holdings
from loaderspec.specs._contract.spec import DataloaderSpec
from loaderspec.specs._order import make_key

_MOST_GENERATORS = 500

_Result = TypeVar("_Result")
# Each generator with a state of it.
States = list[tuple[Any, Any]]
Seeder = Callable[[int], object]

SEEDERS: dict[str, Seeder] = {
    "python": random.seed,
    # NumPy and torch run the same generator from 32 bits, so each takes its own half of the key.
    "numpy": lambda key: np.random.seed(key >> 32),
    # `torch.manual_seed` would cost twenty times as much.
    "torch": torch.default_generator.manual_seed,
}


def seed_host(key: int, owner: Any = None) -> None:
    """Seeds `random`, NumPy and torch's CPU generator.

    `owner` is the user's dataset or function that runs next. While a Loader reads, its own generators are seeded too.
    """
    if (owned := owned_by(owner)) is not None:
        owned.seed(key)
    for seed in SEEDERS.values():
        seed(key)


def seed_all(key: int, owner: Any = None) -> None:
    """Seeds the host's generators and that of the accelerator in use."""
    seed_host(key, owner)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(key)


def next_draws(after_seed: int | None = None, owner: Any = None) -> tuple[Any, ...]:
    """Draws from each of the host's generators and marks the owner's, to tell whether other code has drawn."""
    if after_seed is not None:
        seed_host(after_seed, owner)
    mark = "" if (owned := owned_by(owner)) is None else owned.mark()
    return random.random(), np.random.rand(), torch.rand((), dtype=torch.float64, device="cpu").item(), mark


class Owned:
    """The generators of one object, each with a stream of draws of its own."""

    def __init__(self, owner: Any) -> None:
        self.owner, self._has_run = owner, False
        self._find()

    def _find(self) -> None:
        self._holdings = Holdings(self.owner)
        self.generators = self._holdings.generators
        if len(self.generators) > _MOST_GENERATORS:
            raise NotTheRowsFaultError(
                f"{type(self.owner).__name__} holds over {_MOST_GENERATORS} random generators, such as "
                f"{[*self.generators][-1]}, and each would have to be seeded for every row. Let its parts share one."
            )

    @property
    def takes_torchs_generator(self) -> bool:
        return self._holdings.takes_torchs_generator

    def seed(self, key: int) -> None:
        for path, generator in self.generators.items():
            _seed(generator, make_key(path, key))

    def states(self) -> States:
        return [(generator, state_of(generator)) for generator in self.generators.values()]

    def mark(self) -> str:
        """Returns a short hash of the generators' states, which any draw changes, or "" if there is no generator."""
        states = [_plain(state) for _, state in self.states()]
        return hashlib.sha256(repr(states).encode()).hexdigest()[:16] if states else ""

    def has_gained(self) -> bool:
        """Whether the owner, which has just run, has made a new generator, as many do on first use."""
        if self._has_run and not self._holdings.may_have_grown:
            return False
        known, self._has_run = self.generators, True
        self._find()
        return any(known.get(path) is not generator for path, generator in self.generators.items())


class OwnGenerators:
    """Remembers who owns which generators. Datasets may change between passes, so each pass has a new one.

    Within `run` or `lent`, `seed_host(key, owner)` seeds that owner's generators along with the global ones.
    """

    def __init__(self) -> None:
        self._known: dict[int, Owned] = {}
        self._in_use: dict[int, Owned] = {}
        self._saved: States = []
        self._has_gained = False

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process has other objects.
        return OwnGenerators, ()

    def of(self, owner: Any) -> Owned:
        if (owned := self._in_use.get(id(owner))) is None:
            if (owned := self._known.get(id(owner))) is None:
                owned = self._known[id(owner)] = Owned(owner)
            self._in_use[id(owner)] = owned
            self._saved += owned.states() if owned.generators else ()
        return owned

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Lets the block seed owners' generators, and puts their states back afterwards."""
        token = _current.set(self)
        try:
            yield
            self._has_gained = bool([owned for owned in self._in_use.values() if owned.has_gained()])
        finally:
            _current.reset(token)
            restore_states(self._saved[::-1])
            self._in_use, self._saved = {}, []

    def run(self, read: Callable[..., _Result], *arguments: Any) -> _Result:
        """Calls `read`, and again if that made a generator, which it then drew from unseeded."""
        with self.lent():
            result = read(*arguments)
        if not self._has_gained:
            return result
        with self.lent():
            return read(*arguments)


_current: ContextVar[OwnGenerators | None] = ContextVar("own generators", default=None)


def owned_by(owner: Any) -> Owned | None:
    """Returns an owner's generators, or None outside a Loader's reads, where they are left to run on unseeded."""
    current = _current.get()
    return None if current is None or owner is None else current.of(owner)


def owns_generators(spec: DataloaderSpec) -> bool:
    """Whether its data or its functions hold a generator now. One that is made on first use is not known yet."""
    return bool(Holdings((spec.dataset, spec.collate_fn, spec.prefetch_fn)).generators)


def restore_states(states: States) -> None:
    for generator, state in states:
        if isinstance(generator, random.Random):
            generator.setstate(state)
        elif isinstance(generator, (torch.Generator, np.random.RandomState)):
            generator.set_state(state)
        else:
            _bits_of(generator).state = state


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return _bits_of(generator).state


def _seed(generator: Any, key: int) -> None:
    """Seeds a generator in place, since others may hold it too. How a key becomes a state is a stored format."""
    if isinstance(generator, random.Random):
        generator.seed(key)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(key)
    elif not isinstance(generator, np.random.RandomState):
        bits = _bits_of(generator)
        bits.state = type(bits)(key).state
    elif (kind := type(generator._bit_generator)) is np.random.MT19937:  # noqa: SLF001
        generator.seed(key >> 32)
    else:
        generator.set_state(np.random.RandomState(kind(key)).get_state(legacy=False))


def _bits_of(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return [_plain(part) for part in state.values()]
    if isinstance(state, tuple):
        # This is Python's state: a version, the numbers, and a normal draw that is kept for the next call.
        return hash(state[1]), state[2]
    return hashlib.sha256(np.asarray(state).tobytes()).digest() if hasattr(state, "shape") else state
