"""The command line in real processes."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
import torch
from relay import free_port
from support import ROOT, commanded, invoke, largest_difference, on_ranks, run_command

from loaderspec._corpus import pydoc_corpus

SHORT = ["quickstart", "max_duration=6ba", "save_interval=3ba", "eval_subset_num_batches=1", "model.d_model=16"]
SHORT += ["optimizer.name=sgd", "optimizer.lr=0.1", "scheduler=null", "progress_bar=false"]

pytestmark = pytest.mark.slow

OWN_CODE = """
import os, torch
from composer.models import ComposerClassifier
from loaderspec import DataloaderSpec

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        if os.environ.get("RANK") == "1" and index > 30:
            raise KeyError("the real cause")
        return torch.randn(3), index % 2

def rows(shuffle: bool = True):
    return DataloaderSpec(Rows(), drop_last=True, shuffle=shuffle)

def model(width: int):
    return ComposerClassifier(torch.nn.Linear(width, 2), 2)
"""
OWN_YAML = """
max_duration: 2ep
global_train_batch_size: 8
model: {name: "own_code:model", width: 3}
optimizer: {name: adamw, lr: 1e-3}
scheduler: [{name: linear}, {name: step, step_size: 1ep}]
algorithms: {label_smoothing: {smoothing: 0.1}}
callbacks: {lr_monitor: {}, speed_monitor: }
loggers: {file: {filename: log.txt}}
train_loader:
  name: mixture
  num_workers: 1
  dataset:
    weights: [3, 1]
    specs: [{name: "own_code:rows"}, {name: synthetic, dataset: {size: 8, shape: [3]}}]
eval_loader:
  - {label: own, name: "own_code:rows"}
  - {label: made_up, name: synthetic, dataset: {size: 3, shape: 3}}
save_folder: saved
progress_bar: false
"""


def weights_in(folder):
    return torch.load(folder / "runs/quickstart/latest-rank0.pt", weights_only=False)["state"]["model"]


def processes_in(folder):
    return [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(folder)]


@pytest.fixture(scope="module")
def one_rank_weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")

    def main():
        os.chdir(folder)
        return invoke("train", *SHORT).exit_code

    assert on_ranks(1, main) == [0]
    return weights_in(folder)


def test_the_quickstart_learns_on_two_ranks_through_a_sigterm(tmp_path):
    arguments = ["train", "-n", "2", "quickstart", "max_duration=150ba", "save_interval=140ba"]
    launcher = subprocess.Popen(
        [sys.executable, "-m", "loaderspec", *arguments], cwd=tmp_path, stderr=subprocess.DEVNULL
    )
    while not (tmp_path / "runs/quickstart/config.yaml").exists() and launcher.poll() is None:
        time.sleep(0.1)
    launcher.send_signal(signal.SIGTERM)
    assert launcher.wait(60) == 143
    result = run_command(*arguments, "prefetch_factor=3", cwd=tmp_path)
    assert not re.search("[\r\x1b]|NODENAME|%\\|", result.stderr + result.stdout)
    assert result.stderr.count("The config has changed") == 1
    assert len(re.findall(r"^After 150 steps \(100%\): metrics/eval/", result.stderr, re.M)) == 1
    assert result.stdout.splitlines()[-1].startswith("  checkpoint: ")
    assert 0 < int(re.search(r"Resuming from step (\d+)", result.stdout)[1]) < 140
    with h5py.File(pydoc_corpus().local_path()) as file:
        shares = np.unique(file["data"][:], return_counts=True)[1] / len(file["data"])
    assert float(re.search(r"LanguageCrossEntropy: (\S+)", result.stdout)[1]) < -(shares * np.log(shares)).sum() - 0.7


@pytest.fixture
def own_project(tmp_path):
    (tmp_path / "own_code.py").write_text(OWN_CODE)
    (tmp_path / "run.yaml").write_text(OWN_YAML)
    return tmp_path


def test_a_yaml_reaches_users_code_and_composers_parts_and_its_saved_config_runs(own_project):
    def main(*arguments):
        os.chdir(own_project)
        result = invoke("train", *arguments)
        assert result.exit_code == 0, result.output
        return result.stdout.splitlines()[2:-1]

    [summary] = on_ranks(1, main, "run.yaml")
    assert {"eval/own", "eval/made_up"} == set(re.findall(r"metrics/(eval/\w+)/", "".join(summary)))
    assert "lr-AdamW" in (own_project / "log.txt").read_text()
    assert "Set autoresume to go on" in commanded(own_project, "train", "run.yaml", "loggers=null", fails=True)
    assert on_ranks(1, main, "saved/config.yaml", "save_folder=again", "loggers=null") == [summary]


def test_a_failed_rank_shows_its_own_error_once_and_leaves_no_process(own_project):
    result = run_command("train", "-n", "2", "run.yaml", "loggers=null", cwd=own_project)
    assert result.returncode == 1
    assert result.stderr.count("the real cause") == 1
    assert "[rank 1] Error: Row" in result.stderr
    assert "Traceback" not in result.stderr
    assert not processes_in(own_project)


def test_a_sigterm_while_sruns_ranks_are_ending_prints_no_traceback(own_project):
    late_signal = "import atexit, signal\natexit.register(signal.raise_signal, signal.SIGTERM)\n"
    (own_project / "own_code.py").write_text(OWN_CODE.replace("index > 30", "False") + late_signal)
    command = [sys.executable, "-m", "loaderspec", "train", "run.yaml", "loggers=null"]
    step = os.environ | {"SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "MASTER_PORT": str(free_port())}
    tasks = [step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
    ranks = [subprocess.Popen(command, cwd=own_project, env=task, stderr=subprocess.PIPE, text=True) for task in tasks]
    said = "".join(rank.communicate(timeout=200)[1] for rank in ranks)
    assert [rank.returncode for rank in ranks] == [0, 0], said
    assert "Traceback" not in said


@pytest.mark.parametrize("launcher", ["torchrun", "composer"])
def test_two_machines_on_loopback_resume_and_match_one_rank(tmp_path, one_rank_weights, launcher):
    def command(node, port):
        if launcher == "torchrun":
            options = f"--nnodes 2 --nproc-per-node 1 --node-rank {node} --master-addr 127.0.0.1 --master-port {port}"
        else:
            options = f"-n 1 --world_size 2 --node_rank {node} --master_addr 127.0.0.1 --master_port {port}"
        return [str(Path(sys.executable).with_name(launcher)), *options.split(), "-m", "loaderspec", "train", *SHORT]

    for limit in "max_duration=3ba", "max_duration=6ba":
        port = free_port()
        nodes = [subprocess.Popen([*command(node, port), limit], cwd=tmp_path) for node in range(2)]
        assert [node.wait(200) for node in nodes] == [0, 0]
    assert largest_difference(one_rank_weights, weights_in(tmp_path)) < 1e-5


@pytest.mark.parametrize(
    "options", ["--kills 6 --ranks 3 --seed 3 --fsdp", "--kills 3 --ranks 2 --seed 4 --launcher --bucket"]
)
def test_a_short_soak_ends_on_the_unbroken_runs_hash(options):
    command = [sys.executable, ROOT / "scripts/soak.py", *options.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"ranks: \{1: \d, 2: .* Resumed from [1-9].* Unbroken: (\w+). Killed: \1", result.stdout)
