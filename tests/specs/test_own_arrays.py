"""The quick ways through users' datasets give what torch's DataLoader gives."""

import signal

import numpy as np
import pytest
import torch
from support import spec_of
from torch.utils._pytree import tree_flatten
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset, TensorDataset, default_collate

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


CELLS = {
    "arrays": lambda at: np.full((2, 3), at, np.float16).T,
    "arrays of two dtypes": lambda at: np.full(2, at, np.int64 if at % 2 else np.float32),
    "arrays without axes": np.array,
    "whole numbers and fractions": lambda at: at / 2 if at % 2 else at,
    "fractions and whole numbers": lambda at: at if at % 2 else at / 2,
    "truth values": lambda at: at > 1,
    "members": lambda at: signal.Signals(at + 1),
    **{kind.__name__: kind for kind in (int, float, np.uint8, np.int16, np.int32, np.int64, np.float32, np.float64)},
}


@pytest.mark.parametrize("name", CELLS)
def test_rows_of_arrays_and_numbers_are_collated_as_torch_does(name):
    rows = [(CELLS[name](at), {"again": CELLS[name](at)}) for at in range(4)]
    torch.testing.assert_close(Loader(spec_of(rows, shuffle=False), 4).peek(), default_collate(rows), rtol=0, atol=0)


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
