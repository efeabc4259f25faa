"""The `loaderspec` command. Each command imports what it needs only when it runs, so that `--help` is instant."""

import os
import sys
import traceback
from typing import Any

import click

from loaderspec._errors import DataError
from loaderspec._secrets import shown
from loaderspec.cli._bench import bench
from loaderspec.cli._cache import cache
from loaderspec.cli._data_command import echo
from loaderspec.cli._eval import evaluate
from loaderspec.cli._export import export
from loaderspec.cli._inspect import inspect
from loaderspec.cli._launch import report_to_launcher
from loaderspec.cli._migrate import migrate
from loaderspec.cli._pack import pack
from loaderspec.cli._predict import predict
from loaderspec.cli._train import train
from loaderspec.cli._verify import verify


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except Exception as error:
            is_plain = isinstance(error, (DataError, OSError)) or _is_worker_death(error)
            is_plain = is_plain or (isinstance(error, ImportError) and "pip install" in str(error))
            verbose = not is_plain or os.environ.get("LOADERSPEC_TRACEBACK")
            message = traceback.format_exc().rstrip() if verbose else f"Error: {error}"
            if not report_to_launcher(shown(message)):
                echo(message, err=True)
            sys.exit(1)


def _is_worker_death(error: Exception) -> bool:
    """torch raises this from a signal handler, wherever the trainer happens to be."""
    return isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker (pid")


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="loaderspec")
def main() -> None:
    """The data layer for MosaicML Composer."""


for _command in (train, evaluate, predict, export, pack, migrate, verify, inspect, bench, cache):
    main.add_command(_command)
