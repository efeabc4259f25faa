"""Sorted data mixes in every slice of a batch, and planning does not grow with the run."""

import tracemalloc
from itertools import pairwise

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from support import spec_of, write_h5
from torch.utils.data import Subset, TensorDataset

from loaderspec import DataError, Loader
from loaderspec.datasets import bucketed, hdf5, mixture, tabular, tokens, weighted
from loaderspec.specs._batch import even_bounds
from loaderspec.specs._order import Blocks, Dealer, InTurns, OrderRequest, Quotas, Share, Stage, quotas
from loaderspec.specs._order.seating import seated

ROWS = 32_000


def sorted_table(folder, **options):
    pyarrow.parquet.write_table(pyarrow.table({"x": np.arange(ROWS)}), folder / "a.parquet", row_group_size=500)
    return tabular.spec(folder / "a.parquet", **options)


SORTED = {
    "small table": sorted_table,
    "table in blocks": lambda folder: sorted_table(folder, order="blocks"),
    "weighted table": lambda folder: weighted.spec(
        sorted_table(folder, order="blocks"), weights=1 + np.arange(ROWS) % 2
    ),
    "mixture": lambda folder: mixture.spec([sorted_table(folder, order="blocks")], weights=[1]),
    "arrays in blocks": lambda folder: hdf5.spec(
        write_h5(folder / "a.h5", x=np.zeros((ROWS, 32))), keys="x", order="blocks"
    ),
}


@pytest.mark.parametrize("name", SORTED)
@pytest.mark.parametrize("batch_size", [256, 1000])
def test_every_microbatch_has_rows_of_both_halves(tmp_path, name, batch_size):
    is_late = np.array(list(Loader(SORTED[name](tmp_path), batch_size).sampler)).reshape(-1, 32) >= ROWS // 2
    assert np.mean(np.abs(is_late.mean(axis=1) - 0.5) < 0.3) > 0.97


def test_a_small_table_is_shuffled_as_a_list_is(tmp_path):
    assert list(Loader(sorted_table(tmp_path), 64).sampler) == list(Loader(spec_of(range(ROWS)), 64).sampler)


@pytest.mark.parametrize("seed", range(20))
def test_a_batch_is_sorted_by_its_benches_places(seed):
    random = np.random.default_rng(seed)
    widths, size = random.integers(1, 3, random.integers(1, 9)), int(random.integers(40, 90))
    seating = InTurns(random.random(len(widths)), widths).restarting(size)
    start, stop = sorted(random.choice(3 * size, 2, replace=False))
    draws = np.arange(start, stop)
    benches = np.append(np.arange(len(widths)), np.flatnonzero(widths == 2))[draws % size % widths.sum()]
    expected = draws[seating.places[benches].argsort(kind="stable")]
    first = int(random.integers(0, len(draws)))
    assert seated(seating, np.array([[start, stop, first, len(draws)]])).tolist() == expected[first:].tolist()


@pytest.mark.parametrize("batch_size", [1000, 1024, 2504])
@pytest.mark.parametrize("unit", ["run", "group"])
def test_a_machine_needs_only_its_own_lanes(batch_size, unit):
    order = Blocks(np.arange(65) * 4000, 64, unit, is_default=True).ordered(OrderRequest(1, True, batch_size))
    for first, last in pairwise(even_bounds(batch_size, 8)):
        shares = [Share(start, start + batch_size, first, last) for start in range(0, 100 * batch_size, batch_size)]
        blocks = {block for rows in order.select(0, shares) for block in (rows.indices // 4000).tolist()}
        assert len(blocks) == 8


def test_a_sources_draws_are_found_again_from_its_own_count():
    dealing = Quotas([Stage(0, (5, 0, 2, 1)), Stage(37, (1, 1, 0, 7))])
    sources, earlier = dealing.deal(draws := np.arange(200))
    for source in range(4):
        assert dealing.draws(source, earlier[sources == source]).tolist() == draws[sources == source].tolist()


def test_a_stage_costs_nothing_before_it_begins(monkeypatch):
    made = []
    monkeypatch.setattr(quotas, "Dealer", lambda weights: made.append(len(weights)) or Dealer(weights))
    stages = [{"start": 1000 * number, "weights": [1, number, 2]} for number in range(1, 50)]
    next(iter(Loader(mixture.spec([spec_of(range(9))] * 3, weights=[1, 1, 1], stages=stages), 3).sampler))
    assert made.count(3) == 1


def test_a_rank_plans_no_other_ranks_rows(tmp_path):
    with (tmp_path / "a.bin").open("wb") as file:
        file.truncate(16 * 10**7 + 2)
    source = tokens.spec(tmp_path / "a.bin", max_seq_len=8, dtype="uint16", order="blocks")

    def peak(world):
        tracemalloc.start()
        next(iter(Loader(mixture.spec([source] * 3, weights=[1, 2, 3]), 8 * world, rank=1, world_size=world).sampler))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(4096) < 2 * peak(8)


@pytest.mark.parametrize("indices", [range(800), list(range(799, -1, -1))])
def test_torchs_subset_keeps_weights(indices):
    rare = torch.arange(1000) % 10 == 0
    balanced = weighted.spec(spec_of(TensorDataset(rare)), balance_by=rare.numpy())
    loader = Loader(balanced._replace(dataset=Subset(balanced.dataset, indices)), 100)
    assert sum(int(batch[0].sum()) for batch in loader) == 400


def test_a_subset_out_of_order_is_refused_around_stages():
    mixed = mixture.spec([spec_of(range(9))] * 2, weights=[1, 1], stages=[{"start": 5, "weights": [1, 2]}])
    with pytest.raises(DataError, match="stages cannot be kept"):
        list(Loader(mixed._replace(dataset=Subset(mixed.dataset, [3, 1, 12])), 1))


@pytest.mark.parametrize("blocks", [3, 7, 15])
def test_an_odd_number_of_blocks_leaves_no_rank_with_one_half(blocks):
    order = Blocks(np.arange(blocks + 1) * 1600, 16, "group", is_default=True).ordered(OrderRequest(0, True, 64))
    for first in range(0, 64, 8):
        shares = [Share(start, start + 64, first, first + 8) for start in range(0, order.size, 64)]
        assert 0.35 < np.mean([rows.indices >= order.size / 2 for rows in order.select(0, shares)]) < 0.65


def test_a_subset_in_a_new_spec_keeps_the_padding_of_bucketed():
    padded = bucketed.spec([torch.ones(size) for size in range(1, 9)], lengths=range(1, 9), pad_values=0)
    assert Loader(spec_of(Subset(padded.dataset, [0, 2, 4])), 3).peek().shape == (3, 5)
