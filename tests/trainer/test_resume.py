"""Resuming, and checkpoints that survive."""

import itertools
import os
import random
import signal

import pytest
import torch
from composer.utils import dist
from support import largest_difference, on_ranks, spec_of
from training import Hook, Images, classifier, train, trainer_for, weights_of

from loaderspec import DataError
from loaderspec.datasets import split
from loaderspec.trainer._checkpoints.files import is_whole


def saved(folder, step):
    [path] = folder.glob(f"*-ba{step}-*.pt")
    return str(path)


@pytest.mark.parametrize(("world", "options"), [(1, {}), (1, {"train_subset_num_batches": 3}), (2, {"num_workers": 1})])
def test_resume_from_every_step_is_bit_identical_and_reads_no_earlier_row(tmp_path, world, options):
    def main():
        whole = Images(44)
        expected = train(data=spec_of(whole), save_folder=str(tmp_path), save_interval="1ba", **options)
        dist.barrier()
        for step in range(1, 2 * options.get("train_subset_num_batches", 4) + 1):
            data = Images(44)
            found = train(data=spec_of(data), load_path=saved(tmp_path, step), seed=99, **options)
            assert largest_difference(expected, found) == 0
            if not options:
                assert data.reads == whole.reads[12 * step - 4 * (step // 4) :]

    on_ranks(world, main)


def test_resume_onto_other_ranks_workers_and_microbatches(tmp_path):
    expected = train(classifier(dropout=0), save_folder=str(tmp_path), save_interval="3ba")
    options = {"load_path": saved(tmp_path, 3), "num_workers": 1, "device_train_microbatch_size": 3}
    assert largest_difference(expected, on_ranks(3, lambda: train(classifier(dropout=0), **options))[2]) < 1e-5


@pytest.mark.parametrize("size", [5, 20])
def test_a_changed_global_batch_size_loses_and_repeats_nothing(tmp_path, size):
    data = Images(48)
    train(data=spec_of(data), save_folder=str(tmp_path), max_duration="3ba")
    train(data=spec_of(data), load_path=saved(tmp_path, 3), global_train_batch_size=size)
    assert sorted(data.reads[:48]) == sorted(data.reads[48:]) == list(range(48))


def test_fitting_in_parts_is_the_same_as_at_once():
    model = classifier()
    trainer = trainer_for(model, global_train_batch_size=12, device_train_microbatch_size=2)
    trainer.fit(train_dataloader=spec_of(Images(48)), duration="3ba")
    trainer.fit(duration="2ba")
    trainer.fit(train_dataloader=spec_of(Images(48)), duration="3ba")
    assert largest_difference(train(), weights_of(model)) == 0


def test_changed_data_is_refused_unless_asked(tmp_path):
    train(save_folder=str(tmp_path), max_duration="3ba")
    options = {"data": spec_of(Images(50)), "load_path": saved(tmp_path, 3)}
    with pytest.raises(DataError, match="rows was 48 and is now 50.*strict_resume=False"):
        train(**options)
    with pytest.warns(UserWarning, match="has changed"):
        train(**options, strict_resume=False)


def resumable(folder, **options):
    return train(**{"save_folder": str(folder), "save_interval": "1ba", "autoresume": True, **options})


@pytest.mark.parametrize("fault", ["truncated", "flipped", "no link", "stale link", "finished"])
def test_autoresume_takes_the_newest_whole_checkpoint(tmp_path, fault):
    resumable(tmp_path, max_duration="8ba" if fault == "finished" else "5ba")
    link, newest = tmp_path / "latest-rank0.pt", (tmp_path / "latest-rank0.pt").resolve()
    content = newest.read_bytes()
    if fault == "truncated":
        newest.write_bytes(content[:-300])
    elif fault == "flipped":
        newest.write_bytes(content[:200] + b"?" * 8 + content[208:])
    elif fault != "finished":
        link.unlink()
        if fault == "stale link":
            link.symlink_to(saved(tmp_path, 4))
    starts = []
    found = resumable(tmp_path, callbacks=[Hook(after_load=lambda state: starts.append(int(state.timestamp.batch)))])
    assert starts == [{"truncated": 4, "flipped": 4, "finished": 8}.get(fault, 5)]
    assert largest_difference(train(), found) == 0


def test_a_checkpoint_with_any_flipped_bit_is_not_whole_or_loads_the_same(tmp_path):
    path, weights = tmp_path / "saved.pt", torch.arange(20.0)
    torch.save({"weights": weights}, path)
    content, chance = path.read_bytes(), random.Random(0)
    assert is_whole(path)
    for at, bit in itertools.product(range(len(content)), range(8)):
        if at > content.index(b"PK\1\2") or chance.random() < 0.1:
            path.write_bytes(content[:at] + bytes([content[at] ^ 1 << bit]) + content[at + 1 :])
            assert not is_whole(path) or torch.equal(torch.load(path)["weights"], weights), (at, bit)


def test_autoresume_never_starts_again_silently(tmp_path):
    resumable(tmp_path, max_duration="1ba")
    (tmp_path / "latest-rank0.pt").write_bytes(b"half")
    with pytest.raises(DataError, match="no whole checkpoint.*remove .*latest-rank0.pt and"):
        resumable(tmp_path)


def test_a_crash_while_saving_leaves_a_fixed_name_whole(tmp_path, monkeypatch):
    options = {"save_filename": "only.pt", "save_overwrite": True, "save_num_checkpoints_to_keep": 1}
    resumable(tmp_path, max_duration="3ba", **options)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(torch, "save", lambda state, file: file.write(b"half") / 0)
        resumable(tmp_path, **options)
    assert largest_difference(train(), resumable(tmp_path, **options)) == 0


def test_old_checkpoints_are_rotated_across_a_resume(tmp_path):
    for duration in "3ba", "8ba":
        resumable(tmp_path, max_duration=duration, save_num_checkpoints_to_keep=2)
    assert sorted(os.listdir(tmp_path)) == ["ep1-ba7-rank0.pt", "ep1-ba8-rank0.pt", "journal", "latest-rank0.pt"]


def test_sigterm_on_one_rank_saves_and_stops_all(tmp_path):
    def terminate(state):
        if state.timestamp.batch == 2 and dist.get_global_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    def interrupted():
        with pytest.raises(SystemExit) as stop:
            resumable(tmp_path, save_interval="100ba", callbacks=[Hook(after_forward=terminate)])
        return stop.value.code

    assert on_ranks(2, interrupted) == [143, 143]
    assert saved(tmp_path, 3)
    assert largest_difference(on_ranks(2, train)[0], on_ranks(2, resumable, tmp_path)[0]) == 0


def test_a_finished_run_does_not_pass_for_one_on_other_data(tmp_path):
    def fold(part):
        data = split.spec(spec_of(Images(48)), fractions=[0.5, 0.5], part=part)
        return train(data=data, save_folder=str(tmp_path), autoresume=True)

    assert largest_difference(fold(0), fold(0)) == 0
    with pytest.raises(DataError, match="rows that split or filtered keeps"):
        fold(1)
