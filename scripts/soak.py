"""Kill a training run again and again, restart it on a random number of ranks, and compare it with an unbroken run.

Each attempt runs the same `loaderspec train` arguments. With --launcher that is the real command with -n. Otherwise
the ranks are forked from this process, which spares each its import of Composer.

Every other SIGKILL waits until a checkpoint is being written, and hits all the ranks at once. The others hit the
launcher alone, if there is one, and the next attempt starts without waiting for its ranks to notice. Every third signal
is a SIGTERM to the whole process group, after which the next attempt must go on from the very step that was reached.
At the end no process and no temporary file may be left.
"""

import argparse
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import psutil
from relay import free_port, s3_on_loopback, variables_for
from stand_ins import stand_in_for_gpus

import loaderspec.config.building  # noqa: F401
from loaderspec.cli import main as command_line


class OnDisk:
    """Watches a run's save_folder."""

    def __init__(self, folder):
        self.place, self._folder = "out", folder / "out"

    def forget(self):
        """Called before each attempt."""
        (self._folder / "config.yaml").unlink(missing_ok=True)
        self._since = time.time()

    def has_begun(self):
        """The config is written at an attempt's first step."""
        return (self._folder / "config.yaml").exists()

    def latest(self):
        return (self._folder / "latest-rank0.pt").resolve()

    def is_saving(self):
        with suppress(FileNotFoundError):
            return (self._folder / ".unfinished").stat().st_mtime > self._since


class InBucket:
    """The same for a bucket on loopback, through the log of a relay that fails one request in five."""

    def __init__(self, endpoint, relay):
        import boto3

        os.environ.update(variables_for(f"http://127.0.0.1:{relay.port}"))
        boto3.client("s3", endpoint_url=endpoint).create_bucket(Bucket="soak")
        self.place, self._relay = "s3://soak/out", relay

    def forget(self):
        faults = [each for fault in (503, "reset", "cut") for each in (None, None, None, None, fault)]
        self._relay.set(faults=faults, repeats=True, methods=["GET", "HEAD", "PUT", "POST", "DELETE"], latency=0.01)

    def _written(self):
        return [
            each["path"] for each in self._relay.requests() if each["method"] == "PUT" and ".lease" not in each["path"]
        ]

    def has_begun(self):
        return any("config.yaml" in path for path in self._written())

    def latest(self):
        return sum(".symlink" in path for path in self._written())

    def is_saving(self):
        return any("-ba" in path for path in self._written()[-1:])


def run_rank(folder, arguments, variables):
    os.setsid()
    os.chdir(folder)
    (folder / "tmp").mkdir(exist_ok=True)
    os.environ.update(variables, TMPDIR=str(folder / "tmp"))
    tempfile.tempdir = None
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
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "NODE_RANK": "0"}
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


def wait_for_a_save(saves, processes, folder):
    before = saves.latest()
    wait_until(lambda: saves.latest() != before, processes, folder, pause=0.005)


def groups_of(processes):
    """The launcher's and the ranks'. A fetcher is left out: it must end of itself."""
    children = [child for each in processes for child in psutil.Process(each.pid).children()]
    return [each.pid for each in processes] + [child.pid for child in children if "loaderspec" in child.cmdline()]


def send(number, groups, processes):
    for group in groups:
        with suppress(ProcessLookupError):
            os.killpg(group, number)
    for process in processes:
        process.join()


def left_behind(folder):
    """The run's processes and temporary files, once the former have had a moment to end."""
    for _ in range(50):
        alive = [each for each in psutil.process_iter(["cwd", "cmdline"]) if each.info["cwd"] == str(folder)]
        time.sleep(0.1 * bool(alive))
    # torch 2.7 writes this small module whenever it is imported, and removes it only at a normal exit.
    files = [path for path in (folder / "tmp").rglob("*") if path.is_file() and "_remote_module_" not in path.name]
    return [each.info["cmdline"] for each in alive] + list(map(str, files))


