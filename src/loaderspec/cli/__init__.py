"""The `loaderspec` command. Each command imports what it needs only when it runs, so that `--help` is instant."""

import os
import sys
import traceback
from typing import Any

import click

from loaderspec._errors import DataError
from loaderspec._secrets import shown
from loaderspec.cli import _data_commands as data
from loaderspec.cli import _model_commands as model
from loaderspec.cli import _preparing_commands as preparing
from loaderspec.cli import _run_commands as run
from loaderspec.cli._console import echo
from loaderspec.cli._ranks import report_to_launcher


class _Commands(click.Group):
    """Prints an error that is no bug as one line, without its traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except Exception as error:
            # torch reports a dead worker from a signal handler, and so at any point.
            is_plain = isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker (pid")
            is_plain = is_plain or isinstance(error, (DataError, OSError))
            is_plain = is_plain or (isinstance(error, ImportError) and "pip install" in str(error))
            verbose = not is_plain or os.environ.get("LOADERSPEC_TRACEBACK")
            message = traceback.format_exc().rstrip() if verbose else f"Error: {error}"
            if not report_to_launcher(shown(message)):
                echo(message, err=True)
            sys.exit(1)


_WITH_A_MODEL = model.train, model.evaluate, model.predict, model.export, run.replay
_ON_DATA = preparing.pack, preparing.prepare, data.migrate, data.verify, data.inspect, data.bench, data.cache, run.diff


@click.group(
    cls=_Commands, commands=[*_WITH_A_MODEL, *_ON_DATA], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="loaderspec")
def main() -> None:
    """The data layer for MosaicML Composer."""
