"""`loaderspec eval`."""

import click

from loaderspec._errors import DataError, refuse_idle_options
from loaderspec.cli._data_command import yaml_command
from loaderspec.cli._ranks import checkpoint_option, eval_scores, on_each_rank, processes_option, say, score_lines


@yaml_command
@checkpoint_option
@click.option("--tasks", metavar="A,B", help="Also score these tasks of lm-evaluation-harness.")
@click.option("--include-path", metavar="FOLDER", help="Where tasks of your own are.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@processes_option
def evaluate(
    file: str,
    overrides: tuple[str, ...],
    checkpoint: str | None,
    tasks: str | None,
    include_path: str | None,
    as_json: bool,
    processes: int,
) -> None:
    """Score a checkpoint on FILE's evaluation data, and on any benchmarks."""
    refuse_idle_options("without --tasks", include_path=include_path is not None and tasks is None)
    options = {"checkpoint": checkpoint, "tasks": tasks, "include_path": include_path}
    with on_each_rank(processes, file, overrides, json=as_json, **options) as config:
        from loaderspec._formats import to_strict_json
        from loaderspec.config import how_to_get_a_score
        from loaderspec.config.restoring import benchmarks, chosen_checkpoint, restore

        harness = None if tasks is None else benchmarks(config, tasks, include_path)
        trainer, _, place, step = restore(config, chosen_checkpoint(config, checkpoint))
        if trainer.state.evaluators:
            trainer.eval()
        elif harness is None:
            raise DataError(f"{file} has no held-out data, so there is nothing to score. {how_to_get_a_score(config)}")
        scores = eval_scores(trainer.state) | ({} if harness is None else harness.scores(trainer.state))
        trainer.close()
        if as_json:
            say(to_strict_json({"checkpoint": place, "step": step, "metrics": scores}))
        else:
            say("\nThe model as it is built:" if place is None else f"\n{place}, at step {step}:")
            say("\n".join(score_lines(scores)))


evaluate.name = "eval"
