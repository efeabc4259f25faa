"""`loaderspec train`."""

import os
import sys
import time
import warnings
from typing import Any

import click

from loaderspec._errors import DataError
from loaderspec.cli._data_command import show_warnings_plainly, yaml_command
from loaderspec.cli._launch import die_with_launcher, launch


@yaml_command
@click.option("-n", "--processes", type=click.IntRange(min=1), default=1, help="Ranks to start on this machine.")
def train(processes: int, file: str, overrides: tuple[str, ...]) -> None:
    """Train from a YAML FILE, or a recipe such as `quickstart`. OVERRIDES are key.path=value."""
    from loaderspec.config import load_config, read_config

    die_with_launcher()
    show_warnings_plainly()
    if processes == 1:
        _run(load_config(file, overrides))
    elif int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise DataError("A launcher has already started the ranks. Leave out -n.")
    else:
        # A mistake in the file is reported once, before any rank starts.
        read_config(file, overrides, processes)
        sys.exit(launch(processes, ["train", file, *overrides]))


def _run(config: dict[str, Any]) -> None:
    import torch

    from loaderspec.config.building import build_trainer, kept_at
    from loaderspec.specs._runtime import usable_cores

    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    _quieten()
    trainer = build_trainer(config)
    state = trainer.state
    first_step, began = int(state.timestamp.batch), time.monotonic()
    if first_step:
        _say(f"Resuming from step {first_step} ({kept_at(state.load_path, config, state.run_name)}).")
    trainer.fit()
    if int(state.timestamp.batch) == first_step:
        _say("This run had already finished. To train anew, give another run_name or save_folder.")
        if state.evaluators:
            trainer.eval()
    _summarise(trainer, config, int(state.timestamp.batch) - first_step, time.monotonic() - began)
    trainer.close()
    if torch.distributed.is_initialized():
        # torch holds the GIL while it waits for gloo's threads, which need it to let go of the last collective.
        time.sleep(0.25)
        torch.distributed.destroy_process_group()


def _quieten() -> None:
    """Composer's warnings about things that the plugin takes care of."""
    for message in r"\s*The current world size", "No batches were trained", "Cannot split":
        warnings.filterwarnings("ignore", message)


def _say(line: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        click.echo(line)


def _summarise(trainer: Any, config: dict[str, Any], steps: int, seconds: float) -> None:
    from loaderspec.config.building import kept_at
    from loaderspec.trainer._exact import weights_hash

    state = trainer.state
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    _say(
        f"\nTrained {steps} steps in {seconds:.1f} s on {ranks} rank{'s' * (ranks > 1)}; "
        f"now at step {int(state.timestamp.batch)}, {int(state.timestamp.sample)} rows."
    )
    for name, loss in state.total_loss_dict.items():
        _say(f"  {name}: {loss:.4f}")
    for label, metrics in state.eval_metrics.items():
        for name, metric in metrics.items():
            # Every rank computes: a metric may gather.
            value: Any = metric.compute() if metric.update_called else None
            if hasattr(value, "numel") and value.numel() == 1:
                _say(f"  metrics/{label}/{name}: {float(value):.4f}")
    _say(f"  weights hash: {weights_hash(state)}")
    if saved := trainer.saved_checkpoints:
        latest = os.path.dirname(saved[-1]) if state.fsdp_sharded_state_dict_enabled else saved[-1]
        _say(f"  checkpoint: {kept_at(latest, config, state.run_name)}")
