import gc
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from support import ROOT, Noisy, global_batches, on_ranks, rows_of, spec_of, states_after_each_step, write_h5

from loaderspec import DataError, DataloaderSpec, Loader
from loaderspec.datasets import hdf5, mapped, stream, synthetic


def plain(size=10, batch=4, **fields):
    return Loader(spec_of(range(size), **fields), batch, seed=1)


def lists(batches):
    return [batch.tolist() for batch in batches]


def test_the_spec_has_its_nine_fields_in_order():
    assert " ".join(DataloaderSpec._fields) == (
        "dataset drop_last shuffle collate_fn worker_init_fn multiprocessing_context generator prefetch_fn split_fn"
    )


@pytest.mark.parametrize("world", [1, 2, 3, 4, 7])
@pytest.mark.parametrize("workers", [0, 1, 2])
@pytest.mark.slow_except("0-*", "?-2")
def test_random_rows_are_the_same_for_any_ranks_and_workers_and_after_resume(world, workers):
    spec = spec_of(Noisy(17))
    expected = global_batches(spec, 8, epochs=3)
    assert len({tuple(row[1]) for batch in expected for row in batch}) == 51
    by_rank = []
    for rank in range(world):
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        with Loader(spec, 8, rank=rank, world_size=world, seed=5, **options) as loader:
            by_rank.append([])
            for state in states_after_each_step(spec, 8, 3)[:-1]:
                loader.load_state_dict(state)
                while loader.epoch < 3:
                    by_rank[-1] += map(rows_of, loader)
    assert [sum(parts, []) for parts in zip(*by_rank)] == [batch for step in range(9) for batch in expected[step:]]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.slow_except("spawn")
def test_the_start_method_changes_nothing(method):
    spec = spec_of(Noisy(9))
    assert global_batches(spec._replace(multiprocessing_context=method), 4, num_workers=1) == global_batches(spec, 4)


def test_iterating_leaves_the_global_generators_alone():
    def draws_after(action):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        action()
        return random.random(), np.random.rand(), torch.rand(()).item()

    spec = spec_of(Noisy(9), prefetch_fn=lambda batch: torch.rand(2))
    for workers in 0, 1:
        assert draws_after(Loader(spec, 4, num_workers=workers).peek) == draws_after(lambda: None)


def test_the_seed_comes_from_the_argument_then_the_generator():
    spec = spec_of(range(50), generator=torch.Generator().manual_seed(7))
    assert (Loader(spec, 4).seed, Loader(spec, 4, seed=0).seed, Loader(spec_of(range(50)), 4).seed) == (7, 0, 0)


class Tagged(Noisy):
    tag = None

    def __getitem__(self, index):
        return os.getpid(), self.tag


def tag_worker(worker_id):
    torch.utils.data.get_worker_info().dataset.tag = random.random()


def test_workers_are_seeded_then_set_up_and_they_persist():
    def seen(rank):
        spec = spec_of(Tagged(8), worker_init_fn=tag_worker)
        with Loader(spec, 2, num_workers=2, persistent_workers=True, rank=rank, world_size=2) as loader:
            return {row for batch in loader.epochs(3) for row in rows_of(batch)}

    assert len(seen(0)) == 2
    assert {tag for _, tag in seen(0)} == {tag for _, tag in seen(0)} != {tag for _, tag in seen(1)}


def test_ranks_come_from_the_launcher(monkeypatch):
    loader = plain(shuffle=False)
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert lists(loader) == [[3], [7], []]


def test_an_empty_rank_can_ask_for_filler():
    loader = Loader(spec_of(range(5), shuffle=False), 4, rank=1, world_size=2, filler=True)
    assert [(batch.tolist(), loader.real_rows) for batch in loader] == [([2, 3], 2), ([4], 0)]


def by_break(loader):
    return lists(islice(loader, 2))


def by_break_then_stop(loader):
    batches = by_break(loader)
    loader.stop()
    return batches


def by_leaving_a_with_block(loader):
    with loader:
        held = iter(loader)
        return lists([next(held), next(held)])


