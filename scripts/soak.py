"""Kill a training run with SIGKILL again and again, and check that it ends on an unbroken run's weights.

Each attempt runs the same `loaderspec train` arguments on ranks forked from this process, which spares the import of
Composer. With --launcher it runs the real `loaderspec train -n` command and kills only the launcher.
Every other kill waits until a checkpoint is being written.
"""

import argparse
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import torch

import loaderspec.config.building  # noqa: F401
from loaderspec.cli import main as command_line


def run_rank(folder, arguments, variables):
    os.chdir(folder)
    os.environ.update(variables)
    with open(folder / "log.txt", "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    if not variables:
        os.execv(sys.executable, [sys.executable, "-m", "loaderspec", *arguments])
    command_line(arguments)


def start(folder, arguments, ranks, launcher):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "NODE_RANK": "0"}
    shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    jobs = [(arguments, shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}) for rank in range(ranks)]
    jobs = [([*arguments, "-n", str(ranks)], {})] if launcher else jobs
    processes = [multiprocessing.get_context("fork").Process(target=run_rank, args=(folder, *job)) for job in jobs]
    for process in processes:
        process.start()
    return processes


def wait_until(condition, processes, folder):
    while not condition():
        if not all(process.is_alive() for process in processes):
            sys.exit(f"The run ended before it was killed:\n{(folder / 'log.txt').read_text()[-3000:]}")
        time.sleep(0.0005)


def finish(folder, processes):
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        sys.exit((folder / "log.txt").read_text()[-3000:])
    return torch.load(folder / "out/latest-rank0.pt", weights_only=False)["state"]["model"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--launcher", action="store_true")
    options = parser.parse_args()
    chance = random.Random(options.seed)
    arguments = (
        f"train quickstart max_duration={12 * options.kills + 20}ba save_folder=out save_interval=2ba model.d_model=32 "
        "eval_interval=5ba eval_subset_num_batches=1 progress_bar=false train_loader.dataset.data_subset=0-0.05"
    ).split()
    with tempfile.TemporaryDirectory() as unbroken, tempfile.TemporaryDirectory() as broken:
        expected = finish(Path(unbroken), start(Path(unbroken), arguments, options.ranks, options.launcher))
        folder, mid_save = Path(broken), 0
        config, unfinished = folder / "out/config.yaml", folder / "out/.unfinished"
        for kill in range(options.kills):
            config.unlink(missing_ok=True)
            began = time.time()
            processes = start(folder, arguments, options.ranks, options.launcher)
            # The config is written at the first step. One kill in ten falls in the start-up instead.
            if kill % 10 != 4:
                wait_until(config.exists, processes, folder)
            time.sleep(chance.uniform(0, 0.15))
            if kill % 2:
                wait_until(unfinished.exists, processes, folder)
                time.sleep(chance.uniform(0, 0.005))
            for process in processes:
                process.kill()
            for process in processes:
                process.join()
            mid_save += unfinished.exists() and unfinished.stat().st_mtime > began
        found = finish(folder, start(folder, arguments, options.ranks, options.launcher))
    same = all(torch.equal(expected[name], found[name]) for name in expected)
    print(f"{options.kills} kills, {mid_save} during a save: weights are {'bit-identical' if same else 'DIFFERENT'}.")
    sys.exit(not same)


if __name__ == "__main__":
    main()
