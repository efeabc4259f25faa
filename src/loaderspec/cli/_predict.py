"""`loaderspec predict`."""

import os

import click

from loaderspec.cli._data_command import yaml_command
from loaderspec.cli._ranks import checkpoint_option, on_each_rank, processes_option, say


@yaml_command
@click.option("--output", required=True, metavar="PATH", help="The .parquet or .jsonl file to write.")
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
    from loaderspec._formats import check_writable
    from loaderspec._storage import File

    check_writable(File(output))
    with on_each_rank(
        processes, file, overrides, output=output, checkpoint=checkpoint, loader=loader, max_new_tokens=max_new_tokens
    ) as config:
        from loaderspec.config.data import block_to_predict, predict_loader
        from loaderspec.config.predicting import check_is_no_input, write_predictions
        from loaderspec.config.restoring import chosen_checkpoint, restore

        block, place = block_to_predict(config, loader)
        check_is_no_input(File(output), config)
        # Generating changes shapes at every token, and the evaluation loaders would ask for labels.
        restored = restore({**config, "compile_config": None}, chosen_checkpoint(config, checkpoint), evaluates=False)
        ranks = int(os.environ.get("WORLD_SIZE", 1))
        data, place = predict_loader(config, restored.training.spec, block, place, ranks)
        rows = write_predictions(restored, data, File(output), max_new_tokens)
        restored.trainer.close()
        say(f"Wrote {rows} rows of {place} to {output}, from {restored.place or 'the model as it is built'}.")