def by_an_exception(loader):
    batches = []
    with suppress(KeyError):
        for batch in loader.epochs(5):
            batches.append(batch.tolist())
            if len(batches) == 2:
                raise KeyError
    return batches


@pytest.mark.parametrize("leave", [by_break, by_break_then_stop, by_leaving_a_with_block, by_an_exception])
@pytest.mark.parametrize(
    "spec",
    [
        spec_of(range(20)),
        mapped.spec(spec_of(range(20), shuffle=False), function=lambda _: random.random()),
        stream.spec(range(20)),
    ],
    ids=["shuffled", "augmented", "stream"],
)
def test_a_pass_that_is_left_early_leads_on_to_the_next_epoch(spec, leave):
    whole, capped = Loader(spec, 4), Loader(spec, 4)
    expected = [lists(whole)[:2] for _ in range(3)]
    assert expected[0] != expected[1]
    assert [leave(capped) for _ in range(3)] == expected


@pytest.mark.parametrize("step", [0, 1])
def test_a_look_at_one_batch_does_not_count(step):
    expected, loader = lists(plain().epochs(2)), plain()
    loader.seek(0, step)
    assert lists([next(iter(loader)), loader.peek(), next(iter(loader))]) == [expected[step]] * 3
    assert lists(loader.epochs(2)) == expected[step:]


def test_a_loop_that_only_ever_looks_is_told():
    loader = plain()
    with pytest.warns(UserWarning, match="same first batch.*Keep one iterator"):
        for _ in range(12):
            next(iter(loader))


def test_a_state_after_a_break_goes_on_with_the_next_batch_and_after_stop_with_the_next_epoch():
    expected, resumed = lists(plain().epochs(2)), plain()
    with plain() as loader:
        by_break(loader)
    resumed.load_state_dict(loader.state_dict())
    assert lists(resumed) == expected[2:3]
    loader.stop()
    resumed.load_state_dict(loader.state_dict())
    assert lists(resumed) == lists(loader) == expected[3:]


def test_a_position_binds_at_the_first_next_and_for_one_pass():
    expected, loader = lists(plain().epochs(3)), plain()
    batches = iter(loader)
    loader.seek(1, 1)
    loader.set_epoch(1)
    assert lists(batches) == expected[4:6]
    assert lists(loader) == expected[6:]
    loader.seek(1, 1)
    loader.set_epoch(0)
    assert lists(loader) == expected[:3]


def test_a_state_at_the_end_of_an_epoch_goes_on_unless_the_rest_is_asked_for():
    loader = plain()
    expected = lists(plain().epochs(2))
    state = [loader.state_dict() for _ in loader][-1]
    loader.load_state_dict(state)
    assert lists(loader) == expected[3:]
    loader.load_state_dict(state)
    loader.set_epoch(0)
    assert (lists(loader), lists(loader)) == ([], expected[3:])
    loader.seek(0, 3)
    assert lists(loader) == []


def test_a_changed_batch_size_loses_and_repeats_nothing():
    loader, resumed = plain(23, 4), plain(23, 7)
    seen = [row for _, batch in zip(range(2), loader) for row in batch.tolist()]
    resumed.load_state_dict(loader.state_dict())
    assert sorted(seen + sum(lists(resumed), [])) == list(range(23))


def test_other_data_is_refused_by_content_but_not_by_path(tmp_path):
    def loader(name, values):
        return Loader(hdf5.spec(write_h5(tmp_path / name, x=values), keys="x"), 2)

    state = loader("a.h5", np.arange(8)).state_dict()
    loader("moved.h5", np.arange(8)).load_state_dict(state)
    with pytest.raises(DataError, match="rows was 8 and is now 9"):
        loader("b.h5", np.arange(9)).load_state_dict(state)
    with pytest.raises(DataError, match="content was.*strict=False"):
        loader("c.h5", np.arange(8) + 1).load_state_dict(state)
    with pytest.warns(UserWarning, match="has changed"):
        loader("d.h5", np.arange(9)).load_state_dict(state, strict=False)


