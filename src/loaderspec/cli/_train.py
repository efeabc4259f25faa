"""`loaderspec train`."""

import os
import time
from typing import Any

from loaderspec.cli._data_command import yaml_command
from loaderspec.cli._ranks import eval_scores, on_each_rank, processes_option, say, say_scores


@yaml_command
@processes_option
def train(processes: int, file: str, overrides: tuple[str, ...]) -> None:
    """Train from a YAML FILE, or a recipe such as `quickstart`. OVERRIDES are key.path=value."""
    with on_each_rank(processes, file, overrides) as config:
        _run(config)


def _run(config: dict[str, Any]) -> None:
    from loaderspec.config.building import build_trainer, kept_at

    trainer = build_trainer(config)
    state = trainer.state
    first_step, began = int(state.timestamp.batch), time.monotonic()
    if first_step:
        say(f"Resuming from step {first_step} ({kept_at(state.load_path, config, state.run_name)}).")
    elif config.get("eval_first") and state.evaluators:
        trainer.eval()
    trainer.fit()
    if int(state.timestamp.batch) == first_step:
        say("This run had already finished. To train anew, give another run_name or save_folder.")
        if state.evaluators:
            trainer.eval()
    _summarise(trainer, config, int(state.timestamp.batch) - first_step, time.monotonic() - began)
    trainer.close()


def _summarise(trainer: Any, config: dict[str, Any], steps: int, seconds: float) -> None:
    from loaderspec.config.building import kept_at
    from loaderspec.trainer._exact import weights_hash

    state = trainer.state
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    say(
        f"\nTrained {steps} steps in {seconds:.1f} s on {ranks} rank{'s' * (ranks > 1)}; "
        f"now at step {int(state.timestamp.batch)}, {int(state.timestamp.sample)} rows."
    )
    for name, loss in state.total_loss_dict.items():
        say(f"  {name}: {loss:.4f}")
    say_scores(eval_scores(state))
    say(f"  weights hash: {weights_hash(state)}")
    if saved := trainer.saved_checkpoints:
        latest = os.path.dirname(saved[-1]) if state.fsdp_sharded_state_dict_enabled else saved[-1]
        say(f"  checkpoint: {kept_at(latest, config, state.run_name)}")
