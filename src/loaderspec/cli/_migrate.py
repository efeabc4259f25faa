"""`loaderspec migrate`."""

import click

from loaderspec._errors import DataError
from loaderspec.cli._data_command import yaml_command


@yaml_command
@click.option("-n", "--processes", type=click.IntRange(min=1), default=1, help="The ranks that the run is for.")
def migrate(processes: int, file: str, overrides: tuple[str, ...]) -> None:
    """Print today's YAML for a FILE of LLM Foundry or Composer 0.3, with a comment on all that has no equivalent."""
    from loaderspec.config import as_recorded, read_config, to_yaml

    is_given = click.get_current_context().get_parameter_source("processes") is not click.core.ParameterSource.DEFAULT
    config, notes = read_config(file, overrides, processes if is_given else None)
    if notes is None:
        raise DataError(f"{file} is already in today's form: it has none of LLM Foundry's or Composer 0.3's keys.")
    click.echo("".join(f"# {' '.join(note.split())}\n" for note in notes) + to_yaml(as_recorded(config)), nl=False)
