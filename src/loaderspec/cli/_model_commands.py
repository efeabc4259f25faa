"""The commands that need a model: `train`, `eval`, `predict` and `export`."""

import os
import time
from collections.abc import Iterator
from typing import Any

import click

from loaderspec._errors import DataError, refuse_idle_options
from loaderspec.cli._console import echo, say, show_warnings_plainly, yaml_command
from loaderspec.cli._ranks import on_each_rank, processes_option

checkpoint_option = click.option(
    "--checkpoint", metavar="PATH", help="A checkpoint or a run's folder, or `none`. Default: the run's latest."
)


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
    with on_each_rank(processes, file, overrides) as config:
        from loaderspec._records import to_strict_json
        from loaderspec.config import how_to_get_a_score
        from loaderspec.config.restoring import benchmarks, chosen_checkpoint, restore

        harness = None if tasks is None else benchmarks(config, tasks, include_path)
        trainer, _, place, step = restore(config, chosen_checkpoint(config, checkpoint))
        if trainer.state.evaluators:
            trainer.eval()
        elif harness is None:
            raise DataError(f"{file} has no held-out data, so there is nothing to score. {how_to_get_a_score(config)}")
        scores = _eval_scores(trainer.state) | ({} if harness is None else harness.scores(trainer.state))
        trainer.close()
        if as_json:
            say(to_strict_json({"checkpoint": place, "step": step, "metrics": scores}))
        else:
            say("\nThe model as it is built:" if place is None else f"\n{place}, at step {step}:")
            say("\n".join(_score_lines(scores)))


evaluate.name = "eval"


@click.command()
@click.argument("checkpoint")
@click.argument("folder", type=click.Path(file_okay=False))
@click.option("--adapter", is_flag=True, help="Write LoRA's weights alone, instead of merging them in.")
@click.option("--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), help="Default: as trained.")
def export(checkpoint: str, folder: str, adapter: bool, dtype: str | None) -> None:
    """Write the model of a CHECKPOINT, or of a run's latest, to a new FOLDER that `from_pretrained` loads."""
    # Before transformers is imported, which reads its settings then.
    show_warnings_plainly()
    from loaderspec.trainer._checkpoints import export_model

    place, names = export_model(checkpoint, folder, adapter, dtype)
    echo(f"Exported {place} to {folder}: {', '.join(names)}.")


@yaml_command
@click.option("-o", "--output", required=True, metavar="PATH", help="The .parquet or .jsonl file to write.")
@checkpoint_option
@click.option("--loader", metavar="LABEL", help="One of several evaluation loaders, or `train`.")
@click.option(
    "--max-new-tokens", type=click.IntRange(min=1), default=256, show_default=True, help="For a model that generates."
)
@processes_option
def predict(
    file: str,
    overrides: tuple[str, ...],
    output: str,
    checkpoint: str | None,
    loader: str | None,
    max_new_tokens: int,
    processes: int,
) -> None:
    """Write a checkpoint's output for each row of FILE's evaluation data, which needs no labels."""
    from loaderspec._records import check_writable
    from loaderspec._storage import File

    check_writable(File(output))
    with on_each_rank(processes, file, overrides) as config:
        from loaderspec.config.data import block_to_predict, predict_loader
        from loaderspec.config.predicting import check_is_no_input, write_predictions
        from loaderspec.config.restoring import chosen_checkpoint, restore

        block, place = block_to_predict(config, loader)
        check_is_no_input(File(output), config)
        # Compiling would not pay, as generating changes shapes at every token. Evaluation would ask for labels.
        restored = restore({**config, "compile_config": None}, chosen_checkpoint(config, checkpoint), evaluates=False)
        ranks = int(os.environ.get("WORLD_SIZE", 1))
        data, place = predict_loader(config, restored.training.spec, block, place, ranks)
        rows = write_predictions(restored, data, File(output), max_new_tokens)
        restored.trainer.close()
        source = restored.place or "the model as it is built"
        say(f"Wrote {rows} row{'s' * (rows != 1)} of {place} to {output}, from {source}.")


def _eval_scores(state: Any) -> dict[str, dict[str, Any]]:
    """Returns each evaluator's metrics as numbers or lists. Every rank must call it, since a metric may gather."""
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


def _score_lines(scores: dict[str, dict[str, Any]]) -> Iterator[str]:
    for label, metrics in scores.items():
        for name, value in metrics.items():
            if isinstance(value, (int, float)):
                yield f"  metrics/{label}/{name}: {value:.4f}"


@yaml_command
@processes_option
def train(processes: int, file: str, overrides: tuple[str, ...]) -> None:
    """Train from a YAML FILE, or a recipe such as `quickstart`. OVERRIDES are key.path=value."""
    with on_each_rank(processes, file, overrides) as config:
        _run(config, file)


def _run(config: dict[str, Any], file: str) -> None:
    from loaderspec.config.building import build_trainer, kept_at

    trainer = build_trainer(config, file)
    state = trainer.state
    first_step, began = int(state.timestamp.batch), time.monotonic()
    if first_step:
        say(f"Resuming from step {first_step} ({kept_at(state.load_path, config, state.run_name)}).")
    elif config.get("eval_first") and state.evaluators:
        trainer.eval()
        say("\n".join(["Before training:", *_score_lines(_eval_scores(state))]))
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
    yield from _score_lines(_eval_scores(state))
    if config.get("eval_loader") and not state.evaluators:
        yield f"  no score, as no data is held out. {how_to_get_a_score(config)}"
    yield f"  weights hash: {weights_hash(state)}"
    if saved := trainer.saved_checkpoints:
        latest = os.path.dirname(saved[-1]) if state.fsdp_sharded_state_dict_enabled else saved[-1]
        yield f"  checkpoint: {kept_at(latest, config, state.run_name)}"
