"""From a file's name and overrides to a checked config."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from loaderspec._errors import DataError
from loaderspec.config._schema import check_config
from loaderspec.config._yaml import find_yaml, read_yaml, resolved, with_overrides

DEFAULT_SEED = 17


def load_config(name: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    path = find_yaml(name)
    # Last, so that a folder of the user's never hides an installed package.
    sys.path += [folder for folder in (os.getcwd(), str(path.absolute().parent)) if folder not in sys.path]
    config = read_yaml(path)
    try:
        config = resolved(with_overrides(config, overrides))
        check_config(config)
    except DataError as error:
        raise DataError(f"{path}: {error}") from error.__cause__
    if config.get("seed") is None:
        config["seed"] = DEFAULT_SEED
    return config
