"""What a journal says of each start of a run."""

import datetime
import json
import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from typing import Any

import torch
from composer.core import State
from composer.utils import dist

from loaderspec._errors import DataError
from loaderspec._journal import Journal
from loaderspec._secrets import without_secrets
from loaderspec._storage import Folder
from loaderspec.specs import Loader
from loaderspec.specs._contract import digest
from loaderspec.specs._runtime import cursor_of

_PACKAGES = ("loaderspec", "torch", "composer", "numpy", "transformers")


def device_name(state: State) -> str:
    if state.device.name == "gpu":
        return torch.cuda.get_device_name()
    return f"{state.device.name} ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"


def settings_of(state: State, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that are in effect, by name and as plain values. `given` are those known already."""
    settings = {
        **given,
        "max_duration": str(state.max_duration),
        "seed": state.rank_zero_seed,
        "precision": state.precision.value,
        "device_train_microbatch_size": state.device_train_microbatch_size,
    }
    if isinstance(loader := state.train_dataloader, Loader):
        skipped, excluded = cursor_of(loader).skips.ranges, cursor_of(loader).excluded
        settings["global_train_batch_size"] = loader.global_batch_size
        settings["skip_steps"] = [f"{steps.start}-{steps.stop - 1}" for steps in skipped] or None
        settings["exclude_rows"] = f"{len(excluded)} rows, hashed {digest(excluded.by_source)}" if excluded else None
    return dict(json.loads(json.dumps(without_secrets(settings), default=str)))


def facts_of_start(state: State, run: Folder, settings: Mapping[str, Any], devices: list[str]) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    earlier, loaded = settings, str(state.load_path or "")
    with suppress(DataError, OSError):
        earlier = Journal(str(run)).starts[-1].facts["settings"]
    names = (name for name in {**earlier, **settings} if earlier.get(name) != settings.get(name))
    return {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "changed": {name: [earlier.get(name), settings.get(name)] for name in names},
        "versions": versions,
        "devices": sorted(set(devices)),
        "world_size": dist.get_world_size(),
        "loaded": without_secrets(os.path.realpath(loaded) if os.path.islink(loaded) else loaded) or None,
        "settings": settings,
    }