def test_a_version_1_state_still_loads_and_a_later_one_is_refused():
    state = {"version": 1, "order_version": 1, "seed": 1, "epoch": 2, "rows": 4, "done": False, "order": "shuffled"}
    loader = Loader(spec_of(Noisy(10)), 4)
    loader.load_state_dict({**state, "fingerprint": {"rows": 10}})
    assert [batch[0].tolist() for batch in loader] == lists(plain().epochs(3))[7:]
    with pytest.raises(DataError, match="Upgrade"):
        loader.load_state_dict({**state, "version": 3})


def test_a_loader_pickles_with_its_position():
    loader = plain()
    loader.seek(3, 1)
    assert lists(pickle.loads(pickle.dumps(loader))) == lists(loader)


def test_a_batch_larger_than_the_data_names_the_sizes():
    with pytest.raises(DataError, match="10 rows.*batch of 16"):
        plain(10, 16, drop_last=True)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_unreadable_row_is_named(workers):
    with pytest.raises(DataError, match=r"Row 7 could not be read: OSError: cannot decode picture7.jpg"):
        list(Loader(spec_of(Noisy(12, broken=[7])), 4, num_workers=workers))
    assert not [child for child in multiprocessing.active_children() if child.daemon]


def test_bad_rows_are_replaced_alike_on_any_topology_up_to_a_limit():
    spec = spec_of(Noisy(12, broken=[3, 7]))
    with pytest.warns(UserWarning, match="Row [37] could not be read"):
        expected = global_batches(spec, 4, epochs=2, max_bad_rows=2)
        assert global_batches(spec, 4, 3, epochs=2, max_bad_rows=2, num_workers=1) == expected
        with pytest.raises(DataError, match="max_bad_rows is 1"):
            global_batches(spec, 4, max_bad_rows=1)
    assert {row[0] for batch in expected for row in batch} == set(range(12)) - {3, 7}


class Fatal(Noisy):
    def __getitem__(self, index):
        if index == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.zeros(100)


def test_a_worker_that_dies_leaves_nothing_behind():
    def main():
        with pytest.raises(RuntimeError, match="worker"):
            list(Loader(spec_of(Fatal(12)), 2, num_workers=2))
        gc.collect()
        return len(psutil.Process().children())

    assert on_ranks(1, main) == [0]


def test_a_batch_that_cannot_leave_its_worker_is_an_error_not_a_hang():
    with pytest.raises(DataError, match="pickle|local object"):
        list(Loader(spec_of(range(8), collate_fn=lambda rows: lambda: rows), 4, num_workers=1))


def resources():
    gc.collect()
    process = psutil.Process()
    return process.num_fds(), threading.active_count(), process.memory_info().rss


@pytest.mark.parametrize(("workers", "persistent", "epochs"), [(0, False, 200), (2, True, 200), (1, False, 20)])
@pytest.mark.slow_except("*-200")
def test_resources_stay_flat_over_many_epochs(workers, persistent, epochs):
    def main():
        spec, size = (spec_of(Noisy(8)), 4) if workers else (synthetic.spec(64, (1024,)), 32)
        loader = Loader(spec, size, num_workers=workers, persistent_workers=persistent)
        sum(1 for _ in loader.epochs(epochs // 10))
        before = resources()
        sum(1 for _ in loader.epochs(epochs))
        return np.subtract(resources(), before)

    [(descriptors, threads, memory)] = on_ranks(1, main)
    assert descriptors <= 0
    assert threads <= 0
    assert memory < 8 << 20


def test_imports_stay_light_and_the_datasets_link_hides_nothing():
    code = (
        "import sys, loaderspec; assert 'torch' not in sys.modules\n"
        "from loaderspec.datasets import hdf5, tokens; assert 'pandas' not in sys.modules\n"
        "from loaderspec.datasets import split, translation; assert 'composer' not in sys.modules\n"
        "import datasets; datasets.load_dataset"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_abandoned_passes_leave_nothing_open_in_the_workers():
    def main():
        loader, counts = Loader(spec_of(Noisy(64)), 2, num_workers=1, persistent_workers=True), []
        for _ in range(60):
            next(iter(loader))
            counts.append(psutil.Process().children()[0].num_fds())
        return counts

    [counts] = on_ranks(1, main)
    assert counts[-1] < counts[5] + 15
