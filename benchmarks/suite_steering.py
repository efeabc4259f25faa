"""What the journal and the figures by source cost a step, and what a long history costs a resume and `diff`."""

import json
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
from harness import ratio_in_turns, table, with_spread
from suite_training import on_ranks

TURNS, STEPS_A_TURN = 24, 6
SOURCES = CHANGES = 100
MILLION = 10**6


def prepare(folder):
    """The quickstart brings its own data."""


def quickstart_with(folder, sources, is_recorded):
    """The quickstart, on so many parts of its corpus. If it is not recorded it has no journal, and no figures."""
    import torch

    from loaderspec.config import load_config
    from loaderspec.config.building import build_trainer
    from loaderspec.trainer._recording import recorder_of

    torch.set_num_threads(1)
    quiet = ["autoresume=false", "progress_bar=false", "eval_loader=null", "scheduler=null", "save_overwrite=true"]
    config = load_config("quickstart", [*quiet, f"save_folder={folder / 'run' if is_recorded else 'null'}"])
    if sources > 1:
        block, cuts = config["train_loader"], np.linspace(0, 0.9, sources + 1).round(3)
        parts = ({**block["dataset"], "data_subset": f"{start}-{stop}"} for start, stop in zip(cuts, cuts[1:]))
        specs = {f"part{number}": {"name": "tokens", "dataset": part} for number, part in enumerate(parts)}
        config["train_loader"] = {"name": "mixture", "dataset": {"specs": specs, "weights": [1] * sources}}
    trainer = build_trainer(config)
    if not is_recorded:
        recorder_of(trainer)._begin_tally = lambda *_: None
    return trainer


def timed_recording():
    """Returns a list that gets the seconds of each call that a step makes for the journal or the figures."""
    from loaderspec.specs._runtime import IndexedSource
    from loaderspec.trainer._recording import Recorder, tally

    def timed(function):
        def call(*arguments, **keywords):
            began = time.perf_counter()
            result = function(*arguments, **keywords)
            calls.append(time.perf_counter() - began)
            return result

        return call

    calls, own = [], ("begin_step", "note_gradients", "terms", "end_step")
    heard = ((tally.LossTally, name) for name in ("before_train_batch", "before_loss", "after_loss"))
    for owner, name in (IndexedSource, "checksums_of"), *((Recorder, name) for name in own), *heard:
        setattr(owner, name, timed(getattr(owner, name)))
    return calls


@table(
    "The journal and the figures by source",
    settings=[{"sources": sources, "ranks": ranks} for sources in (1, 4) for ranks in (1, 2)],
)
def cost_of_a_step(folder, sources, ranks):
    import composer

    class Clock(composer.Callback):
        def __init__(self, calls):
            self.calls = calls

        def fit_start(self, state, logger):
            self.ticks = []

        def batch_end(self, state, logger):
            self.ticks.append((time.perf_counter(), sum(self.calls)))

    def run():
        trainers, seconds = [quickstart_with(folder, sources, is_recorded) for is_recorded in (True, False)], ([], [])
        clock = Clock(timed_recording())
        for trainer in trainers:
            trainer.state.callbacks.append(clock)
        for _ in range(TURNS):
            for trainer, found in zip(trainers, seconds):
                clock.calls.clear()
                trainer.fit(duration=f"{STEPS_A_TURN}ba")
                found.append(np.median(np.diff(clock.ticks, axis=0), axis=0))
        return seconds

    (recorded, within), (plain, _) = np.array(on_ranks(ranks, run)).transpose(0, 2, 1)
    return {
        "The quickstart on": "its corpus" if sources == 1 else f"a mixture of {sources}",
        "Ranks": ranks,
        "Steps a second, with": round(1 / np.median(recorded), 2),
        "Without": round(1 / np.median(plain), 2),
        "Ratio in alternating turns": ratio_in_turns(plain, recorded),
        "Share of a step that is spent on them": f"{np.median(within / recorded):.1%}",
    }


@table("A journal of a million of the quickstart's steps", is_repeated=True)
def a_million_steps(folder):
    """Repeats a real start's steps. The two journals differ in one bit of the last."""

    def write():
        quickstart_with(own, 1, is_recorded=True).fit(duration="4ba")

    own = Path(tempfile.mkdtemp(dir=folder))
    on_ranks(1, write)
    [steps] = (run := own / "run").glob("journal/*/steps-*")
    steps.write_bytes(data := steps.read_bytes() * (MILLION // 4))
    subprocess.run(["cp", "-r", run, other := own / "other"], check=True)
    (other / steps.relative_to(run)).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    began = time.perf_counter()
    said = subprocess.run([sys.executable, "-m", "loaderspec", "diff", run, other, "--json"], capture_output=True)
    seconds, size = time.perf_counter() - began, sum(file.stat().st_size for file in run.glob("journal/*/*"))
    assert json.loads(said.stdout)["step"] == MILLION - 1
    return {"MB": round(size / 1e6), "Seconds for the command diff to find a bit in the last": round(seconds, 1)}


@table("A mixture of 100 sources, at a batch size of 256")
def a_long_history(folder):
    """Each change gives all sources other weights, drops one, and brings back the one that the last had dropped."""
    from loaderspec import Loader
    from loaderspec.datasets import mixture, synthetic
    from loaderspec.specs._runtime import cursor_of

    sources = {f"source{number}": synthetic.spec(10**6, 4, seed=number) for number in range(SOURCES + 1)}

    def spec_after(changes):
        names = [name for number, name in enumerate(sources) if number != (SOURCES + changes) % (SOURCES + 1)]
        weights = np.random.default_rng(changes).uniform(1, 9, SOURCES).tolist()
        return mixture.spec({name: sources[name] for name in names}, weights=weights)

    def resumed(spec, state, strict=True):
        loader = Loader(spec, 256)
        loader.load_state_dict(json.loads(state), strict)
        return loader

    def after_steps(loader):
        assert len(list(islice(loader, 3))) == 3
        return json.dumps(loader.state_dict())

    state = after_steps(Loader(spec_after(0), 256))
    runs = {0: (spec_after(0), state)}
    for change in range(1, CHANGES + 1):
        state = after_steps(resumed(spec := spec_after(change), state, strict=False))
    runs[CHANGES] = spec, state
    resuming, planning = ({changes: [] for changes in runs} for _ in range(2))
    for _ in range(15):
        for changes, (spec, state) in runs.items():
            began = time.perf_counter()
            next(iter(loader := resumed(spec, state)))
            resuming[changes].append((middle := time.perf_counter()) - began)
            cursor = cursor_of(loader)
            assert len(list(islice(cursor.source.steps_from(*cursor.position[:2]), 320))) == 320
            planning[changes].append((time.perf_counter() - middle) / 320)
    return [
        {
            "Changes": changes,
            "From a state to its first batch, ms": with_spread([1e3 * seconds for seconds in resuming[changes]], ".0f"),
            "Planning a step, ms": with_spread([1e3 * seconds for seconds in planning[changes]], ".2f"),
            "State, kB": round(len(state) / 1e3),
        }
        for changes, (_, state) in runs.items()
    ]
