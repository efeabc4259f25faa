"""The config that one start of a run had, as its journal keeps it."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from loaderspec._errors import DataError
from loaderspec._journal import CONFIG, EXCLUDED, Start
from loaderspec._storage import temporary_folder
from loaderspec.config._load import load_config


def config_of(start: Start, overrides: Sequence[str] = (), with_model: bool = True) -> dict[str, Any]:
    """Returns a start's config, with the rows that it excluded then: a file of those may have grown since."""
    if (file := start.files.get(CONFIG)) is None:
        raise DataError(
            f"Steps {start.first} to {start.stop - 1} were trained by a script, and only a YAML says how to build "
            "their model and data again. Train from one, or resume the script from a checkpoint."
        )
    # The modules that it names may lie beside the YAML.
    if (folder := start.facts.get("yaml_folder")) and os.path.isdir(folder):
        sys.path.append(os.path.abspath(folder))
    with temporary_folder() as scratch:
        (copy := scratch / CONFIG).write_bytes(b"".join(file.pieces()))
        try:
            config = load_config(str(copy), overrides, with_model)
        except DataError as error:
            raise DataError(str(error).replace(str(copy), str(file))) from error.__cause__
        finally:
            sys.path[:] = [entry for entry in sys.path if entry != str(scratch)]
    config.pop("exclude_rows", None)
    config["train_loader"]["exclude_rows"] = str(start.files[EXCLUDED]) if EXCLUDED in start.files else []
    return config
