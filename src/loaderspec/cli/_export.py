"""`loaderspec export`."""

import click

from loaderspec.cli._data_command import echo, show_warnings_plainly


@click.command()
@click.argument("checkpoint")
@click.argument("folder", type=click.Path(file_okay=False))
@click.option("--adapter", is_flag=True, help="Write LoRA's weights alone, instead of merging them in.")
@click.option("--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), help="Default: as trained.")
def export(checkpoint: str, folder: str, adapter: bool, dtype: str | None) -> None:
    """Write the model of a CHECKPOINT, or of a run's latest, to a new FOLDER that `from_pretrained` loads."""
    from loaderspec.trainer._checkpoints import export_model

    show_warnings_plainly()
    place, names = export_model(checkpoint, folder, adapter, dtype)
    echo(f"Exported {place} to {folder}: {', '.join(names)}.")
