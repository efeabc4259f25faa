"""`loaderspec train`."""

import os
import time
from collections.abc import Iterator
from typing import Any

from loaderspec.cli._data_command import yaml_command
from loaderspec.cli._ranks import eval_scores, on_each_rank, processes_option, say, score_lines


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
        say("\n".join(["Before training:", *score_lines(eval_scores(state))]))
    trainer.fit()
    if int(state.timestamp.batch) == first_step:
        say("This run had already finished. To go on, raise max_duration; to train anew, give another run_name.")
        if state.evaluators:
            trainer.eval()
    summary = list(_summary(trainer, config, int(state.timestamp.batch) - first_step, time.monotonic() - began))
    # Closing ends the progress bars, and may warn.
    trainer.close()
    say("\n".join(summary))


def _summary(trainer: Any, config: dict[str, Any], steps: int, seconds: float) -> Iterator[str]:
    from loaderspec.config import how_to_get_a_score
    from loaderspec.config.building import kept_at
    from loaderspec.trainer._exact import weights_hash

    state = trainer.state
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    yield (
        f"\nTrained {steps} steps in {seconds:.1f} s on {ranks} rank{'s' * (ranks > 1)}; "
        f"now at step {int(state.timestamp.batch)}, {int(state.timestamp.sample)} rows."
    )
    yield from (f"  {name}: {loss:.4f}" for name, loss in state.total_loss_dict.items())
    yield from score_lines(eval_scores(state))
    if config.get("eval_loader") and not state.evaluators:
        yield f"  no score, as no data is held out. {how_to_get_a_score(config)}"
    yield f"  weights hash: {weights_hash(state)}"
    if saved := trainer.saved_checkpoints:
        latest = os.path.dirname(saved[-1]) if state.fsdp_sharded_state_dict_enabled else saved[-1]
        yield f"  checkpoint: {kept_at(latest, config, state.run_name)}"
