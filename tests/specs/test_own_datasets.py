"""Users' datasets that change between epochs, read batches at once, or cannot be stacked."""

import resource
import types

import psutil
import pytest
import torch
from support import global_batches, numbers, on_ranks, spec_of
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset
from training import Hook, Images, train

from loaderspec import DataError, Loader
from loaderspec.datasets import mapped, split, stream

OFFSET = INNER = BEHIND_A_PROPERTY = 0
settings = types.ModuleType("settings")
settings.scale = 0


class Changing:
    def __init__(self):
        self.rows, self.settings, self.weights = list(range(4)), {"add": 0}, torch.zeros(1)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        others = sum(INNER for _ in range(1)) + self.extra + settings.scale
        return self.rows[index] + self.settings["add"] + int(self.weights[0]) + OFFSET + others

    @property
    def extra(self):
        return BEHIND_A_PROPERTY


class Told(Changing):
    def set_epoch(self, epoch):
        self.rows[0] = 100 * epoch


CHANGES = {
    "set_epoch": lambda rows, epoch: rows.set_epoch(epoch),
    "a nested setting": lambda rows, epoch: rows.settings.update(add=epoch),
    "a row": lambda rows, epoch: rows.rows.__setitem__(2, 50 + epoch),
    "a tensor in place": lambda rows, epoch: rows.weights.fill_(epoch),
    "a global": lambda rows, epoch: globals().update(OFFSET=epoch),
    "a tensor through NumPy": lambda rows, epoch: rows.weights.numpy().fill(epoch),
    "a global in a comprehension": lambda rows, epoch: globals().update(INNER=epoch),
    "a global in a property": lambda rows, epoch: globals().update(BEHIND_A_PROPERTY=epoch),
    "a module's attribute": lambda rows, epoch: setattr(settings, "scale", epoch),
    "more rows": lambda rows, epoch: rows.rows.extend([7] * 3),
    "fewer rows": lambda rows, epoch: rows.rows.pop(),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.slow_except("*-0", "set_epoch-2", "a global-2")
def test_a_change_between_epochs_shows_as_in_torchs_dataloader(change, workers, monkeypatch):
    for name in "OFFSET", "INNER", "BEHIND_A_PROPERTY":
        monkeypatch.setitem(globals(), name, 0)
    monkeypatch.setattr(settings, "scale", 0)
    rows = Told() if change == "set_epoch" else Changing()
    with Loader(spec_of(rows, shuffle=False), 3, num_workers=workers) as loader:
        for epoch in range(3):
            CHANGES[change](rows, epoch)
            assert len(loader) == len(DataLoader(rows, 3))
            assert numbers(loader) == numbers(DataLoader(rows, 3))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("look", [list, Loader.peek, lambda loader: next(iter(loader))])
def test_no_earlier_read_hides_a_change_deep_in_a_long_list(look, workers):
    rows = [{"y": 0} for _ in range(3000)]
    with Loader(spec_of(rows, shuffle=False), 1000, num_workers=workers) as loader:
        look(loader)
        rows[1]["y"] = rows[2998]["y"] = 1
        assert [int(batch["y"].sum()) for batch in loader] == [1, 0, 1]


class Pids(Changing):
    def __getitem__(self, index):
        return torch.multiprocessing.current_process().pid


@pytest.mark.parametrize(("persistent", "started", "left"), [(False, 3, 0), (True, 1, 1)])
def test_workers_end_with_their_pass_unless_asked_to_stay(persistent, started, left):
    with Loader(spec_of(Pids()), 2, num_workers=1, persistent_workers=persistent) as loader:
        pids = set(numbers(loader.epochs(3)))
        assert (len(pids), sum(map(psutil.pid_exists, pids))) == (started, left)


@pytest.mark.parametrize(
    ("spec", "workers", "message"),
    [
        (spec_of(Pids()), 0, "does nothing with num_workers=0"),
        (stream.spec(range(4)), 1, "does nothing for a stream"),
        (spec_of(torch.arange(4)), 1, "does nothing for a dataset that is read without worker processes"),
        (mapped.spec(spec_of(Subset(Told(), [0, 1])), function=abs), 1, "Told has a set_epoch"),
    ],
)
def test_workers_that_could_not_persist_are_refused(spec, workers, message):
    with pytest.raises(DataError, match=message):
        Loader(spec, 2, num_workers=workers, persistent_workers=True)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_trainer_follows_a_dataset_that_grows(workers):
    rows, counts = Subset(Images(48), list(range(12))), []
    grow = Hook(
        epoch_start=lambda state: rows.indices.extend(range(12)),
        epoch_end=lambda state: counts.append(int(state.timestamp.sample)),
    )
    train(data=spec_of(rows), callbacks=[grow], max_duration="3ep", num_workers=workers)
    assert counts == [24, 24 + 36, 24 + 36 + 48]


def test_an_operation_refuses_a_source_whose_length_has_changed():
    rows = Changing()
    loader = Loader(split.spec(spec_of(rows), fractions=[0.5, 0.5], part=0), 2)
    rows.rows.append(9)
    with pytest.raises(DataError, match="had 4 rows.*now has 5.*Make that spec again"):
        list(loader)


class OnlyAtOnce(Dataset):
    def __init__(self, noise=0):
        self.calls, self.noise = [], noise

    def __len__(self):
        return 10

    def __getitems__(self, indices):
        self.calls.append(indices)
        return [10 * index + (self.noise and torch.rand(()).item()) for index in indices]


def test_getitems_reads_a_batch_at_once():
    rows = OnlyAtOnce()
    for dataset in rows, Subset(rows, range(10)):
        rows.calls.clear()
        assert numbers(Loader(spec_of(dataset, shuffle=False), 4)) == list(range(0, 100, 10))
        assert rows.calls[-3:] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_a_getitems_that_draws_gives_the_same_rows_on_any_world():
    spec = spec_of(OnlyAtOnce(noise=1))
    assert global_batches(spec, 4, 3) == global_batches(spec, 4, num_workers=1) == global_batches(spec, 4)


def test_a_subclasses_getitem_is_not_bypassed():
    class Doubled(Subset):
        def __init__(self, dataset, indices):
            # Newer releases of torch refuse such a subclass in Subset's own.
            self.dataset, self.indices = dataset, indices

        def __getitem__(self, index):
            return 2 * super().__getitem__(index)

    assert numbers(Loader(spec_of(Doubled([1, 2, 3], [0, 2]), shuffle=False), 2)) == [2, 6]


def test_a_getitems_may_return_a_finished_batch():
    class Finished(OnlyAtOnce):
        def __getitems__(self, indices):
            return {"x": torch.tensor(indices)}

    spec = spec_of(Finished(), shuffle=False, collate_fn=lambda batch: batch)
    assert Loader(spec, 3).peek()["x"].tolist() == [0, 1, 2]
    with pytest.raises(DataError, match="Add a __getitem__"):
        Loader(mapped.spec(spec, function=dict), 3).peek()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([(torch.ones(2), 0), (torch.ones(3), 0)], r"field '0': \(2,\) and \(3,\).*pad_values"),
        ([{"a": 1, "b": 2}, {"a": 1}], "Some rows have field 'b'"),
        ([object(), object()], "set a collate_fn"),
    ],
)
def test_rows_that_cannot_be_stacked_name_the_field_and_the_remedy(rows, message):
    with pytest.raises(DataError, match=message):
        Loader(spec_of(ConcatDataset([rows]), shuffle=False), 2).peek()


def test_a_collate_fn_beneath_an_operation_is_blamed_for_its_own_error():
    source = spec_of([1, 2], shuffle=False, collate_fn=lambda rows: rows["x"])
    with pytest.raises(DataError, match="The collate_fn raised TypeError.*Mend that function"):
        Loader(mapped.spec(source, function=abs, batched=True), 2).peek()


def kept_under_a_limit(width):
    def main():
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        with Loader(
            spec_of(list(torch.arange(400.0)[:, None].expand(400, width)), shuffle=False), 1, num_workers=1
        ) as loader:
            try:
                return [int(batch[0, -1]) for batch in list(loader)]
            except DataError as error:
                return str(error)

    return on_ranks(1, main)[0]


def test_small_batches_from_workers_hold_no_descriptor_and_large_ones_name_the_limit():
    assert kept_under_a_limit(10) == list(range(400))
    assert "ulimit -n" in kept_under_a_limit(40_000)
