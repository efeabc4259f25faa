"""Ranks that Slurm starts, with its variables and signals set by hand, and machines that are slow to start."""

import os
import re
import signal
import time

import pytest
from support import invoke, on_ranks

from loaderspec import DataError
from loaderspec._slurm import adopt_slurm_ranks
from loaderspec.config import building
from loaderspec.trainer._checkpoints import together

OF_A_LAUNCHER = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT"
SHORT = ["train", "quickstart", "max_duration=6ba", "eval_loader=null", "model.d_model=16"]


def adopted(monkeypatch, **variables):
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": str(value) for name, value in variables.items()})
    adopt_slurm_ranks()
    return [os.environ.get(name) for name in OF_A_LAUNCHER[:-1]]


def test_slurms_variables_become_a_launchers(monkeypatch):
    step = {"STEP_ID": 0, "NTASKS": 7, "STEP_TASKS_PER_NODE": "2(x3),1", "STEP_NODELIST": "gpu[07-09,12],login"}
    assert adopted(monkeypatch, **step, PROCID=5, LOCALID=1, NODEID=2) == ["5", "7", "1", "2", "2", "gpu07"]
    assert adopted(monkeypatch, **step, PROCID=6, LOCALID=0, NODEID=3) == ["6", "7", "0", "1", "3", "gpu07"]
    with pytest.raises(DataError, match="--distribution=block"):
        adopted(monkeypatch, **step, PROCID=1, LOCALID=0, NODEID=1)


@pytest.mark.parametrize("step", [{}, {"STEP_ID": 4294967290}, {"STEP_ID": 0, "STEP_NUM_TASKS": 1}])
def test_a_batch_script_or_an_interactive_shell_is_one_process(monkeypatch, step):
    assert not any(adopted(monkeypatch, NTASKS=8, PROCID=0, **step))


def test_two_of_slurms_machines_save_on_its_signal_and_end_on_one_ranks_hash(tmp_path, monkeypatch):
    def under_srun(restart):
        rank = os.environ["RANK"]
        for name in OF_A_LAUNCHER[:-1]:
            del os.environ[name]
        os.environ.update(SLURM_STEP_ID="0", SLURM_NTASKS="2", SLURM_STEP_TASKS_PER_NODE="1(x2)", SLURM_LOCALID="0")
        os.environ.update(SLURM_PROCID=rank, SLURM_NODEID=rank, SLURM_STEP_NODELIST="127.0.0.[1-2]")
        if not restart:
            warning = lambda *_: signal.raise_signal(signal.SIGUSR1)  # noqa: E731
            monkeypatch.setattr(building._ConfigWriter, "batch_start", warning)
        result = invoke(*SHORT)
        return result.exit_code, result.output

    monkeypatch.chdir(tmp_path)
    assert [status for status, _ in on_ranks(2, under_srun, restart=False)] == [143, 143]
    said = on_ranks(2, under_srun, restart=True)[0][1]
    assert "Resuming from step 1 " in said
    assert re.search(r"weights hash: \w+", said)[0] in on_ranks(1, lambda: invoke(*SHORT, "run_name=one").output)[0]


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.slow
def test_a_machine_is_waited_for_as_long_as_it_lives(tmp_path, monkeypatch, is_frozen):
    def prepare(*arguments, prepare=building.trainer_arguments):
        if os.environ["RANK"] == "1":
            # A call that never lets go of the interpreter would show no life either.
            monkeypatch.setattr(together, "_BEAT_SECONDS", 60 if is_frozen else 0.2)
            time.sleep(7)
        return prepare(*arguments)

    def main():
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NODE_RANK=os.environ["RANK"])
        return invoke(*SHORT, "dist_timeout=4").output

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(together, "_BEAT_SECONDS", 0.2)
    monkeypatch.setattr(together, "_QUIET_SECONDS", 1)
    monkeypatch.setattr(building, "trainer_arguments", prepare)
    said = on_ranks(2, main)[0]
    assert "Waiting for rank 1 to prepare its data" in said
    assert ("has shown no life for 4 s" if is_frozen else "weights hash") in said
