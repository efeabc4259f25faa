"""What all commands share: their arguments, and how they print text and warnings."""

import hashlib
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import click

from loaderspec._progress import is_watched
from loaderspec._secrets import shown


def echo(text: object, err: bool = False) -> None:
    """Prints text that may come from data or a config, with secrets hidden and control characters spelled out."""
    click.echo(shown(str(text)), err=err)


def say(line: str) -> None:
    """Prints a line once for all ranks."""
    if os.environ.get("RANK", "0") == "0":
        echo(line)


def yaml_command(function: Callable[..., None]) -> click.Command:
    """Makes a function into a command that takes FILE and OVERRIDES."""
    return click.command()(click.argument("file")(click.argument("overrides", nargs=-1)(function)))


def show_warnings_plainly() -> None:
    """Prints each warning as one line, and keeps Hugging Face's progress bars out of logs and off later ranks."""
    warnings.formatwarning = lambda message, *_, **__: shown(f"Warning: {message}\n") * _is_first_to_say(str(message))
    # Composer gives this one when the data has fewer batches than eval_subset_num_batches allows.
    warnings.filterwarnings("ignore", "DataloaderNumBatchesWarning")
    # And this one when a run is so short that a recipe's share of warmup is under a step.
    warnings.filterwarnings("ignore", "The warmup duration is 0")
    if not is_watched(sys.stderr) or os.environ.get("LOCAL_RANK", "0") != "0":
        for name in "HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS":
            os.environ.setdefault(name, "1")


def _is_first_to_say(message: str) -> bool:
    """Returns whether no other rank of this machine has given this warning. Some come to one rank alone."""
    # torchrun makes a folder for each start, with one for each rank in it.
    if (error_file := os.environ.get("TORCHELASTIC_ERROR_FILE")) is None:
        return True
    name = f"said-{hashlib.sha256(message.encode(errors='replace')).hexdigest()}"
    try:
        Path(error_file).parents[1].joinpath(name).touch(exist_ok=False)
    except (OSError, IndexError) as error:
        return not isinstance(error, FileExistsError)
    return True
