"""Seeding rows for only those global generators that a dataset uses, since seeding costs more than a light row does.

The draws are those that seeding all three would give. The generators that are left out are watched, and rows that use
one after all are read again.
"""

import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from loaderspec.specs._batch import Sample
from loaderspec.specs._contract.borrowing import PYTHONS_GENERATOR, PYTHONS_WORDS, mark_of_torch, words_of
from loaderspec.specs._contract.seeding import SEEDERS, Seeder, seed_host
from loaderspec.specs._order import Rows

# Reads rows, and calls each of the seeders with a row's key before it reads that row.
ReadRows = Callable[[Rows, Sequence[Seeder]], list[Sample]]

_ROWS_TRIED = 32
# Beside a row that takes this long, seeding is not worth sparing.
_HEAVY_SECONDS = 300e-6

_one_watch = threading.Lock()
_looked_at: set[str] = set()


class RowSeeder:
    """Learns which global generators a dataset uses, and seeds its rows for those.

    Attributes:
        used: Their names in `SEEDERS`.
    """

    def __init__(self) -> None:
        self.used: set[str] = set()
        self._seconds_of_tried: list[float] = []

    def read(self, read_rows: ReadRows, rows: Rows) -> list[Sample]:
        """Returns the rows' samples. It leaves the global generators changed."""
        # Another thread may be watching, or a dataset that this one is read within.
        if self.used == SEEDERS.keys() or not _one_watch.acquire(blocking=False):
            return read_rows(rows, list(SEEDERS.values()))
        try:
            tried = min(len(rows), _ROWS_TRIED - len(self._seconds_of_tried))
            samples = [self._tried(read_rows, rows[at : at + 1]) for at in range(tried)]
            return samples + self._sparingly(read_rows, rows[tried:]) if tried < len(rows) else samples
        finally:
            _one_watch.release()

    def _tried(self, read_rows: ReadRows, row: Rows) -> Sample:
        """Reads one of the first rows with every generator seeded, so that most datasets never have one read twice."""
        with self._watching(int(row.keys[0])):
            began = time.perf_counter()
            [sample] = read_rows(row, [SEEDERS[name] for name in self.used])
            self._seconds_of_tried.append(time.perf_counter() - began)
        if len(self._seconds_of_tried) == _ROWS_TRIED and np.median(self._seconds_of_tried) > _HEAVY_SECONDS:
            self.used.update(SEEDERS)
        return sample

    def _sparingly(self, read_rows: ReadRows, rows: Rows) -> list[Sample]:
        """Reads rows until a reading has used no generator but those that were seeded for it."""
        while True:
            seeded = set(self.used)
            try:
                with self._watching():
                    samples = read_rows(rows, [SEEDERS[name] for name in seeded])
                if self.used == seeded:
                    return samples
            except Exception:
                # Otherwise it may have come of a wrong draw.
                if self.used == seeded:
                    raise

    @contextmanager
    def _watching(self, key: int | None = None) -> Iterator[None]:
        """Adds to `used` the generators that the block draws from or looks at. With a `key`, it seeds all first."""
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if type(bits) is not np.random.MT19937:
            # The stand-in would give other draws.
            self.used.add("numpy")
        if "python" not in self.used:
            PYTHONS_GENERATOR.__class__ = _NotingRandom
        if "numpy" not in self.used:
            np.random.set_bit_generator(_NOTING_NUMPY)  # type: ignore[attr-defined]
        if "torch" not in self.used:
            torch.random.default_generator = _NotingTorch()  # type: ignore[assignment]
        try:
            if key is not None:
                seed_host(key)
            before = _marks()
            _looked_at.clear()
            try:
                yield
            finally:
                self.used.update(_looked_at, (name for name, old, new in zip(SEEDERS, before, _marks()) if old != new))
        finally:
            PYTHONS_GENERATOR.__class__, torch.random.default_generator = random.Random, torch.default_generator
            np.random.set_bit_generator(bits)  # type: ignore[attr-defined]


def _marks() -> tuple[bytes, ...]:
    return PYTHONS_WORDS.raw, _NOTING_NUMPYS_WORDS.raw, mark_of_torch()


# A generator's state does not give away code that copies it, or that draws and then puts it back, as
# `torch.random.fork_rng` does. Such code has to ask for the state, and these stand-ins note that.


class _NotingRandom(random.Random):
    def __getattribute__(self, name: str) -> Any:
        _looked_at.add("python")
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        _looked_at.add("python")
        super().__setattr__(name, value)


class MT19937(np.random.MT19937):
    """It has its base's name, by which NumPy knows the kind of a state."""

    def __getattribute__(self, name: str) -> Any:
        _looked_at.add("numpy")
        return super().__getattribute__(name)


class _NotingTorch:
    """Is what torch's own functions get. Code that takes the generator itself is found by `Holdings`."""

    def __getattr__(self, name: str) -> Any:
        _looked_at.add("torch")
        return getattr(torch.default_generator, name)


_NOTING_NUMPY = MT19937(0)
_NOTING_NUMPYS_WORDS = words_of(_NOTING_NUMPY)
