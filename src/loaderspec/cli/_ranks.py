"""What the commands that run a model share: starting the ranks, and speaking once for all of them."""

import os
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from loaderspec._errors import DataError
from loaderspec._slurm import adopt_slurm_ranks
from loaderspec.cli._data_command import echo, show_warnings_plainly
from loaderspec.cli._launch import die_with_launcher, launch

processes_option = click.option(
    "-n", "--processes", type=click.IntRange(min=1), default=1, help="Ranks to start on this machine."
)
checkpoint_option = click.option(
    "--checkpoint", metavar="PATH", help="A checkpoint or a run's folder, or `none`. Default: the run's latest."
)


@contextmanager
def on_each_rank(
    processes: int, file: str, overrides: Sequence[str], **options: str | int | bool | None
) -> Iterator[dict[str, Any]]:
    """Gives a rank its config. With several `processes`, it runs this command on each with `options`, and exits."""
    from loaderspec.config import load_config, read_config

    die_with_launcher()
    adopt_slurm_ranks()
    show_warnings_plainly()
    if processes > 1:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise DataError("A launcher has already started the ranks. Leave out -n.")
        # A mistake in the file is reported once, before any rank starts.
        with warnings.catch_warnings(action="ignore"):
            read_config(file, overrides, processes)
        given = {f"--{name.replace('_', '-')}": value for name, value in options.items() if value}
        flags = [flag if value is True else f"{flag}={value}" for flag, value in given.items()]
        sys.exit(launch(processes, [str(click.get_current_context().command.name), file, *overrides, *flags]))
    config = load_config(file, overrides)

    import torch

    from loaderspec.specs._runtime import usable_cores

    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    # Composer's warnings about things that the plugin takes care of.
    for message in r"\s*The current world size", "No batches were trained", "Cannot split":
        warnings.filterwarnings("ignore", message)
    yield config
    if torch.distributed.is_initialized():
        # torch holds the GIL while it waits for gloo's threads, which need it to let go of the last collective.
        time.sleep(0.25)
        torch.distributed.destroy_process_group()


def say(line: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        echo(line)


def eval_scores(state: Any) -> dict[str, dict[str, Any]]:
    """Each evaluator's metrics, as numbers or lists. Every rank must ask: a metric may gather."""
    return {
        label: {name: _plain(metric.compute()) for name, metric in metrics.items() if metric.update_called}
        for label, metrics in state.eval_metrics.items()
    }


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    return value.squeeze().tolist() if hasattr(value, "squeeze") else value


def score_lines(scores: dict[str, dict[str, Any]]) -> Iterator[str]:
    for label, metrics in scores.items():
        for name, value in metrics.items():
            if isinstance(value, (int, float)):
                yield f"  metrics/{label}/{name}: {value:.4f}"
