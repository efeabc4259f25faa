"""Finding out why a pipeline is not repeatable, by running each of its stages twice."""

import random
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from loaderspec.diagnostics._comparing import differing_field
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch import copied
from loaderspec.specs._contract import borrowed_generators, reader_of, seed_host
from loaderspec.specs._order import Rows

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


def likely_cause(spec: DataloaderSpec, rows: Rows | None, otherwise: str) -> str:
    """Names the stage that gives two results for the same rows, and the remedy. If none does, returns `otherwise`."""
    if rows is None:
        return f"the stream owns a random generator or other state, or {otherwise}"
    reader = reader_of(spec.dataset, spec.collate_fn)

    def run(function: Any, given: Any, key: int) -> Any:
        seed_host(key)
        return copied(function(copied(given)))

    with borrowed_generators():
        given = reader.fetch(rows)
        if differing_field(copied(given), reader.fetch(rows)):
            fix = "Draw from random, numpy.random or torch, which are seeded for each row"
            return f"{_state_of('the dataset', spec.dataset)}. {fix}"
        for name, function in (
            ("collate_fn", None if reader.batched else reader.collate_fn or default_collate),
            ("prefetch_fn", spec.prefetch_fn),
        ):
            if function is None:
                continue
            result = run(function, given, 1)
            if any(differing_field(result, run(function, given, 1)) for _ in range(3)):
                return f"{_state_of(name, function)}. Make it a pure function of its argument"
            if any(differing_field(result, run(function, given, key << 32 | key)) for key in range(2, 6)):
                return f"{name} is random, and is seeded by step and rank, not by row. Move that into __getitem__"
            given = result
    return otherwise


def _state_of(name: str, holder: Any) -> str:
    owned = [key for key, value in getattr(holder, "__dict__", {}).items() if isinstance(value, _GENERATORS)]
    if owned:
        return f"{name} owns a random generator (RNG), .{owned[0]}"
    return f"{name} is stateful: it keeps state between calls, such as a counter or an RNG of its own"
