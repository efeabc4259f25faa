"""A corpus as a folder, and the manifest that is written once all its tasks are done.

shard-000012.tokens.h5    the output of task 12
.tasks/000012-STAMP.json  what that task found. The stamp is a hash of the options and its inputs' versions
.tasks/plan.json          a hash of the options, and each task's stamp
manifest.json, vocabulary.json
"""

import re
from typing import Any, NamedTuple

from loaderspec._corpus.hdf5 import SHARD_VERSION
from loaderspec._errors import DataError, listing
from loaderspec._storage import File, Folder, read_json

MANIFEST, VOCABULARY_FILE, TASKS, PLAN = "manifest.json", "vocabulary.json", ".tasks", "plan.json"
_SHARD = re.compile(r"shard-\d{6}\.tokens\.h5")


def shard_name(number: int) -> str:
    return f"shard-{number:06}.tokens.h5"


def marker_name(number: int, stamp: str) -> str:
    return f"{number:06}-{stamp}.json"


def is_shard(name: str) -> bool:
    return _SHARD.fullmatch(name) is not None


class Listed(NamedTuple):
    """A shard in the manifest: its bytes, where its tokens start, and what to add to the numbers of its lines."""

    name: str
    size: int
    checksum: str
    offset: int
    tokens: int
    documents: int
    lines_before: int


class Manifest(NamedTuple):
    """A finished folder. `attributes` are those of a corpus in one file, and `dtype`."""

    attributes: dict[str, Any]
    shards: dict[str, Listed]


def read_manifest(folder: Folder) -> Manifest:
    """Returns a folder's manifest, and refuses a folder that is unfinished or has lost a shard."""
    refuse_unfinished(folder)
    if not folder.file(MANIFEST).exists():
        raise DataError(f"{folder} holds a corpus's shards without their {MANIFEST}. Copy the whole folder.")
    manifest = parsed_manifest(folder.file(MANIFEST))
    if lost := sorted(manifest.shards.keys() - {file.name for file in folder.files()}):
        raise DataError(f"{folder} lacks {listing(lost, 8)}. Copy the whole folder, or run the same `pack` again.")
    return manifest


def parsed_manifest(file: File) -> Manifest:
    written = read_json(file)
    try:
        if (version := written["loaderspec_corpus_version"]) > SHARD_VERSION:
            raise DataError(f"{file} is of a corpus of version {version}, which is not known yet. Upgrade loaderspec.")
        shards = {shard["name"]: Listed(**shard) for shard in written.pop("shards")}
        if not {"tokenizer", "vocab_size", "eos_id", "dtype", "settings", "inputs"} <= written.keys():
            raise KeyError("the tokenizer's")
    except (KeyError, TypeError) as error:
        raise DataError(f"{file} is damaged ({error!r}). Delete it, and run the same `pack` again.") from error
    return Manifest(written, shards)


def refuse_unfinished(folder: Folder) -> None:
    """Refuses a folder into which `pack` has begun to write, and not finished. Any other folder passes."""
    if folder.file(MANIFEST).exists() or not (plan := folder.folder(TASKS).file(PLAN)).exists():
        return
    stamps = read_json(plan)["stamps"]
    missing = missing_tasks(folder, stamps)
    cause = f"{len(missing)} of its {len(stamps)} tasks are missing: {listing(missing, 20)}"
    cause = cause if missing else "its tasks are done, but `pack` failed or was killed after them"
    raise DataError(f"{folder} is an unfinished corpus: {cause}. Run the same `loaderspec pack` again to go on.")


def missing_tasks(folder: Folder, stamps: list[str]) -> list[int]:
    markers, shards = folder.folder(TASKS).names_now(), folder.names_now()
    return [
        at for at, stamp in enumerate(stamps) if marker_name(at, stamp) not in markers or shard_name(at) not in shards
    ]
