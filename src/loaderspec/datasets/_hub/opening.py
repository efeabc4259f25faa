"""Opening a Hugging Face dataset from an object, a saved folder, local files or a Hub name."""

import mimetypes
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from loaderspec._errors import DataError, MissingFileError, import_extra, listing, refuse_idle_options, shortage
from loaderspec._formats import ParquetShard, common_schema
from loaderspec._records import JSON_SUFFIXES, PARQUET_SUFFIXES, TABLE_SUFFIXES, TextOptions, as_parquet
from loaderspec._storage import (
    File,
    Folder,
    Paths,
    as_pattern,
    data_in,
    entries_of,
    find_split_files,
    name_files,
    refuse_mixed_splits,
    with_compression,
)
from loaderspec.datasets._hub.fields import judged_places
from loaderspec.datasets._hub.splits import Wanted, split_among_files, split_of

_BUILDERS = {**dict.fromkeys(JSON_SUFFIXES, "json"), **dict.fromkeys(PARQUET_SUFFIXES, "parquet"), ".arrow": "arrow"}
_KINDS_OF_FILE = (*TABLE_SUFFIXES, ".arrow"), with_compression(".txt")
# A split's name, and the library's way to ask for a slice of it.
_SLICED_SPLIT = re.compile(r"([\w.-]+)(\[[^]]*\])?")


class _OpeningOptions(NamedTuple):
    """The spec's options for opening a dataset. `text` names the columns that must be read as text."""

    wanted: Wanted
    config: str | None
    streaming: bool
    text: Sequence[str]
    reading: TextOptions


def open_hub_dataset(
    source: Any, wanted: Wanted, config: str | None, streaming: bool, text: Sequence[str], reading: TextOptions
) -> Any:
    datasets = import_extra("datasets", "text")
    if isinstance(source, (str, os.PathLike, list, tuple)):
        try:
            return _load(datasets, source, _OpeningOptions(wanted, config, streaming, text, reading))
        except DataError:
            raise
        except Exception as error:
            cause = next(iter(str(error.__cause__ or error).strip().splitlines()), type(error).__name__)
            remedy = shortage(error) or "Check the path or name, and the files"
            raise DataError(f"Cannot load the dataset {source}: {cause.rstrip('.')}. {remedy}.") from error
    if not isinstance(source, (dict, datasets.Dataset, datasets.IterableDataset)):
        raise DataError(f"Expected a Hugging Face dataset, a path or a Hub name, not {type(source).__name__}.")
    is_whole = isinstance(source, (datasets.Dataset, datasets.DatasetDict))
    refuse_idle_options("to a dataset that is already loaded", config=config, streaming=streaming and is_whole)
    reading.refuse_unless_delimited(())
    return split_of(source, wanted)


def _load(datasets: Any, source: Any, asked: _OpeningOptions) -> Any:
    folders, split = [Folder(entry) for entry in entries_of(source)], asked.wanted.split
    if is_saved_dataset(source):
        return _load_saved(datasets, folders, asked)
    if not isinstance(source, (list, tuple)):
        [folder] = folders
        if folder.exists() and (found := _load_folder(datasets, folder.absolute(), asked)) is not None:
            return found
        is_local = folder.exists() or File(source).exists() or folder.name.lower().endswith((*TABLE_SUFFIXES, ".txt"))
        if re.fullmatch(r"[\w-][\w.-]*(/[\w.-]+)?", str(source)) and not is_local:
            return _load_by_library(datasets, str(source), asked)
    files = find_split_files(source, *_KINDS_OF_FILE)
    if split and not split.startswith("train"):
        raise DataError(f"{name_files(files)} is read whole, so split={split!r} cannot apply. Leave it out.")
    if split:
        refuse_mixed_splits("The list of files", map(str, files), "List the training files alone")
    return _load_files(datasets, files, split or "train", asked)


def is_saved_dataset(path: Paths) -> bool:
    """Returns whether a path, or each of a list of them, is a folder that `save_to_disk` wrote."""
    return bool(entries := entries_of(path)) and all(_is_saved(Folder(entry)) for entry in entries)


def _is_saved(folder: Folder) -> bool:
    return folder.exists() and any(folder.file(mark).exists() for mark in ("state.json", "dataset_dict.json"))


def _load_saved(datasets: Any, folders: Sequence[Folder], asked: _OpeningOptions) -> Any:
    refuse_idle_options("to a saved dataset", config=asked.config, streaming=asked.streaming)
    asked.reading.refuse_unless_delimited(())
    saved = [split_of(datasets.load_from_disk(folder.local_path()), asked.wanted) for folder in folders]
    return saved[0] if len(saved) == 1 else datasets.concatenate_datasets(saved)


def _load_by_library(datasets: Any, name: str, asked: _OpeningOptions) -> Any:
    asked.reading.refuse_unless_delimited(())
    data = datasets.load_dataset(name, asked.config, split=asked.wanted.split, streaming=asked.streaming)
    return split_of(data, asked.wanted._replace(split=None))


