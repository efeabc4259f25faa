"""What `bit_exact` costs, against the same Trainer without it."""

import ctypes
import statistics
import time
from functools import partial
from pathlib import Path

from harness import memory, ratio_in_turns, table
from suite_training import on_ranks, quickstart_trainer

MODELS = {"The quickstart's": [], "20 million parameters": ["model.d_model=528", "model.n_layers=6"]}


def prepare(folder):
    """The quickstart brings its own data."""


def trainer_with(model, bit_exact, *overrides):
    import torch

    torch.set_num_threads(1)
    return quickstart_trainer(False, "scheduler=null", f"bit_exact={bit_exact}", *MODELS[model], *overrides)


def steps_a_second(trainers, model):
    """Each trainer's, in several turns. They alternate, so that the machine's slow spells fall on both alike."""
    import composer

    class Clock(composer.Callback):
        def fit_start(self, state, logger):
            self.ticks = []

        def batch_end(self, state, logger):
            self.ticks.append(time.perf_counter())

    rates, (turns, steps) = ([], []), (7, 3) if MODELS[model] else (30, 8)
    for trainer in trainers:
        trainer.state.callbacks.append(Clock())
    for _ in range(turns):
        for trainer, found in zip(trainers, rates):
            trainer.fit(duration=f"{steps}ba")
            ticks = trainer.state.callbacks[-1].ticks
            found.append((len(ticks) - 1) / (ticks[-1] - ticks[0]))
    return rates


@table(
    "bit_exact: steps a second, on one thread a rank",
    settings=[{"model": model, "ranks": ranks} for model in MODELS for ranks in (1, 2)],
)
def speed(folder, model, ranks):
    def run():
        return steps_a_second([trainer_with(model, bit_exact) for bit_exact in (True, False)], model)

    exact, plain = on_ranks(ranks, run)
    return {
        "Model": model,
        "Ranks": ranks,
        "With": round(statistics.median(exact), 2),
        "Without": round(statistics.median(plain), 2),
        "Ratio in alternating turns": ratio_in_turns(exact, plain),
    }


def loopback_bytes():
    [line] = [line for line in Path("/proc/net/dev").read_text().splitlines() if line.split()[0] == "lo:"]
    return int(line.split()[1])


@table(
    "bit_exact: memory and traffic with 20 million parameters",
    settings=[{"ranks": ranks, "count": count} for ranks, count in [(1, 4), (1, 16), (2, 4), (4, 16), (3, 16)]],
)
def memory_and_traffic(folder, ranks, count):
    import composer

    def run(bit_exact):
        # Has glibc return freed tensors at once, so that the peak is of memory in use.
        ctypes.CDLL(None).mallopt(-3, 1 << 16)
        sizes = [f"global_train_batch_size={count}", "device_train_microbatch_size=1"]
        trainer = trainer_with("20 million parameters", bit_exact, *sizes)
        trainer.fit(duration="2ba")
        Path("/proc/self/clear_refs").write_text("5")
        before = loopback_bytes()
        trainer.fit(duration="2ba")
        sent = (loopback_bytes() - before) / 2 / ranks
        gradients = sum(parameter.nbytes for parameter in trainer.state.model.parameters())
        return max(composer.utils.dist.all_gather_object(memory("VmHWM"))) * 2**20 / gradients, sent / gradients

    (peak, sent), (plain_peak, plain_sent) = (on_ranks(ranks, partial(run, choice)) for choice in (True, False))
    return {
        "Ranks": ranks,
        "Microbatches": count,
        "Extra peak memory of the worst rank, in gradients": round(peak - plain_peak, 1),
        "Gradients that a rank sends in a step": f"{sent:.2f}",
        "Under DDP's all-reduce": f"{plain_sent:.2f}",
    }


@table(
    "bit_exact on paper: larger worlds",
    settings=[
        {"ranks": ranks, "count": count}
        for ranks, count in [(64, 64), (64, 1000), (1024, 1024), (1024, 8192), (96, 768), (1000, 8000)]
    ],
)
def on_paper(folder, ranks, count):
    from loaderspec.specs._runtime import microbatches_of
    from loaderspec.trainer._exact.tree import PartialSums, spans_by_rank

    held = 0
    for rank in range(ranks):
        sums = PartialSums(count, lambda *_: None)
        for index in microbatches_of(count, rank, ranks):
            held = max(held, len(sums.sums) + 1)
            sums.push(range(index, index + 1), None)
    sent = [len(spans) for spans in spans_by_rank(count, ranks)]
    return {
        "Ranks": f"{ranks:,}",
        "Microbatches": f"{count:,}",
        "Gradients held at once (DDP: 2)": held,
        "Traffic ÷ an all-reduce's: mean": f"{(statistics.mean(sent) + 1) / 2:.2f}",
        "Worst rank": f"{(max(sent) + 1) / 2:.2f}",
    }
