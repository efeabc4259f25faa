"""Whole training runs, with the plugin and with stock Composer."""

import multiprocessing
import os
import socket
import tempfile
import time

from harness import ratio_in_turns, table, torch_loader

TRAINERS = "loaderspec, bit_exact", "loaderspec", "stock Composer"


def prepare(folder):
    from suite_images import write_cifar

    write_cifar(folder)


def on_ranks(world, function):
    """Rank 0's result of `function`, run in forked processes."""
    import loaderspec.config.building  # noqa: F401

    context = multiprocessing.get_context("fork")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    results = context.SimpleQueue()

    def main(rank):
        import torch

        torch.set_num_threads(max(1, os.cpu_count() // world))
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
        os.environ.update(NODE_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        result = None
        try:
            result = function()
        finally:
            if rank == 0:
                results.put(result)

    processes = [context.Process(target=main, args=(rank,)) for rank in range(world)]
    for process in processes:
        process.start()
    result = results.get()
    for process in processes:
        process.join()
    return result


def quickstart_trainer(stock, *overrides):
    """The quickstart, or its model, optimizer and dataset behind Composer's own sampler and Trainer."""
    import composer
    import torch

    from loaderspec.config._load import load_config
    from loaderspec.config.building import trainer_arguments
    from loaderspec.trainer import Trainer

    quiet = ["save_folder=null", "autoresume=false", "progress_bar=false", "eval_loader=null", "eval_interval=1"]
    arguments = trainer_arguments(load_config("quickstart", [*quiet, *overrides]))
    if not stock:
        return Trainer(**arguments)
    dataset, size = arguments["train_dataloader"].dataset, arguments.pop("global_train_batch_size")
    del arguments["bit_exact"]
    sampler = composer.utils.dist.get_sampler(dataset, shuffle=True, drop_last=True)
    loader = torch.utils.data.DataLoader(dataset, size // sampler.num_replicas, sampler=sampler, drop_last=True)
    return composer.Trainer(**{**arguments, "train_dataloader": loader})


@table("The whole quickstart on 1 and 2 ranks", settings=[{"kind": kind} for kind in TRAINERS])
def one_seed_one_run(folder, kind):
    import composer

    def run():
        trainer, losses = quickstart_trainer(kind == "stock Composer", f"bit_exact={'bit_exact' in kind}"), []

        class Recorder(composer.Callback):
            def batch_end(self, state, logger):
                losses.append(state.total_loss_dict["loss/train/total"])

        trainer.state.callbacks.append(Recorder())
        trainer.fit()
        return losses, [parameter.detach().numpy() for parameter in trainer.state.model.parameters()]

    (one, first), (two, second) = on_ranks(1, run), on_ranks(2, run)
    return {
        "Trainer": kind,
        "Largest loss difference": f"{max(abs(a - b) for a, b in zip(one, two)):.1e}",
        "Largest weight difference": f"{max(abs(a - b).max() for a, b in zip(first, second)):.1e}",
        "_losses": {"1 rank": [round(loss, 4) for loss in one], "2 ranks": [round(loss, 4) for loss in two]},
    }


@table("Resuming a Trainer", settings=[{"step": 10}, {"step": 10**6}], is_repeated=True)
def resuming(folder, step):
    import torch
    from composer.models import ComposerClassifier

    from loaderspec import Trainer
    from loaderspec.datasets import synthetic

    def trainer(**options):
        model, spec = ComposerClassifier(torch.nn.Linear(8, 2), 2), synthetic.spec(10**9, 8)
        return Trainer(model=model, train_dataloader=spec, global_train_batch_size=32, progress_bar=False, **options)

    # Move the clock rather than train a million steps.
    earlier = trainer(save_folder=tempfile.mkdtemp(dir=folder))
    earlier.state.timestamp = earlier.state.timestamp.copy(batch=step - 1, batch_in_epoch=step - 1)
    earlier.fit(duration="1ba")
    times = []
    for _ in range(5):
        began = time.perf_counter()
        trainer(load_path=earlier.saved_checkpoints[-1]).fit(duration="1ba")
        times.append(time.perf_counter() - began)
    return {"From step": f"{step:,}", "Load and train one step, ms (median of 5)": round(sorted(times)[2] * 1e3)}


def cifar_trainer(folder, workers):
    """A tiny network, which waits for its data. With `workers`, on stock Composer and torchvision."""
    import composer
    import torch
    from suite_images import torchvision_cifar

    from loaderspec import Trainer
    from loaderspec.datasets import cifar10

    layers = torch.nn.Conv2d(3, 16, 4, stride=4), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(1024, 10)
    options = {"model": composer.models.ComposerClassifier(torch.nn.Sequential(*layers), 10), "progress_bar": False}
    if workers is None:
        return Trainer(train_dataloader=cifar10.spec(folder), global_train_batch_size=256, **options)
    return composer.Trainer(
        train_dataloader=torch_loader(torchvision_cifar(folder), 256, workers), spin_dataloaders=False, **options
    )


@table(
    "Training steps a second, against stock Composer", settings=[{"loading_matters": True}, {"loading_matters": False}]
)
def end_to_end(folder, loading_matters):
    """The trainers take turns in one process, so that the machine's slow spells fall on all alike."""
    import statistics

    import composer

    class Clock(composer.Callback):
        def fit_start(self, state, logger):
            self.ticks = []

        def batch_end(self, state, logger):
            self.ticks.append(time.perf_counter())

    if loading_matters:
        trainers, turns, steps = [cifar_trainer(folder, workers) for workers in (None, 0, 2)], 3, 30
    else:
        trainers, turns, steps = (
            [quickstart_trainer(stock, "scheduler=null", "bit_exact=false") for stock in (False, True)],
            40,
            8,
        )
    rates = [[] for _ in trainers]
    for trainer in trainers:
        trainer.state.callbacks.append(Clock())
    for _ in range(turns):
        for trainer, found in zip(trainers, rates):
            trainer.fit(duration=f"{steps}ba", spin_dataloaders=False)
            ticks = trainer.state.callbacks[-1].ticks[1:]
            found.append((len(ticks) - 1) / (ticks[-1] - ticks[0]))
    ours, stock = rates[0], max(rates[1:], key=statistics.median)
    return {
        "Run": "CIFAR-10, tiny CNN: loading matters" if loading_matters else "The quickstart: loading does not",
        "loaderspec": round(statistics.median(ours), 1),
        "Stock, at its best": round(statistics.median(stock), 1),
        "Ratio in alternating turns": ratio_in_turns(ours, stock),
    }


@table("loaderspec inspect quickstart", settings=[{"step": 0}, {"step": 10**6}], is_repeated=True)
def inspecting(folder, step):
    import subprocess
    import sys

    times = []
    for _ in range(5):
        began = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "loaderspec", "inspect", "quickstart", f"--step={step}"],
            check=True,
            capture_output=True,
        )
        times.append(time.perf_counter() - began)
    return {"--step": f"{step:,}", "Whole command, s (median of 5)": round(sorted(times)[2], 2)}
