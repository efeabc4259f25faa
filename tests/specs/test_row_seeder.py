"""Rows are seeded only for the generators that they use, and draw what they would if all were seeded."""

import copy
import random
from random import getstate, setstate

import numpy as np
import pytest
import torch
from support import spec_of
from torch import default_generator as torchs_own

from loaderspec import DataError, Loader
from loaderspec.specs._contract import borrowed_generators, reader_of, seed_host, seeding
from loaderspec.specs._contract.seeding import OwnGenerators
from loaderspec.specs._order import Rows

ROWS = Rows(np.arange(300), np.random.default_rng(0).integers(2**63, size=300).astype(np.uint64))


def putting_back(save, draw, restore):
    state, drawn = save(), draw()
    restore(state)
    return drawn


def forked():
    with torch.random.fork_rng():
        return torch.rand(()).item()


def then_seeding(draw, seed):
    drawn = draw()
    seed(0)
    return drawn


DRAWS = {
    "python": random.random,
    "python's normal": lambda: random.gauss(0, 1),
    "numpy": np.random.rand,
    "numpy's normal": np.random.randn,
    "torch": lambda: torch.randn(()).item(),
    "one, and then another": lambda: np.random.rand() if random.random() < 0.5 else torch.rand(()).item(),
    "python, put back": lambda: putting_back(getstate, random.random, setstate),
    "numpy, put back": lambda: putting_back(np.random.get_state, np.random.rand, np.random.set_state),
    "torch, put back": forked,
    "torch's own, put back": lambda: putting_back(torchs_own.get_state, torch.rand(()).item, lambda _: None),
    "a copy of python's": lambda: copy.deepcopy(random.random.__self__).random(),
    "a word of numpy's": lambda: int(np.random.get_state()[1][0]),
    "torch's seed": torch.initial_seed,
    "torch's own seed": lambda: torch.default_generator.initial_seed(),
    "torch's own seed, imported": lambda: torchs_own.initial_seed(),
    "python, and a fixed seed": lambda: then_seeding(random.random, random.seed),
    "numpy, and a fixed seed": lambda: then_seeding(np.random.rand, np.random.seed),
    "torch, and a fixed seed": lambda: then_seeding(lambda: torch.rand(()).item(), torch.manual_seed),
}


class Drawing:
    def __init__(self, draw=None, rows=range(300)):
        self.draw, self.rows, self.reads = draw, rows, 0

    def __len__(self):
        return 300

    def __getitem__(self, index):
        self.reads += 1
        return self.draw() if self.draw and index in self.rows else 0


def read(dataset):
    reader, own = reader_of(dataset).dataset, OwnGenerators()
    samples = []
    for start in range(0, 300, 50):
        with borrowed_generators():
            samples += own.run(reader.samples, ROWS[start : start + 50])
    return samples


@pytest.mark.parametrize("rows", [range(300), [7], [40, 41], [199, 250]], ids=["all", "early", "soon", "late"])
@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_those_of_seeding_every_generator_for_every_row(name, rows):
    dataset, expected = Drawing(DRAWS[name], rows), []
    for index, key in enumerate(ROWS.keys.tolist()):
        seed_host(key)
        expected.append(dataset[index])
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(0)
    assert read(dataset) == expected


@pytest.mark.parametrize("name", ["python", "numpy", "torch", None])
def test_other_generators_are_not_seeded_and_no_row_is_read_twice(name, monkeypatch):
    seeded, dataset = [], Drawing(DRAWS.get(name))
    for each, seed in seeding.SEEDERS.items():
        monkeypatch.setitem(seeding.SEEDERS, each, lambda key, each=each, seed=seed: (seeded.append(each), seed(key)))
    read(dataset)
    assert dataset.reads == 300
    assert {each for each in seeded if seeded.count(each) > 50} == {name} - {None}


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
@pytest.mark.parametrize("normals", [0, 1])
def test_the_programs_own_draws_go_on_as_if_nothing_had_been_read(bits, normals, request):
    def draws(between):
        np.random.set_bit_generator(bits(1))
        seed_host(5)
        for _ in range(normals):
            random.gauss(0, 1), np.random.randn(), torch.randn((), dtype=torch.float64)
        between()
        return [DRAWS[name]() for name in ("python's normal", "numpy's normal", "torch") * 2]

    usual = np.random.get_bit_generator()
    request.addfinalizer(lambda: np.random.set_bit_generator(usual))
    dataset = Drawing(lambda: sum(DRAWS[name]() for name in ("python's normal", "numpy's normal", "torch")), [199])
    assert draws(lambda: list(Loader(spec_of(dataset), 50))) == draws(lambda: None)


def test_an_error_is_named_and_leaves_no_stand_in_behind():
    bits = np.random.get_bit_generator()
    with pytest.raises(DataError, match="Row 199 could not be read"):
        read(Drawing(lambda: 1 / 0, [199]))
    assert np.random.get_bit_generator() is bits and torch.random.default_generator is torchs_own
    assert type(random.random.__self__) is random.Random


def test_an_error_that_only_an_unseeded_draw_would_give_is_not_raised():
    seed_host(int(ROWS.keys[199]))
    due = random.random()
    assert read(Drawing(lambda: 1 / (random.random() == due), [199]))[199] == 1
