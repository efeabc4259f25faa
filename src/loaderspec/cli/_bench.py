"""`loaderspec bench`."""

import click

from loaderspec.cli._data_command import data_config, yaml_command


@yaml_command
@click.option("--seconds", type=click.FloatRange(min=0), default=2.0, show_default=True, help="For each setting.")
def bench(file: str, overrides: tuple[str, ...], seconds: float) -> None:
    """Time FILE's training loader alone, as one rank with all cores, and recommend settings."""
    config = data_config(file, overrides)

    from loaderspec.config.data import train_loader
    from loaderspec.diagnostics import recommended, timings

    loader, measured = train_loader(config), []
    click.echo("num_workers  prefetch_factor  first batch, s  rows a second")
    for timing in timings(loader, seconds):
        measured.append(timing)
        click.echo("{:11}  {:15}  {:14.3f}  {:13,.0f}".format(*timing))
    best = recommended(measured)
    click.echo(
        f"Recommended: train_loader.num_workers={best.num_workers} train_loader.prefetch_factor={best.prefetch_factor}"
        f", which feeds about {best.rows_per_second / loader.global_batch_size:,.1f} steps a second."
    )
