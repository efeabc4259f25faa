"""Autoresume from a logger, and from a real S3 server on loopback."""

import os
import shutil

import pytest
from composer.loggers import LoggerDestination
from stand_ins import stand_in_for_gpus
from support import largest_difference, on_ranks, spec_of
from training import Images, classifier, trainer_for, whole_weights_of

from loaderspec import DataError


class Keeper(LoggerDestination):
    def __init__(self, folder):
        self.folder = folder

    def upload_file(self, state, remote_file_name, file_path, *, overwrite):
        (self.folder / remote_file_name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file_path, self.folder / remote_file_name)

    def download_file(self, remote_file_name, destination, overwrite=False, progress_bar=True):
        shutil.copy(self.folder / remote_file_name, destination)

    def can_upload_files(self):
        return True


def run(disk, sharded=False, machines=1, fit=True, **options):
    """The step that it started at, and the weights at its end. The ranks work in the folder `disk`."""
    disk.mkdir(exist_ok=True)
    os.chdir(disk)
    if machines > 1:
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NODE_RANK=os.environ["RANK"])
    if sharded:
        stand_in_for_gpus()
        options["parallelism_config"] = {"fsdp": {"state_dict_type": "sharded"}}
    defaults = {"save_folder": "saved/{run_name}", "save_interval": "1ba", "autoresume": True, "max_duration": "3ba"}
    trainer = trainer_for(
        classifier(), train_dataloader=spec_of(Images(48)), global_train_batch_size=12, **{**defaults, **options}
    )
    first = int(trainer.state.timestamp.batch)
    if fit:
        trainer.fit()
    weights = whole_weights_of(trainer.state.model)
    trainer.close()
    return first, weights


@pytest.mark.parametrize("machines", [1, 2])
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.slow_except("False-1", "True-2")
def test_fresh_machines_resume_from_a_logger(tmp_path, sharded, machines):
    def main():
        options = {"sharded": sharded, "machines": machines}
        run(tmp_path / "old", **options, loggers=Keeper(tmp_path / "kept"), max_duration="2ba")
        return run(tmp_path / "new", **options, loggers=Keeper(tmp_path / "kept")), run(tmp_path / "whole", **options)

    (first, resumed), (_, unbroken) = on_ranks(2, main)[0]
    assert (first, largest_difference(resumed, unbroken)) == (2, 0)
    assert sorted(os.listdir(tmp_path / "new/saved/run"))[2:] == ["journal", "latest-rank0.pt"]


@pytest.mark.parametrize("fault", ["missing", "cut"])
def test_a_logger_that_has_lost_its_checkpoint_stops_the_run(tmp_path, monkeypatch, fault):
    monkeypatch.chdir(tmp_path)
    run(tmp_path / "old", loggers=Keeper(tmp_path / "kept"), max_duration="1ba")
    kept = tmp_path / "kept/saved/run/ep0-ba1-rank0.pt"
    kept.unlink() if fault == "missing" else os.truncate(kept, 500)
    with pytest.raises(DataError, match="saved/run/ep0-ba1-rank0.pt was uploaded, but is missing or damaged"):
        run(tmp_path / "new", loggers=Keeper(tmp_path / "kept"))
    assert not os.listdir(tmp_path / "new/saved/run")


def test_a_logger_replaces_a_damaged_local_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(tmp_path / "disk", loggers=Keeper(tmp_path / "kept"), max_duration="1ba")
    os.truncate(tmp_path / "disk/saved/run/ep0-ba1-rank0.pt", 500)
    assert run(tmp_path / "disk", loggers=Keeper(tmp_path / "kept"))[0] == 1


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.slow
def test_a_bucket_is_resumed_from_even_if_its_pointer_or_the_disk_is_behind(tmp_path, bucket, sharded):
    folder = f"runs/{sharded}"

    def start(disk, **options):
        return on_ranks(2, run, tmp_path / disk, sharded, save_folder=f"{bucket.url}/{folder}", **options)[0]

    start("first", max_duration="1ba")
    assert start("second", max_duration="2ba")[0] == 1
    assert start("first", fit=False)[0] == 2
    # As after a kill: of step 3 only a part has arrived, and no pointer has.
    bucket.delete(f"{folder}/latest-rank0.pt.symlink")
    if sharded:
        bucket.put(f"{folder}/ep0-ba3/.metadata", bucket.get(f"{folder}/ep0-ba2/.metadata"))
    first, resumed = start("third")
    assert (first, largest_difference(resumed, on_ranks(2, run, tmp_path / "whole", sharded)[0][1])) == (2, 0)
    pointer = bucket.get(f"{folder}/latest-rank0.pt.symlink").decode()
    assert pointer == f"{folder}/ep0-ba3{'' if sharded else '-rank0.pt'}"
