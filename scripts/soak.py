"""Kill a training run again and again, restart it on a random number of ranks, and compare it with an unbroken run.

Each attempt runs the same `loaderspec train` arguments. With --launcher that is the real command with -n. Otherwise
the ranks are forked from this process, which spares each its import of Composer.

Every other SIGKILL waits until a checkpoint is being written, and hits all the run's processes at once. The others
hit the launcher alone, if there is one, and the next attempt starts without waiting for its ranks to notice.
"""

import argparse
import multiprocessing
import os
import random
import re
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import psutil
from stand_ins import stand_in_for_gpus

import loaderspec.config.building  # noqa: F401
from loaderspec.cli import main as command_line


def run_rank(folder, arguments, variables):
    os.chdir(folder)
    os.environ.update(variables)
    with open(folder / "log.txt", "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    if not variables:
        del os.environ["OMP_NUM_THREADS"]
        os.execv(sys.executable, [sys.executable, "-m", "loaderspec", *arguments])
    if any(argument.startswith("fsdp_config") for argument in arguments):
        stand_in_for_gpus()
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


def wait_until(condition, processes, folder, pause):
    while not condition():
        if not all(process.is_alive() for process in processes):
            sys.exit(f"The run ended before it was killed:\n{(folder / 'log.txt').read_text()[-3000:]}")
        time.sleep(pause)


def next_save(link):
    before = link.resolve()
    return lambda: link.resolve() != before


def kill(processes, descendants=()):
    for process in *descendants, *processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for process in processes:
        process.join()


def finish(folder, processes):
    """The hash that the run prints."""
    for process in processes:
        process.join()
    log = (folder / "log.txt").read_text()
    if any(process.exitcode for process in processes):
        sys.exit(log[-3000:])
    return re.search(r"weights hash: (\w+)", log)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=4, help="the most ranks of an attempt")
    parser.add_argument("--seed", type=int, default=0)
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--launcher", action="store_true")
    how.add_argument("--fsdp", action="store_true", help="most attempts run under FSDP, on CPUs in place of GPUs")
    options = parser.parse_args()
    chance = random.Random(options.seed)
    arguments = (
        f"train quickstart max_duration={12 * options.kills + 40}ba save_folder=out save_interval=2ba model.d_model=32 "
        "eval_interval=5ba eval_subset_num_batches=1 progress_bar=false train_loader.dataset.data_subset=0-0.05"
    ).split()
    worlds = [chance.randint(1, options.ranks) for _ in range(options.kills + 1)]
    shardings = [[], ["fsdp_config={}"], ["fsdp_config={state_dict_type: sharded}"]]
    attempts = [[*arguments, *(chance.choice(shardings) if options.fsdp else [])] for _ in worlds]
    with tempfile.TemporaryDirectory() as unbroken, tempfile.TemporaryDirectory() as broken:
        expected = finish(Path(unbroken), start(Path(unbroken), arguments, 1, launcher=False))
        folder, mid_save = Path(broken), 0
        config, unfinished = folder / "out/config.yaml", folder / "out/.unfinished"
        for number, ranks in enumerate(worlds[:-1]):
            config.unlink(missing_ok=True)
            began = time.time()

            def is_saving(began=began):
                with suppress(FileNotFoundError):
                    return unfinished.stat().st_mtime > began

            processes = start(folder, attempts[number], ranks, options.launcher)
            # The config is written at the first step. One kill in ten falls in the start-up instead.
            if number % 10 == 4:
                time.sleep(chance.uniform(0, 10 if options.launcher else 0.1))
            else:
                wait_until(config.exists, processes, folder, pause=0.01)
                for _ in range(chance.randint(0, 3)):
                    wait_until(next_save(folder / "out/latest-rank0.pt"), processes, folder, pause=0.005)
                time.sleep(chance.uniform(0, 0.1))
            if number % 2:
                descendants = [child for each in processes for child in psutil.Process(each.pid).children(True)]
                wait_until(is_saving, processes, folder, pause=0.0005)
                time.sleep(chance.uniform(0, 0.005))
                kill(processes, descendants)
                mid_save += bool(is_saving())
            else:
                kill(processes)
            print(f"Kill {number + 1}, on {ranks} ranks.", file=sys.stderr)
        found = finish(folder, start(folder, attempts[-1], worlds[-1], options.launcher))
        resumed = re.findall(r"Resuming from step (\d+)", (folder / "log.txt").read_text())
    print(
        f"{options.kills} kills, {mid_save} during a save. Attempts by ranks: {dict(sorted(Counter(worlds).items()))}. "
        f"Resumed from {len(set(resumed))} different steps. Unbroken: {expected}. Killed: {found}."
    )
    sys.exit(found != expected)


if __name__ == "__main__":
    main()
