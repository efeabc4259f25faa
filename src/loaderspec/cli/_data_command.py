"""What the commands that read a YAML share."""

import warnings
from collections.abc import Callable
from typing import Any

import click


def yaml_command(function: Callable[..., None]) -> click.Command:
    """A command that takes FILE and OVERRIDES."""
    return click.command()(click.argument("file")(click.argument("overrides", nargs=-1)(function)))


def data_config(file: str, overrides: tuple[str, ...]) -> dict[str, Any]:
    from loaderspec.config import load_config

    show_warnings_plainly()
    return load_config(file, overrides, with_model=False)


def show_warnings_plainly() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
