"""Reading a checkpoint runs no code."""

import io
import os
import pickle
import tarfile

import pytest
import torch
from composer import Callback
from composer.algorithms import Factorize
from stand_ins import stand_in_for_gpus
from support import commanded, largest_difference, on_ranks
from training import train

from loaderspec import DataError

BRIEF = ["quickstart", "max_duration=1ba", "model.d_model=8", "eval_subset_num_batches=1"]


class Call:
    """Makes a folder when it is unpickled."""

    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def rewritten(path, change):
    saved = torch.load(path, weights_only=False)
    change(saved["state"])
    torch.save(saved, path)
    return path


def saved_in(folder, **options):
    train(save_folder=str(folder), save_filename="saved.pt", max_duration="1ba", **options)
    return folder / "saved.pt"


def test_no_command_calls_what_a_checkpoint_names(tmp_path):
    commanded(tmp_path, "train", *BRIEF)
    path = (tmp_path / "runs/quickstart/latest-rank0.pt").resolve()
    rewritten(path, lambda state: state.update(note=Call(tmp_path / "marker")))
    commands = (
        ["train", *BRIEF],
        ["eval", *BRIEF],
        ["predict", *BRIEF, "--output", "rows.jsonl"],
        ["export", path, "model"],
    )
    for command in commands:
        assert "LOADERSPEC_SAFE_CLASSES=posix.mkdir" in commanded(tmp_path, *command, fails=True)
    assert not (tmp_path / "marker").exists()
    assert path.exists()


@pytest.mark.parametrize("form", ["tar", "old", "bare", "program"])
def test_no_other_form_of_file_is_a_way_round(tmp_path, form):
    state, path = {"state": Call(tmp_path / "marker")}, tmp_path / "saved.pt"
    torch.save(state, path, _use_new_zipfile_serialization=form != "old")
    if form == "bare":
        path.write_bytes(pickle.dumps(state))
    if form == "program":
        if not hasattr(torch.jit, "script"):
            pytest.skip("This torch neither writes nor runs TorchScript")
        torch.jit.script(torch.nn.Identity()).save(path)
    if form == "tar":
        with tarfile.open(tmp_path / "saved.tar", "w") as archive:
            archive.add(path, "composer_states.pt")
    with pytest.raises(DataError, match="not known to be safe|not a checkpoint"):
        train(load_path=str(path.with_suffix(".tar") if form == "tar" else path))
    assert not (tmp_path / "marker").exists()


def test_an_archive_writes_nothing_outside_its_folder(tmp_path):
    with tarfile.open(tmp_path / "saved.tar", "w") as archive:
        archive.add(saved_in(tmp_path), "composer_states.pt")
        archive.addfile(tarfile.TarInfo(f"{'../' * 20}{tmp_path}/marker"), io.BytesIO())
    with pytest.raises(DataError, match="outside"):
        train(load_path=str(tmp_path / "saved.tar"))
    assert not (tmp_path / "marker").exists()


def test_an_algorithms_description_is_not_evaluated(tmp_path):
    described = ("Factorize", {"repr": f"Factorize(min_features=__import__('os').mkdir('{tmp_path}/marker'))"})
    path = rewritten(saved_in(tmp_path), lambda state: state.update(algorithms=[described]))
    with pytest.raises(DataError, match="which is code and is not run"):
        train(load_path=str(path))
    assert not (tmp_path / "marker").exists()


def test_an_algorithm_that_changes_the_model_is_still_made_again(tmp_path):
    path = saved_in(tmp_path, algorithms=[Factorize(min_features=3, latent_features=1)])
    assert "module.0.module0.weight" in train(load_path=str(path), load_weights_only=True)


@pytest.mark.parametrize("part", [".metadata", "__0_0.distcp"])
def test_a_sharded_checkpoint_runs_no_code_either(tmp_path, part):
    class Carrier(Callback):
        def state_dict(self):
            return {"note": Call(tmp_path / "marker") if part != ".metadata" else 0}

    def main():
        stand_in_for_gpus()
        options = {"parallelism_config": {"fsdp": {"state_dict_type": "sharded"}}, "callbacks": [Carrier()]}
        train(save_folder=str(tmp_path), max_duration="1ba", **options)
        if part == ".metadata":
            (tmp_path / "ep0-ba1" / part).write_bytes(pickle.dumps(Call(tmp_path / "marker")))
        with pytest.raises(DataError, match="posix.mkdir, which is not known to be safe"):
            train(load_path=str(tmp_path / "ep0-ba1"), **options)

    on_ranks(1, main)
    assert not (tmp_path / "marker").exists()


class Tally:
    count = 0


class Keeper(Callback):
    def state_dict(self):
        return {"tally": Tally()}


def test_a_users_class_is_named_and_can_be_allowed(tmp_path, monkeypatch):
    options = {"load_path": str(saved_in(tmp_path, callbacks=[Keeper()])), "callbacks": [Keeper()]}
    with pytest.raises(DataError, match="set LOADERSPEC_SAFE_CLASSES=test_unpickling.Tally"):
        train(**options)
    with torch.serialization.safe_globals([Tally]):
        assert largest_difference(train(**options), train()) == 0
    monkeypatch.setenv("LOADERSPEC_SAFE_CLASSES", "other.Class, test_unpickling.Tally")
    assert largest_difference(train(**options), train()) == 0
