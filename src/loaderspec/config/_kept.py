"""Reading a run's folder: its saved config, and the vocabularies, classes and statistics that its model needs."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from loaderspec._errors import DataError
from loaderspec._storage import Folder, read_json, temporary_folder
from loaderspec.config._migration import upgrade_saved_config
from loaderspec.config._yaml import CONFIG_NAME, as_recorded, read_recorded
from loaderspec.datasets.translation import load_vocab

_DECIDE_WHAT_IS_LEARNED = ("transforms", "min_freq", "learn_from")


def run_folder_at(place: str, link: str = CONFIG_NAME) -> Folder | None:
    """Returns the folder at `place`, if it can be read and holds both a run's config and the file called `link`."""
    with suppress(DataError, ImportError):
        folder = Folder(place)
        # In a bucket the link is a file of its own, and a sharded checkpoint is a folder.
        links = folder.file(link), folder.file(f"{link}.symlink"), folder.folder(link)
        if folder.file(CONFIG_NAME).exists() and any(entry.exists() for entry in links):
            return folder
    return None


def recorded_in(folder: Folder) -> dict[str, Any]:
    """Returns the config that the run in `folder` last trained with."""
    with temporary_folder() as scratch:
        (scratch / CONFIG_NAME).write_bytes(b"".join(folder.file(CONFIG_NAME).pieces()))
        upgrade_saved_config(recorded := read_recorded(scratch / CONFIG_NAME))
    return recorded


def kept_by_run(folder: Folder, config: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Loads what the run in `folder` learned under these names, or nothing if `config` would learn it otherwise."""
    files = {name: file for name in names if (file := folder.file(f"{name}.json")).exists()}
    if not files:
        return {}
    before, now = recorded_in(folder).get("train_loader"), as_recorded(config["train_loader"])
    if any(values_of(key, before) != values_of(key, now) for key in (*_DECIDE_WHAT_IS_LEARNED, *files)):
        return {}
    return {name: load_vocab(str(file)) if name.endswith("vocab") else read_json(file) for name, file in files.items()}


def values_of(key: str, node: Any) -> list[Any]:
    """Returns every value that `key` has, at any depth of a config."""
    if isinstance(node, dict) and key in node:
        return [node[key]]
    parts = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return [value for part in parts for value in values_of(key, part)]
