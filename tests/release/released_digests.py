"""What is recorded of a case: digests of its order and its batches, and a state from the middle of an epoch."""

import hashlib
import json
from collections.abc import Mapping
from itertools import islice

import numpy as np
import torch
from released_inputs import HERE

STATE_EPOCH = 1


def stored(name):
    return json.loads((HERE / f"{name}.json").read_text(encoding="utf-8"))


def describe(value):
    """A batch as plain values, with each array as its kind, dtype, shape and a hash."""
    if isinstance(value, Mapping):
        return {key: describe(value[key]) for key in sorted(value)}
    if isinstance(value, (list, tuple)):
        return [describe(item) for item in value]
    if not isinstance(value, (torch.Tensor, np.ndarray)):
        return value
    array = value.numpy() if isinstance(value, torch.Tensor) else value
    if array.dtype.kind == "f":
        # Hundredths, because the last bits of a float may depend on the CPU.
        array = np.rint(array.astype(np.float64) * 100).astype(np.int64)
    return f"{value.dtype} {tuple(value.shape)} {hashlib.sha256(array.tobytes()).hexdigest()}"


def digest(value):
    return hashlib.sha256(repr(describe(value)).encode()).hexdigest()[:12]


def step_count(case, loader):
    return case.stream_steps or len(loader)


def middle_step(case, loader):
    return step_count(case, loader) // 2


def batch_digests(case, loader, epoch):
    """By step: the epoch's first two batches, two from its middle, and its last."""
    middle, last = middle_step(case, loader), step_count(case, loader) - 1
    steps = sorted({0, 1, middle, middle + 1, last})
    # A stream is read in one go, as each seek would replay it.
    runs = [(0, last + 1)] if case.stream_steps else [(0, 2), (middle, 2), (last, 1)]
    found = {}
    for start, count in runs:
        loader.seek(epoch, start)
        for step, batch in enumerate(islice(loader, count), start):
            if step in steps:
                found[step] = digest(batch)
    return {f"step {step}": found[step] for step in steps}


def golden(case, spec):
    """The digests of each of a case's epochs."""
    epochs = {}
    for epoch in case.epochs:
        found = epochs[f"epoch {epoch}"] = {}
        with case.loader(spec) as loader:
            if not case.stream_steps:
                found["steps"] = len(loader)
            if case.pins_rows and not case.stream_steps:
                loader.set_epoch(epoch)
                found["rows"] = digest(np.fromiter(loader.sampler, np.int64))
            if case.pins_batches:
                found.update(batch_digests(case, loader, epoch))
    return epochs


def state_at_middle(case, spec):
    """The state whose next batch is the middle step's."""
    with case.loader(spec) as loader:
        middle = middle_step(case, loader)
        start = 0 if case.stream_steps else middle - 1
        loader.seek(STATE_EPOCH, start)
        return [loader.state_dict() for _ in islice(loader, middle - start)][-1]