def _load_folder(datasets: Any, folder: Folder, asked: _OpeningOptions) -> Any | None:
    """Loads the wanted split of a folder. Returns None if all of its files are to be read."""
    sliced = _SLICED_SPLIT.fullmatch(split) if (split := asked.wanted.split) else None
    if (split and not sliced) or not (files := _files_to_choose_from(folder, asked)):
        # Where the library finds no name of a split, it takes every file for training data.
        found = datasets.load_dataset_builder(folder.local_path(), asked.config).config.data_files or {}
        if list(found) == ["train"]:
            names = ["/".join(File(path).parts_below(folder) or ()) for path in found["train"]]
            refuse_mixed_splits(folder, names, "Name the files of one split")
        return _load_by_library(datasets, folder.local_path(), asked)
    by_parts = {file.parts_below(folder) or (): file for file in files}
    by_name = {"/".join(parts): by_parts[parts] for parts in sorted(by_parts)}
    name, rows = (sliced[1], sliced[2] or "") if sliced else (None, "")

    def load(names: list[str]) -> Any:
        chosen = [by_name[name].pinned() for name in names]
        if not rows and all(map(_is_saved, parents := list(dict.fromkeys(file.parent for file in chosen)))):
            return _load_saved(datasets, parents, asked._replace(wanted=Wanted(None)))
        return _load_files(datasets, chosen, f"train{rows}", asked)

    return split_among_files(folder, list(by_name), asked.wanted._replace(split=name), load)


def _files_to_choose_from(folder: Folder, asked: _OpeningOptions) -> list[File]:
    """Returns a folder's data files, or none if only the library can read it: it has media or a dataset card."""
    kinds = (mimetypes.guess_type(file.name)[0] or "" for file in folder.files(recursive=True))
    media = sum(kind.startswith(("image/", "audio/", "video/")) for kind in kinds)
    try:
        files = data_in(folder, _KINDS_OF_FILE)
    except MissingFileError:
        if media or asked.wanted.split:
            return []
        raise
    if all(file.name.startswith("metadata.") for file in files):
        return []
    # The library's own reader would misread CSV and TSV files.
    if any(map(asked.reading.is_delimited, files)):
        return files
    card = folder.file("README.md")
    has_card = card.exists() and re.search(rb"^(configs|dataset_info):", card.read(), re.MULTILINE)
    are_notes = media > len(files) and all(file.suffix in (".txt", ".json") for file in files)
    return [] if asked.config or has_card or are_notes else files


def _load_files(datasets: Any, files: list[File], split: str, asked: _OpeningOptions) -> Any:
    refuse_idle_options("to data files", config=asked.config)
    asked.reading.refuse_unless_delimited(files)
    if len({_BUILDERS.get(file.suffix, asked.reading.is_delimited(file)) for file in files}) > 1:
        raise DataError(f"{name_files(files)} are of several formats. Read them as a concat of specs.")
    builder, place = _BUILDERS.get(files[0].suffix, "text"), name_files(files)
    if asked.reading.is_delimited(files[0]):
        builder, files = "parquet", [as_parquet(files, asked.text, asked.text, None, asked.reading)]
    # The library takes each path for a pattern, and assumes that all files have the first one's types.
    given: dict[str, Any] = {"data_files": list(map(as_pattern, files))}
    if builder in ("json", "text") and asked.reading.encoding != "utf-8":
        given["encoding"] = asked.reading.encoding
    shards = [ParquetShard(file) for file in files] if builder == "parquet" else []
    if shards and not any(shard.rows for shard in shards):
        raise DataError(f"{place} has 0 rows. Check the path, or write it again.")
    if any(shard.schema != shards[0].schema for shard in shards):
        given["features"] = datasets.Features.from_arrow_schema(common_schema(shards))
    return datasets.load_dataset(builder, split=split, streaming=asked.streaming, **given)


def subsampled(data: Any, options: Mapping[str, Any]) -> Any:
    """Shuffles a dataset once and keeps its first rows, as the spec's `subsample` says."""
    if not set(options) <= {"seed", "ratio", "num_tokens"} or {"ratio", "num_tokens"} <= set(options):
        raise DataError(f"subsample takes a seed, and either ratio or num_tokens, not {listing(options)}.")
    if not hasattr(data, "select"):
        raise DataError("A stream cannot be subsampled. Use its own take().")
    rows, rest = round(len(data) * options.get("ratio", 1)), 0
    if "num_tokens" in options:
        if len(set(map(len, data[judged_places(data)]["input_ids"]))) > 1:
            raise DataError("subsample's num_tokens needs rows of one length, and these differ. Give a ratio.")
        rows, rest = divmod(int(options["num_tokens"]), len(data[0]["input_ids"]))
    if rest or not 0 < rows <= len(data):
        raise DataError(f"subsample {dict(options)} must come to a whole number of rows, from 1 to {len(data)}.")
    return data.shuffle(seed=int(options.get("seed", 0)), keep_in_memory=True).select(range(rows), keep_in_memory=True)
