"""What the commands that read a YAML share."""

import hashlib
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from loaderspec._progress import is_watched
from loaderspec._secrets import shown


def echo(text: object, err: bool = False) -> None:
    """Prints text that may come from data or a config, as text."""
    click.echo(shown(str(text)), err=err)


def yaml_command(function: Callable[..., None]) -> click.Command:
    """A command that takes FILE and OVERRIDES."""
    return click.command()(click.argument("file")(click.argument("overrides", nargs=-1)(function)))


def data_config(file: str, overrides: tuple[str, ...]) -> dict[str, Any]:
    from loaderspec.config import load_config

    show_warnings_plainly()
    return load_config(file, overrides, with_model=False)


def show_warnings_plainly() -> None:
    """Also keeps Hugging Face's progress bars out of a log, and off all ranks but the first."""
    warnings.formatwarning = lambda message, *_, **__: shown(f"Warning: {message}\n") * _is_first_to_say(str(message))
    # Composer's, for data that has fewer batches than eval_subset_num_batches allows.
    warnings.filterwarnings("ignore", "DataloaderNumBatchesWarning")
    if not is_watched(sys.stderr) or os.environ.get("LOCAL_RANK", "0") != "0":
        for name in "HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS":
            os.environ.setdefault(name, "1")


def _is_first_to_say(message: str) -> bool:
    """Of this machine's ranks. Some warnings come to one rank alone, so the others cannot just be silenced."""
    # torchrun makes a folder for each start, with one for each rank in it.
    if (error_file := os.environ.get("TORCHELASTIC_ERROR_FILE")) is None:
        return True
    try:
        Path(error_file).parents[1].joinpath(
            f"said-{hashlib.sha256(message.encode(errors='replace')).hexdigest()}"
        ).touch(exist_ok=False)
    except (OSError, IndexError) as error:
        return not isinstance(error, FileExistsError)
    return True
