"""`loaderspec verify`."""

import click

from loaderspec.cli._data_command import data_config, echo, yaml_command


@yaml_command
@click.option(
    "--steps", type=click.IntRange(min=1), default=4, show_default=True, help="Steps to replay from the start."
)
def verify(file: str, overrides: tuple[str, ...], steps: int) -> None:
    """Check that FILE's training batches are the same across ranks, workers, a resume and microbatch splits."""
    config = data_config(file, overrides)

    from loaderspec import diagnostics
    from loaderspec.config.data import train_loader

    loader = train_loader(config)
    specs = [loader.spec]
    checked = diagnostics.verify(
        lambda: specs.pop() if specs else train_loader(config).spec,
        loader.global_batch_size,
        seed=loader.seed,
        steps=steps,
        max_bad_rows=loader.max_bad_rows,
    )
    echo(f"OK: the batches are the same with {', '.join(checked)}.")
