import itertools
import tracemalloc

import numpy as np
import pytest
from scipy import stats
from support import Noisy, spec_of

from loaderspec import Loader
from loaderspec.specs._order.base import OrderRequest, Share
from loaderspec.specs._order.blocks import BlockOrder, Blocks
from loaderspec.specs._order.permutation import permute, permuted_range
from loaderspec.specs._order.quotas import Dealer
from loaderspec.specs._runtime.migration import _StaggeredLanes


@pytest.mark.parametrize("size", sorted({1, 2, 3} | {2**k + d for k in range(2, 18) for d in (-1, 0, 1)}))
def test_the_order_is_a_bijection(size):
    assert np.array_equal(np.sort(permuted_range(size, key=size)), np.arange(size))


def test_all_orders_of_a_tiny_dataset_are_equally_likely():
    counts = dict.fromkeys(itertools.permutations(range(4)), 0)
    for key in range(12_000):
        counts[tuple(permuted_range(4, key))] += 1
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.parametrize("size", [100, 4097, 8192, 10**6 + 3, 10**10])
def test_rows_and_pairs_of_rows_are_uniform_over_seeds(size):
    rows = np.array([permute(np.array([0, 1, 64]), size, key) for key in range(3000)])
    for first, second in itertools.combinations(rows.T * 5 // size, 2):
        assert stats.chisquare(np.bincount(first * 5 + second, minlength=25)).pvalue > 1e-4
    assert stats.chisquare(np.bincount((rows[:, 0] ^ rows[:, 1]) % 4)).pvalue > 1e-4


@pytest.mark.parametrize("size", [4097, 2**16, 100_003])
def test_one_epoch_has_no_pattern(size):
    rows = permuted_range(size, 7)
    for other in np.arange(size), np.roll(rows, 1), np.roll(rows, 64), permuted_range(size, 8):
        table = np.bincount(rows * 8 // size * 8 + other * 8 // size).reshape(8, 8)
        assert stats.chi2_contingency(table).pvalue > 1e-4


def batch_at(size, seed, epoch, step):
    loader = Loader(spec_of(range(size)), 4, seed=seed)
    loader.seek(epoch, step)
    return next(iter(loader)).tolist()


def test_golden_values_pin_the_stored_order():
    blocks, earlier = (
        kind(Blocks(np.arange(0, 101, 10), 4, "group", is_default=True), OrderRequest(17, True, 8, False))
        for kind in (BlockOrder, _StaggeredLanes)
    )
    found = [
        batch_at(10, 0, 0, 0),
        batch_at(4096, 17, 1, 3),
        batch_at(4097, 17, 1, 3),
        batch_at(10**10, 2**63, 5, 10**9),
        earlier.select(2, [Share(16, 24, 0, 8)])[0].indices.tolist(),
        blocks.select(2, [Share(16, 24, 0, 8)])[0].indices.tolist(),
        Dealer((0.5, 0.3, 0.2)).deal(np.arange(10))[0].tolist(),
        (Loader(spec_of(Noisy(9)), 1, seed=17).peek()[1][0] * 1000).long().tolist(),
    ]
    assert found == [
        [4, 1, 7, 8],
        [2668, 1523, 2240, 892],
        [444, 3478, 3500, 1383],
        [8786408450, 3856732650, 9471602549, 4887403882],
        [32, 21, 39, 48, 81, 64, 87, 4],
        [32, 81, 21, 74, 39, 87, 48, 93],
        [0, 1, 0, 2, 0, 1, 0, 2, 0, 1],
        [131, 488, 310],
    ]


def test_seed_and_epoch_are_not_added():
    assert batch_at(1000, 1, 0, 0) != batch_at(1000, 0, 1, 0)


def test_seeking_in_ten_billion_rows_takes_constant_memory():
    tracemalloc.start()
    rows = batch_at(10**10, 1, 3, 2 * 10**9)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(rows)) == 4
    assert peak < 2 << 20


@pytest.mark.parametrize("seed", range(30))
def test_the_block_order_gives_each_row_once_on_any_split(seed):
    random = np.random.default_rng(seed)
    bounds = np.cumsum([0, 1, *random.integers(0, 40, random.integers(1, 30))])
    size, batch = int(bounds[-1]), int(random.integers(1, 50))
    blocks = Blocks(bounds, int(random.integers(1, 9)), "group" if seed % 2 else "run", is_default=seed % 3 == 0)
    order = BlockOrder(blocks, OrderRequest(seed, True, batch, False))
    spans = [(start, min(start + batch, size)) for start in range(0, size, batch)]
    whole = [rows.indices.tolist() for rows in order.select(1, [Share(a, b, 0, b - a) for a, b in spans])]
    assert sorted(sum(whole, [])) == list(range(size))
    for (a, b), rows in zip(spans, whole):
        assert sorted(rows) == sorted(order.rows_at(1, np.arange(a, b)))
        assert [order.select(1, [Share(a, b, slot, slot + 1)])[0].indices[0] for slot in range(b - a)] == rows
