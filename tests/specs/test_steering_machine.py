"""A run is changed, killed and moved at random, and each source's rows are held against an independent count."""

import json
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings, strategies
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from support import spec_of

from loaderspec import Loader
from loaderspec.datasets import bucketed, mixture

SIZES = {"a": 13, "b": 7, "c": 22, "d": 5, "e": 31}
FIRST_ID = {name: 100 * number for number, name in enumerate(SIZES)}
OWNER = {FIRST_ID[name] + row: name for name, size in SIZES.items() for row in range(size)}

weightings = strategies.lists(
    strategies.tuples(strategies.sampled_from(list(SIZES)), strategies.integers(1, 5)),
    min_size=1,
    unique_by=lambda pair: pair[0],
).map(dict)
batch_sizes, worlds = strategies.integers(2, 5), strategies.integers(1, 3)


def source(name):
    return spec_of([{"id": FIRST_ID[name] + row, "input_ids": torch.ones(1)} for row in range(SIZES[name])])


class Run(RuleBasedStateMachine):
    """`seen` has each source's rows in the run that counts: a kill takes back those since the last save."""

    sorting = None

    @initialize(weights=weightings, size=batch_sizes, drop_last=strategies.booleans(), is_bare=strategies.booleans())
    def begin(self, weights, size, drop_last, is_bare):
        self.weights, self.size, self.drop_last, self.world = weights, size, drop_last, 1
        self.is_bare = is_bare and len(weights) == 1
        self.seen, self.state = {name: [] for name in SIZES}, None
        self.start(strict=True)
        self.save()

    def spec(self):
        if self.is_bare:
            # By itself, a dataset with drop_last leaves out the end of each pass.
            spec = source(next(iter(self.weights)))
        else:
            sources = {name: source(name) for name in self.weights}
            spec = mixture.spec(sources, weights=self.weights, drop_last=self.drop_last)
        if self.sorting is None:
            return spec
        lengths = [1 + row % 4 for name in self.weights for row in range(SIZES[name])]
        return bucketed.spec(spec, lengths=lengths, pad_values={"input_ids": 0}, **self.sorting)

    def start(self, strict):
        spec = self.spec()
        self.loaders = [Loader(spec, self.size, seed=3, rank=rank, world_size=self.world) for rank in range(self.world)]
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            for loader in self.loaders if self.state else ():
                loader.load_state_dict(json.loads(self.state), strict=strict)
        assert not [str(item.message) for item in said if strict or "lose or repeat" in str(item.message)]
        self.batches = [iter(loader.epochs(10**6)) for loader in self.loaders]

    def step(self):
        ids = [row for batches in self.batches for row in next(batches)["id"].tolist()]
        for row in ids:
            assert self.weights[OWNER[row]]
            self.seen[OWNER[row]].append(row - FIRST_ID[OWNER[row]])
        return ids

    @rule(steps=strategies.integers(1, 12))
    def train(self, steps):
        drawn = Counter(OWNER[row] for _ in range(steps) for row in self.step())
        for name, weight in self.weights.items() if self.sorting is None else ():
            assert abs(drawn[name] - drawn.total() * weight / sum(self.weights.values())) <= 3

    @rule()
    def save(self):
        [self.state] = {json.dumps(loader.state_dict()) for loader in self.loaders}
        self.saved = {name: list(rows) for name, rows in self.seen.items()}, dict(self.weights), self.size, self.is_bare

    @rule(world=worlds)
    def kill(self, world):
        seen, self.weights, self.size, self.is_bare = self.saved
        self.seen, self.world = {name: list(rows) for name, rows in seen.items()}, world
        self.start(strict=True)

    @rule(world=worlds)
    def a_resume_gives_what_the_unbroken_run_does(self, world):
        self.save()
        unbroken = [self.step() for _ in range(9)]
        self.kill(world)
        assert [self.step() for _ in range(9)] == unbroken

    @rule(weights=weightings, size=batch_sizes, world=worlds, is_bare=strategies.booleans())
    def steer(self, weights, size, world, is_bare):
        self.save()
        if self.sorting is not None:
            weights = weights | {name: 0 for name in self.weights if name not in weights}
        was_bare, self.is_bare = self.is_bare, is_bare and len(weights) == 1
        # One bare dataset in place of another is no steering.
        self.is_bare &= not was_bare or weights.keys() == self.weights.keys()
        self.weights, self.size, self.world = weights, size, world
        self.start(strict=False)

    @precondition(lambda self: self.sorting is not None and 0 in self.weights.values())
    @rule()
    def drop_what_has_no_weight(self):
        self.step()
        self.steer_to({name: weight for name, weight in self.weights.items() if weight})

    def steer_to(self, weights):
        self.save()
        self.weights = weights
        self.start(strict=False)

    @invariant()
    def every_pass_has_each_row_once(self):
        for name, rows in self.seen.items() if self.sorting is None else ():
            for first in range(0, len(rows), SIZES[name]):
                assert len(set(one_pass := rows[first : first + SIZES[name]])) == len(one_pass), (name, rows)

    def teardown(self):
        """A sort moves rows within an epoch, so those are counted once all sources have drawn what they were owed."""
        if self.sorting is None or not hasattr(self, "loaders"):
            return
        self.is_bare = False
        self.steer_to(SIZES)
        last_epoch = self.loaders[0].epoch + 12
        while self.loaders[0].epoch < last_epoch:
            self.step()
        for name, rows in self.seen.items():
            assert np.ptp(np.bincount(rows, minlength=SIZES[name])) <= 1, name


class BucketedRun(Run):
    sorting = {}


class BudgetedRun(Run):
    sorting = {"max_tokens": 9}


@pytest.mark.parametrize("machine", [Run, BucketedRun, BudgetedRun])
@pytest.mark.slow_except("Run")
def test_no_row_is_lost_or_repeated(machine):
    examples = 60 if machine is Run else 15
    machine.TestCase.settings = settings(
        max_examples=examples,
        stateful_step_count=15,
        deadline=None,
        derandomize=True,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    machine.TestCase().runTest()
