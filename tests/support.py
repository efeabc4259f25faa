"""Datasets, comparisons and process helpers that the tests share."""

import hashlib
import multiprocessing
import os
import pickle
import random
import re
import subprocess
import sys
import traceback
import warnings
from contextlib import contextmanager
from multiprocessing.connection import wait
from pathlib import Path

import h5py
import numpy as np
import torch
from relay import free_port

from loaderspec import DataloaderSpec, Loader
from loaderspec.specs._contract import traits_of
from loaderspec.specs._runtime import cursor_of

ROOT = Path(__file__).parent.parent


class Noisy(torch.utils.data.Dataset):
    """A user's dataset that draws from all three global generators."""

    def __init__(self, size, broken=()):
        self.size, self.broken, self.reads = size, broken, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads.append(index)
        if index in self.broken:
            raise OSError(f"cannot decode picture{index}.jpg")
        return index, torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])


class Counter(torch.utils.data.IterableDataset):
    """A stream with a state of its own."""

    def __init__(self, size, read=int):
        self.size, self.read, self.at, self.reads = size, read, 0, []

    def __iter__(self):
        while self.at < self.size:
            self.at += 1
            self.reads.append(self.at - 1)
            yield self.read(self.at - 1)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class ByEpoch(Counter):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (100 * self.epoch + row for row in super().__iter__())

    def state_dict(self):
        return {"at": self.at, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.__dict__.update(state)


def spec_of(dataset, drop_last=False, shuffle=True, **fields):
    return DataloaderSpec(dataset, drop_last=drop_last, shuffle=shuffle, **fields)


def write_h5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file[name] = array
    return path


def rows_of(batch, pads=None, path=""):
    """A batch as a list of plain rows, less trailing padding. Written apart from the product's own splitting.

    A field whose name begins with `each_` is a list of one tensor a row.
    """
    if isinstance(batch, (torch.Tensor, np.ndarray)):
        rows = batch.tolist()
        for row in rows if path in (pads or {}) else ():
            while row and row[-1] == pads[path]:
                row.pop()
        return rows
    if path.startswith("each_"):
        return [item.tolist() for item in batch]
    if isinstance(batch, (list, tuple)) and all(isinstance(item, (str, bytes)) for item in batch):
        return list(batch)
    columns = []
    for key, value in sorted(batch.items()) if hasattr(batch, "items") else enumerate(batch):
        if str(key).endswith("__offsets"):
            values, offsets = batch[key.replace("__offsets", "__values")].tolist(), value.tolist()
            columns.append([values[a:b] for a, b in zip(offsets, offsets[1:])])
        elif value is not None and not str(key).endswith("__values"):
            columns.append(rows_of(value, pads, f"{path}.{key}".lstrip(".")))
    return list(zip(*columns, strict=True))


def pads_of(spec):
    return traits_of(spec.dataset).padding.pad_values


def evaluation_loader(spec, size, **options):
    """Reads as the Trainer's evaluation does."""
    loader = Loader(spec._replace(drop_last=False), size, **options)
    cursor_of(loader).each_once = True
    return loader


def global_batches(spec, size, world=1, epochs=1, state=None, **options):
    """Each step's rows, joined over the ranks."""
    pads, by_rank = pads_of(spec), []
    for rank in range(world):
        with Loader(spec, size, rank=rank, world_size=world, **{"seed": 5, **options}) as loader:
            if state is not None:
                loader.load_state_dict(state)
            by_rank.append([])
            while loader.epoch < epochs:
                by_rank[-1] += [rows_of(batch, pads) for batch in loader]
    return [[row for part in parts for row in part] for parts in zip(*by_rank, strict=True)]


def states_after_each_step(spec, size, epochs):
    loader = Loader(spec, size, seed=5)
    return [loader.state_dict()] + [loader.state_dict() for _ in loader.epochs(epochs)]


def on_ranks(world, function, *arguments, **keywords):
    """Each rank's result of `function`, run in real processes that are forked from this one."""
    context, port = multiprocessing.get_context("fork"), free_port()

    def main(rank, pipe):
        # torch makes its thread pool anew after a fork, and fails if two threads get there at once.
        torch.set_num_threads(1)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
        os.environ.update(NODE_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        try:
            pipe.send_bytes(pickle.dumps((True, function(*arguments, **keywords))))
        except BaseException:
            pipe.send_bytes(pickle.dumps((False, traceback.format_exc())))
        # Stay until all have answered: a rank that leaves resets its peers' connections.
        pipe.poll(120)

    pipes = [context.Pipe() for _ in range(world)]
    processes = [context.Process(target=main, args=(rank, pipe[1])) for rank, pipe in enumerate(pipes)]
    for process, (_, theirs) in zip(processes, pipes):
        process.start()
        theirs.close()
    results, waiting = {}, {pipe[0]: rank for rank, pipe in enumerate(pipes)}
    try:
        while waiting:
            ready = wait(list(waiting), timeout=200)
            assert ready, "the ranks hang"
            for pipe in ready:
                succeeded, results[waiting[pipe]] = pickle.loads(pipe.recv_bytes())
                assert succeeded, results[waiting[pipe]]
                del waiting[pipe]
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [results[rank] for rank in range(world)]


def run_command(*arguments, cwd=None):
    command = [sys.executable, "-m", "loaderspec", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)


def invoke(*arguments):
    """The command line, within this process."""
    from click.testing import CliRunner

    from loaderspec.cli import main

    return CliRunner().invoke(main, list(map(str, arguments)))


def commanded(folder, *arguments, ranks=1, fails=False, before=lambda: None):
    """What rank 0 prints when forked ranks run the command line in `folder`: its error if it `fails`."""

    def main():
        os.chdir(folder)
        before()
        result = invoke(*arguments)
        assert bool(result.exit_code) == fails, result.output
        return result.stderr if fails else result.stdout

    return on_ranks(ranks, main)[0]


def largest_difference(first, second):
    assert first.keys() == second.keys()
    return max(float((first[name].double() - second[name].double()).abs().max()) for name in first)


def rounded_digest(rows):
    """Of nested plain values, with floats to two places."""
    text = re.sub(r"-?\d+\.\d+(e-?\d+)?", lambda number: f"{float(number[0]):.2f}", repr(rows))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def numbers(batches):
    """The rows of batches that are each one vector."""
    return torch.cat(list(batches)).tolist()


@contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def whole(spec):
    """All the rows in order, as one batch."""
    return Loader(spec._replace(shuffle=False, drop_last=False), 10**6).peek()