def finish(folder, processes):
    """The hash that the run prints."""
    for process in processes:
        process.join()
    log = (folder / "log.txt").read_text()
    if any(process.exitcode for process in processes):
        sys.exit(log[-3000:])
    return re.search(r"weights hash: (\w+)", log)[1]


def interrupt(number, processes, saves, folder, chance, launcher):
    """Ends an attempt in the way that its number picks, and returns a name for that."""
    # One kill in ten falls in the start-up.
    if number % 10 == 4:
        time.sleep(chance.uniform(0, 10 if launcher else 0.1))
        for process in processes:
            process.kill()
            process.join()
        return "kill -9 at the start"
    wait_until(saves.has_begun, processes, folder, pause=0.01)
    for _ in range(chance.randint(0, 3)):
        wait_for_a_save(saves, processes, folder)
    time.sleep(chance.uniform(0, 0.1))
    if number % 3 == 2:
        before = len((folder / "log.txt").read_text())
        send(signal.SIGTERM, [each.pid for each in processes], processes)
        if "SIGTERM: saved" not in (said := (folder / "log.txt").read_text()[before:]):
            sys.exit(f"SIGTERM saved nothing:\n{said[-3000:]}")
        return "SIGTERM"
    if number % 2 == 0:
        send(signal.SIGKILL, [each.pid for each in processes], processes)
        return "kill -9"
    groups = groups_of(processes)
    wait_until(saves.is_saving, processes, folder, pause=0.0005)
    time.sleep(chance.uniform(0, 0.005))
    send(signal.SIGKILL, groups, processes)
    return "kill -9 during a save" if saves.is_saving() else "kill -9"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=4, help="the most ranks of an attempt")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bucket", action="store_true", help="save to an S3 server on loopback, behind a faulty relay")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--launcher", action="store_true")
    how.add_argument("--fsdp", action="store_true", help="most attempts run under FSDP, on CPUs in place of GPUs")
    options = parser.parse_args()
    chance = random.Random(options.seed)
    arguments = (
        f"train quickstart max_duration={12 * options.kills + 40}ba save_interval=2ba model.d_model=32 "
        "eval_interval=5ba eval_subset_num_batches=1 progress_bar=false train_loader.dataset.data_subset=0-0.05"
    ).split()
    worlds = [chance.randint(1, options.ranks) for _ in range(options.kills + 1)]
    shardings = [[], ["fsdp_config={}"], ["fsdp_config={state_dict_type: sharded}"]]
    attempts = [[*arguments, *(chance.choice(shardings) if options.fsdp else [])] for _ in worlds]
    with ExitStack() as stack:
        unbroken, folder = (Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2))
        expected = finish(unbroken, start(unbroken, [*arguments, "save_folder=out"], 1, launcher=False))
        saves = InBucket(*stack.enter_context(s3_on_loopback())) if options.bucket else OnDisk(folder)
        ends = Counter()
        for number, ranks in enumerate(worlds):
            saves.forget()
            processes = start(folder, [*attempts[number], f"save_folder={saves.place}"], ranks, options.launcher)
            if number < options.kills:
                ends[end := interrupt(number, processes, saves, folder, chance, options.launcher)] += 1
                print(f"Signal {number + 1}, on {ranks} ranks: {end}.", file=sys.stderr)
        found, left, log = finish(folder, processes), left_behind(folder), (folder / "log.txt").read_text()
    resumed = re.findall(r"Resuming from step (\d+)", log)
    after_sigterm = re.findall(r"SIGTERM: saved[^\n]* step (\d+).*?Resuming from step (\d+)", log, re.DOTALL)
    lost = sum(int(saved) > int(loaded) for saved, loaded in after_sigterm)
    print(
        f"Signals: {dict(ends)}. Attempts by ranks: {dict(sorted(Counter(worlds).items()))}. "
        f"Resumed from {len(set(resumed))} different steps. Saves lost after SIGTERM: {lost}. Left behind: {left}. "
        f"Unbroken: {expected}. Killed: {found}."
    )
    sys.exit(found != expected or bool(lost or left))


if __name__ == "__main__":
    main()
