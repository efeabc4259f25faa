"""The vocabularies, classes and statistics that lie beside a run's checkpoints, which its model depends on."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from loaderspec._errors import DataError
from loaderspec._storage import Folder, read_json, temporary_folder
from loaderspec.config._yaml import as_recorded, read_recorded
from loaderspec.datasets.translation import load_vocab

CONFIG_NAME = "config.yaml"
_DECIDE_WHAT_IS_LEARNED = ("transforms", "min_freq", "learn_from")


def run_folder_at(place: str, link: str = CONFIG_NAME) -> Folder | None:
    """That folder, if it can be read, and holds a run's config and the `link` to its latest checkpoint."""
    with suppress(DataError, ImportError):
        folder = Folder(place)
        # In a bucket the link is a file of its own, and a sharded checkpoint is a folder.
        links = folder.file(link), folder.file(f"{link}.symlink"), folder.folder(link)
        if folder.file(CONFIG_NAME).exists() and any(entry.exists() for entry in links):
            return folder
    return None


def recorded_in(folder: Folder) -> dict[str, Any]:
    with temporary_folder() as scratch:
        (scratch / CONFIG_NAME).write_bytes(b"".join(folder.file(CONFIG_NAME).pieces()))
        return read_recorded(scratch / CONFIG_NAME)


def kept_by_run(folder: Folder, config: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """What the run in `folder` learned under these names, unless `config` asks to learn it in another way."""
    files = {name: file for name in names if (file := folder.file(f"{name}.json")).exists()}
    if not files:
        return {}
    recorded = recorded_in(folder)
    keys = (*_DECIDE_WHAT_IS_LEARNED, *files)
    if any(
        values_of(key, recorded.get("train_loader")) != values_of(key, as_recorded(config["train_loader"]))
        for key in keys
    ):
        return {}
    return {name: load_vocab(str(file)) if name.endswith("vocab") else read_json(file) for name, file in files.items()}


def values_of(key: str, node: Any) -> list[Any]:
    """The values of that key, at any depth of a config."""
    if isinstance(node, dict) and key in node:
        return [node[key]]
    parts = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return [value for part in parts for value in values_of(key, part)]
