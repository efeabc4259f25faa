"""`loaderspec eval`."""

import click

from loaderspec._errors import DataError
from loaderspec.cli._data_command import yaml_command
from loaderspec.cli._ranks import checkpoint_option, eval_scores, on_each_rank, processes_option, say, score_lines


@yaml_command
@checkpoint_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@processes_option
def evaluate(file: str, overrides: tuple[str, ...], checkpoint: str | None, as_json: bool, processes: int) -> None:
    """Score a checkpoint on FILE's evaluation data."""
    with on_each_rank(processes, file, overrides, checkpoint=checkpoint, json=as_json) as config:
        from loaderspec._formats import to_strict_json
        from loaderspec.config import how_to_get_a_score
        from loaderspec.config.restoring import chosen_checkpoint, restore

        trainer, _, place, step = restore(config, chosen_checkpoint(config, checkpoint))
        if not trainer.state.evaluators:
            raise DataError(f"{file} has no held-out data, so there is nothing to score. {how_to_get_a_score(config)}")
        trainer.eval()
        scores = eval_scores(trainer.state)
        trainer.close()
        if as_json:
            say(to_strict_json({"checkpoint": place, "step": step, "metrics": scores}))
        else:
            say("\nThe model as it is built:" if place is None else f"\n{place}, at step {step}:")
            say("\n".join(score_lines(scores)))


evaluate.name = "eval"
