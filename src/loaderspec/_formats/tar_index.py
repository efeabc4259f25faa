"""Where the samples of a WebDataset tar lie, and how many each tar has."""

import json
import re
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow

from loaderspec._errors import DataError, NotTheRowsFaultError
from loaderspec._formats.hashes import Hash
from loaderspec._storage import File, Folder, is_url, read_json

# A sample's key ends at the first dot of the file's own name.
_MEMBER = re.compile(r"((?:.*/)?[^/.]+)\.([^/]*)", re.DOTALL)
_WRITERS_OWN = re.compile(r"__[^/]*__(/|$)")
_DEEPEST_NESTING = 8
_PAGE_BYTES = 4 << 10

# A sample's key, and by field the start and the size of its bytes.
Member = tuple[str, dict[str, tuple[int, int]]]


def scan_tar(data: np.ndarray, file: File) -> list[Member]:
    """Lists a tar's samples, each of which is a run of neighbouring files with one key."""
    samples: list[Member] = []
    earlier: dict[str, dict[str, Any]] = {}
    for key, field, member in _members(data, file):
        if not samples or samples[-1][0] != key:
            if field not in earlier.get(key, [field]):
                raise _unusable(file, f"the files of {key!r} are not side by side", "Write it with tar --sort=name")
            samples.append((key, {}))
            earlier.setdefault(key, samples[-1][1])
        if field in samples[-1][1]:
            raise _unusable(file, f"{member.name} comes twice in a row", "Give each sample a key of its own")
        samples[-1][1][field] = member.offset_data, member.size
    return samples


def first_fields(file: File) -> list[str]:
    """Returns the fields of a tar's first sample, reading only the tar's start."""
    fields: list[str] = []
    keys = set()
    with ExitStack() as stack:
        is_paged = file.is_remote and file.name.lower().endswith(".tar")
        stream: Any = file.random_access(_PAGE_BYTES) if is_paged else stack.enter_context(file.stream())[0]
        try:
            for key, field, _ in _named(
                stack.enter_context(tarfile.open(fileobj=stream, mode="r:" if is_paged else "r|"))
            ):
                keys.add(key)
                if len(keys) > 1:
                    break
                fields.append(field)
        except tarfile.TarError as error:
            raise _unusable(file, f"it is truncated or is not a tar ({error})", "Copy or write it again") from error
    return fields


def _named(archive: tarfile.TarFile) -> Iterator[tuple[str, str, tarfile.TarInfo]]:
    """Yields the files that belong to samples, each with its key and its field."""
    for member in archive:
        if (match := _MEMBER.fullmatch(member.name)) and not _WRITERS_OWN.match(member.name) and not member.isdir():
            yield match[1], match[2].lower(), member


def _members(data: np.ndarray, file: File) -> Iterator[tuple[str, str, tarfile.TarInfo]]:
    try:
        with tarfile.open(fileobj=pyarrow.BufferReader(pyarrow.py_buffer(data)), mode="r:") as archive:
            for key, field, member in _named(archive):
                if not member.isreg() or member.issparse():
                    raise _unusable(
                        file, f"{member.name} is a link or sparse", "Write it with tar -h --hard-dereference"
                    )
                yield key, field, member
            rest = data[archive.offset :]
    except (tarfile.TarError, OSError) as error:
        remedy = (
            "Copy or write it again. If it is compressed, it must end in .gz, .tgz, .zst or .bz2, and be one of those"
        )
        raise _unusable(file, f"it is truncated or is not a tar ({error})", remedy) from error
    # tarfile takes a damaged header, or the file's end, for the archive's.
    if len(rest) < tarfile.BLOCKSIZE or rest.any():
        fault = f"it is truncated or damaged at byte {len(data) - len(rest)}"
        raise _unusable(file, fault, "Copy or write it again")


def _unusable(file: File, fault: str, remedy: str) -> DataError:
    return NotTheRowsFaultError(f"{file}: {fault}. {remedy}.")


class TarEntry(NamedTuple):
    file: File
    rows: int
    size: int
    hash: Hash | None = None


def read_wids_index(index: File) -> list[TarEntry]:
    try:
        return list(_entries(read_json(index), index.parent, 0))
    except DataError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise DataError(f"{index} is not a wids index ({error!r}). Name the tars themselves.") from error


def _entries(listed: dict[str, Any], folder: Folder, depth: int) -> Iterator[TarEntry]:
    if depth > _DEEPEST_NESTING:
        raise ValueError("its datasets are nested too deeply")
    if depth == 0 and listed["wids_version"] != 1:
        raise ValueError(f"its version is {listed['wids_version']}, not 1")
    folder = Folder(_resolved(listed["base"], folder)) if listed.get("base") else folder
    for shard in listed.get("shardlist", ()):
        file = File(_resolved(shard["url"], folder))
        size = _count(shard["filesize"]) if "filesize" in shard else file.size
        yield TarEntry(
            file, _count(shard["nsamples"]), size, Hash("md5", shard["md5sum"]) if shard.get("md5sum") else None
        )
    for inner in listed.get("datasets", ()):
        source = File(_resolved(inner["source_url"], folder)) if "source_url" in inner else None
        yield from _entries(*((inner, folder) if source is None else (read_json(source), source.parent)), depth + 1)


def _count(value: Any) -> int:
    if not 0 <= value < 1 << 63 or value % 1:
        raise ValueError(f"{value} is no count")
    return int(value)


def _resolved(url: str, folder: Folder) -> str:
    return url if is_url(url) or url.startswith(("/", "file://")) else f"{folder}/{url}"


def write_wids_index(entries: list[TarEntry], index: File) -> None:
    """Writes an index. Tars of one folder are listed by name alone, so that it can be copied beside them."""
    name_of = attrgetter("name") if len({entry.file.parent for entry in entries}) == 1 else str
    shards = [{"url": name_of(entry.file), "nsamples": entry.rows, "filesize": entry.size} for entry in entries]
    index.write_text(json.dumps({"__kind__": "wids-shard-index-v1", "wids_version": 1, "shardlist": shards}, indent=1))
