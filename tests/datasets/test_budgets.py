"""Many sources and many rows stay within what one process and one machine may hold."""

import gc
import tracemalloc

import h5py
import numpy as np
import pyarrow.parquet
import pytest
import torch
from support import spec_of
from writers import numbered_ids, write_mds_tokens

from loaderspec import DataError, Loader
from loaderspec._formats import budget
from loaderspec._operations import values
from loaderspec.datasets import concat, hdf5, mapped, mixture, split, tabular, tokens, weighted
from loaderspec.specs._contract import check_held_out
from loaderspec.specs._order import permutation


def mapped_from(folder):
    """The bytes of each mapping that this process has of a file there."""
    with open("/proc/self/maps") as lines:
        spans = [line.split()[0].split("-") for line in lines if str(folder) in line]
    return [int(stop, 16) - int(start, 16) for start, stop in spans]


def test_all_sources_together_keep_within_the_caches_cap(tmp_path, new_cache, monkeypatch):
    gc.collect()
    blocks = new_cache()
    monkeypatch.setenv("LOADERSPEC_CACHE_LIMIT", "2MiB")
    # Readers that other tests left alive must not count. In place, since each takes its entry out when it goes.
    budget._windows.update(dict.fromkeys(budget._windows, 0))
    folders = [
        write_mds_tokens(
            tmp_path / str(number), numbered_ids(256, 256) + number, size_limit=1 << 15, compression="zstd"
        )
        for number in range(40)
    ]
    sources = [tokens.spec(folder, order="blocks", window=1) for folder in folders]
    most = max(sum(mapped_from(blocks)) for _ in Loader(mixture.spec(sources, weights=[1] * 40), 320))
    assert 0 < most < 4 << 20


def test_all_sources_together_keep_within_the_number_of_mappings(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "_MOST_MAPPED_BLOCKS", 16)
    folder = write_mds_tokens(tmp_path / "a", numbered_ids(64, 256), size_limit=1 << 13)
    spec = mixture.spec([tokens.spec(folder) for _ in range(20)], weights=[1] * 20)
    assert 0 < max(len(mapped_from(folder)) for _ in Loader(spec, 4, prefetch_factor=0)) <= 20


def test_hdf5_chunks_past_the_budget_are_read_from_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "BUDGET_BYTES", 8000)
    spilled = []
    monkeypatch.setattr(budget, "_set_aside", lambda array, aside=budget._set_aside: spilled.append(1) or aside(array))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", data=np.arange(4001, dtype="u2"), chunks=(500,), compression="gzip")
    rows = concat.spec([hdf5.spec(tmp_path / "a.h5", keys="data", drop_last=False) for _ in range(3)])
    assert sorted(torch.cat([batch["data"].long() for batch in Loader(rows, 500)]).tolist()) == sorted(
        [*range(4001)] * 3
    )
    windows = concat.spec([tokens.spec(tmp_path / "a.h5", max_seq_len=40) for _ in range(3)], shuffle=False)
    assert Loader(windows, 300).peek()["input_ids"].ravel().tolist() == [*range(4000)] * 3
    assert spilled


SIZE = 5000
LARGE = {
    "split": lambda spec: split.spec(spec, fractions=[0.7, 0.3], part=0),
    "stratified": lambda spec: split.spec(spec, fractions=[0.7, 0.3], part=1, stratify=np.arange(SIZE) % 300),
    "weights": lambda spec: weighted.spec(spec, weights=np.arange(SIZE) % 7 / 3),
    "balanced": lambda spec: weighted.spec(spec, balance_by=np.arange(SIZE) % 11 == 0, num_samples=777),
    "both": lambda spec: weighted.spec(LARGE["weights"](spec), balance_by=np.arange(SIZE) % 3),
}


@pytest.mark.parametrize("name", LARGE)
def test_numbers_for_each_row_are_the_same_in_chunks_and_are_made_once_for_a_machine(name, new_cache, monkeypatch):
    def run():
        loader = Loader(LARGE[name](spec_of(range(SIZE))), 100, seed=3)
        return torch.cat(list(loader.epochs(2))).tolist(), loader.state_dict()

    expected, blocks = run(), new_cache()
    monkeypatch.setattr(values, "_SHARED_FROM_ROWS", 1000)
    monkeypatch.setattr(permutation, "_CHUNK_ROWS", 333)
    assert run() == expected
    assert any(blocks.iterdir())
    for module in "loaderspec.datasets.split", "loaderspec.specs._order.weights":
        monkeypatch.setattr(f"{module}.lined_up", None)
    assert run() == expected


@pytest.mark.parametrize(
    "operation",
    [lambda spec: split.spec(spec, fractions=[0.9, 0.1], part=0), lambda spec: weighted.spec(spec, num_samples=99)],
)
def test_many_rows_take_few_bytes_each_and_too_many_are_refused(operation, new_cache, monkeypatch):
    new_cache()
    monkeypatch.setattr(permutation, "_CHUNK_ROWS", 1 << 14)
    tracemalloc.start()
    loader = Loader(operation(spec_of(range(1 << 21))), 8)
    loader.peek()
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 1 << 21
    assert peak < 14 << 21
    with pytest.raises(DataError, match="over 2\\^30"):
        operation(spec_of(range(2**30 + 1)))


def test_a_function_may_be_mapped_over_sources_that_give_numbers_and_tensors():
    both = concat.spec([spec_of([torch.tensor(1), torch.tensor(2)]), spec_of([3, np.int64(4)])], shuffle=False)
    assert Loader(mapped.spec(both, function=lambda sample: sample), 4).peek().tolist() == [1, 2, 3, 4]


def test_a_resume_and_the_check_of_held_out_rows_copy_no_large_part(new_cache):
    new_cache()
    source = spec_of(range(1 << 21))
    train, val = (split.spec(source, fractions=[0.99, 0.01], part=part) for part in (0, 1))
    loader = Loader(train, 8)
    state = loader.state_dict()
    tracemalloc.start()
    loader.load_state_dict(state)
    check_held_out(val.dataset, train.dataset, "eval")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 << 21


def test_row_groups_whose_ids_need_other_widths_give_their_own_values(tmp_path):
    ids = np.arange(4000)
    table = {"id": ids, "growing": ids**3, "falling": 2000 - ids, "small": ids % 3}
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "a.parquet", row_group_size=100)
    for batch, _ in Loader(tabular.spec(tmp_path, order="blocks"), 96):
        assert all(batch[name].tolist() == values[batch["id"]].tolist() for name, values in table.items())
