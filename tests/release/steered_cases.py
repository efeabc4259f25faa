"""Runs that are steered. `python steered_cases.py` with a release on the path prints its states and the rows before."""

import json
import tempfile
from itertools import islice
from pathlib import Path

import h5py
import numpy as np

from loaderspec import Loader
from loaderspec.datasets import bucketed, mixture, tokens

ROWS = 1200


def corpus(folder, first, **options):
    """Each row begins with its own number, counted from `first`."""
    with h5py.File(path := Path(folder, f"{first}.h5"), "w") as file:
        file["data"] = np.repeat(np.arange(first, first + ROWS + 1), 32)[:-31].astype(np.uint16)
    return tokens.spec(path, max_seq_len=32, drop_last=False, **options)


def by_length(spec):
    return bucketed.spec(spec, lengths=np.arange(len(spec.dataset)) % ROWS % 7 + 1)


def spec_of_case(name, folder, is_steered):
    """Steered, it has a new source in front, and other weights."""
    options = {"order": "blocks"} if "blocks" in name else {}
    sources = [corpus(folder, first, **options) for first in ([0] if "bare" in name else [0, 2000])]
    sources = [corpus(folder, 4000)] * is_steered + sources
    weights = [1] * len(sources) if is_steered else [3, 1]
    spec = sources[0] if len(sources) == 1 else mixture.spec(sources, weights=weights)
    return by_length(spec) if "bucketed" in name else spec


CASES = "bare", "bare in blocks", "bare bucketed", "mixture", "mixture in blocks", "mixture bucketed"


def rows_in(loader, steps):
    return [row for batch in islice(loader.epochs(9), steps) for row in batch["input_ids"][:, 0].tolist()]


if __name__ == "__main__":
    found = {}
    for case in CASES:
        with tempfile.TemporaryDirectory() as temporary:
            loader = Loader(spec_of_case(case, temporary, is_steered=False), 10, seed=5)
            found[case] = {"rows": rows_in(loader, 3), "state": loader.state_dict()}
    print(json.dumps(found))
