"""The quick ways through users' datasets give what torch's DataLoader gives."""

import random

import numpy as np
import pytest
import torch
from support import global_batches, no_warnings, spec_of
from torch.utils._pytree import tree_flatten
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset, TensorDataset

from loaderspec import DataError, Loader
from loaderspec.datasets import mixture
from loaderspec.specs._contract import reader_of

X, Y = torch.arange(66.0).view(11, 2, 3), torch.arange(11)
PAIRS = TensorDataset(X, Y)
AT_ONCE = {
    "tensor": X.transpose(1, 2).bfloat16(),
    "array": np.asfortranarray(X.numpy())[::-1],
    "scalars": np.arange(11, dtype=np.int16),
    "pairs": PAIRS,
    "pairs of arrays": StackDataset(X.numpy(), Y.numpy() > 4),
    "subset": Subset(Subset(PAIRS, [9, 2, 2, -1, 0, 5]), torch.tensor([3, 1, 0, 2, 5])),
    "concat": ConcatDataset([Subset(PAIRS, range(3)), Subset(PAIRS, []), PAIRS]),
    "stack": ConcatDataset([StackDataset(pair=PAIRS, y=Y.numpy())] * 2),
}
BY_ROW = {
    "two dtypes": ConcatDataset([X, X.double()]),
    "subclass": type("Doubled", (TensorDataset,), {"__getitem__": lambda self, at: 2 * self.tensors[0][at]})(X),
    "masked": np.ma.masked_array(Y.numpy()),
}


@pytest.mark.parametrize("name", AT_ONCE | BY_ROW)
def test_batches_are_torchs(name):
    dataset = (AT_ONCE | BY_ROW)[name]
    assert reader_of(dataset).batched == (name in AT_ONCE)
    loader = Loader(spec_of(dataset), 4, seed=1)
    expected = DataLoader(dataset, 4, sampler=list(loader.sampler))
    for ours, theirs in zip(loader, expected, strict=True):
        assert tree_flatten(ours)[1] == tree_flatten(theirs)[1]
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_write_shows_in_the_next_batch_and_a_batch_is_a_copy():
    labels = torch.zeros(4)
    batches = iter(Loader(spec_of(labels, shuffle=False), 2))
    next(batches).fill_(7)
    labels += 1
    assert (next(batches).tolist(), labels.tolist()) == ([1, 1], [1] * 4)


def test_a_row_that_is_not_there_is_named_and_dtypes_widen_across_specs():
    with pytest.raises(DataError, match="Row 1 could not be read"):
        Loader(spec_of(Subset(PAIRS, [0, 11])), 2).peek()
    assert Loader(mixture.spec([spec_of(X), spec_of(X.double())], weights=[1, 1]), 22).peek().dtype == torch.float64


class Plain:
    is_random = False

    def __len__(self):
        return 300

    def __getitem__(self, index):
        return index


class Mistaken(Plain):
    def __getitem__(self, index):
        return random.random()


def test_a_dataset_that_draws_nothing_is_not_seeded_for_each_row(monkeypatch):
    seeds, seed = [], random.seed
    monkeypatch.setattr(random, "seed", lambda key: seeds.append(key) or seed(key))
    with no_warnings():
        assert sorted(torch.cat(list(Loader(spec_of(Plain()), 10))).tolist()) == list(range(300))
    assert len(seeds) < 5


class Rarely(Plain):
    def __getitem__(self, index):
        return np.random.rand() if index == 250 else 0.0


class ByItsOwn(Plain):
    rng = np.random.default_rng()

    def __getitem__(self, index):
        return self.rng.random()


@pytest.mark.parametrize("kind", [Mistaken, Rarely, ByItsOwn])
def test_one_that_only_says_so_is_seeded_all_the_same(kind):
    honest = type(kind.__name__, (), {name: getattr(kind, name, None) for name in ("__len__", "__getitem__", "rng")})
    with no_warnings():
        found = global_batches(spec_of(kind(), shuffle=False), 100, world=2)
    assert found == global_batches(spec_of(honest(), shuffle=False), 100)


class Large:
    def __len__(self):
        return 96

    def __getitem__(self, index):
        return torch.full((20_000 + 9000 * (index // 32),), index)


def test_a_workers_memory_is_used_again_but_never_while_a_part_of_a_batch_is_kept():
    kept, files = [], set()
    with Loader(spec_of(Large(), shuffle=False), 2, num_workers=1) as loader:
        for step, batch in enumerate(loader.epochs(2)):
            assert batch.unique().tolist() == [2 * step % 96, 2 * step % 96 + 1]
            kept += [(step, batch[1, -5:].numpy())] * (step % 10 == 0)
            with open("/proc/self/maps") as maps:
                files |= {line.split()[5] for line in maps if "/torch_" in line and "shm" in line}
    assert [row.tolist() for _, row in kept] == [[2 * step % 96 + 1] * 5 for step, _ in kept]
    assert 0 < len(files) < 48
