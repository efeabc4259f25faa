"""From a file's name and overrides to a checked config."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from loaderspec._errors import DataError
from loaderspec._secrets import shown
from loaderspec.config._faults import Faults
from loaderspec.config._schema import check_config
from loaderspec.config._yaml import find_yaml, read_yaml, references_in, resolved, with_overrides
from loaderspec.config.dialects import composer_0_3, foundry

DEFAULT_SEED = 17


def read_config(
    name: str, overrides: Sequence[str], world_size: int | None, with_model: bool = True
) -> tuple[dict[str, Any], list[str] | None]:
    """The checked config; and if the file is another project's, notes on what did not carry over.

    A `world_size` of None stands for any: the config is for one rank, but keeps what only several need.
    """
    path = find_yaml(name)
    # Last, so that a folder of the user's never hides an installed package.
    sys.path += [folder for folder in (os.getcwd(), str(path.absolute().parent)) if folder not in sys.path]
    config, notes, faults = read_yaml(path), None, Faults()
    try:
        if composer_0_3.is_old(config):
            config, notes = composer_0_3.translate(config, path, overrides, world_size or 1)
        else:
            written = with_overrides(_beside_its_checkpoints(config, path), overrides)
            config = resolved(written)
            if foundry.is_foundrys(config):
                config, notes = foundry.translate(config, references_in(written), world_size, faults)
        check_config(config, with_model, faults)
    except DataError as error:
        raise DataError(f"{path}: {error}") from error.__cause__
    if config.get("seed") is None:
        config["seed"] = DEFAULT_SEED
    return config, notes


def _beside_its_checkpoints(config: dict[str, Any], path: Path) -> dict[str, Any]:
    """A run's own config.yaml goes with the checkpoints that lie beside it, wherever its folder has been moved to."""
    link = str(config.get("save_latest_filename") or "latest-rank{rank}.pt").replace("{rank}", "0")
    if (
        path.name != "config.yaml"
        or not isinstance(config.get("save_folder"), str)
        or not (path.parent / link).exists()
    ):
        return config
    usual = Path(config["save_folder"].replace("{run_name}", str(config.get("run_name"))))
    return config if usual.resolve() == path.parent.resolve() else {**config, "save_folder": str(path.parent)}


def load_config(name: str, overrides: Sequence[str] = (), with_model: bool = True) -> dict[str, Any]:
    config, notes = read_config(name, overrides, int(os.environ.get("WORLD_SIZE", 1)), with_model)
    for note in notes if notes and os.environ.get("RANK", "0") == "0" else ():
        print(shown(f"Note: {note}"), file=sys.stderr)
    return config
