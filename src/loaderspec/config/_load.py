"""Loading a config: finding its file, applying overrides, translating its dialect and checking it."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from loaderspec._errors import DataError, warn
from loaderspec._secrets import shown
from loaderspec.config._faults import Faults
from loaderspec.config._migration import upgrade_saved_config
from loaderspec.config._schema import check_config
from loaderspec.config._yaml import CONFIG_NAME, find_yaml, read_yaml, references_in, resolved, with_overrides
from loaderspec.config.dialects import composer_0_3, foundry

DEFAULT_SEED = 17


def read_config(
    name: str, overrides: Sequence[str], world_size: int | None, with_model: bool = True
) -> tuple[dict[str, Any], list[str] | None]:
    """Returns the checked config, and for another project's file, notes on what did not carry over.

    A `world_size` of None stands for any: the config is for one rank, but keeps the keys that only several need.
    """
    path = find_yaml(name)
    # These go last, so that a folder of the user's never hides an installed package.
    sys.path += [folder for folder in (os.getcwd(), str(path.absolute().parent)) if folder not in sys.path]
    config, notes, faults = read_yaml(path), None, Faults()
    try:
        if composer_0_3.is_composers(config):
            config, notes = composer_0_3.translate(config, path, overrides, world_size or 1)
        else:
            written = with_overrides(_if_saved_by_a_run(config, path), overrides)
            config = resolved(written)
            if foundry.is_foundrys(config):
                config, notes = foundry.translate(config, references_in(written), world_size, faults)
        check_config(config, with_model, faults)
    except DataError as error:
        raise DataError(f"{path}: {error}") from error.__cause__
    if config.get("seed") is None:
        config["seed"] = DEFAULT_SEED
    return config, notes


def _if_saved_by_a_run(config: dict[str, Any], path: Path) -> dict[str, Any]:
    """Upgrades a config that lies beside its checkpoints, and points it at them even if their folder has moved."""
    link = str(config.get("save_latest_filename") or "latest-rank{rank}.pt").replace("{rank}", "0")
    if path.name != CONFIG_NAME or not isinstance(config.get("save_folder"), str) or not (path.parent / link).exists():
        return config
    for key in upgrade_saved_config(config):
        warn(f"{path}: {key} never did anything, and is left out.")
    usual = Path(config["save_folder"].replace("{run_name}", str(config.get("run_name"))))
    return config if usual.resolve() == path.parent.resolve() else {**config, "save_folder": str(path.parent)}


def load_config(name: str, overrides: Sequence[str] = (), with_model: bool = True) -> dict[str, Any]:
    """Returns the checked config for this process's world size. Rank 0 prints the notes on a translated file."""
    config, notes = read_config(name, overrides, int(os.environ.get("WORLD_SIZE", 1)), with_model)
    for note in notes if notes and os.environ.get("RANK", "0") == "0" else ():
        print(shown(f"Note: {note}"), file=sys.stderr)
    return config
