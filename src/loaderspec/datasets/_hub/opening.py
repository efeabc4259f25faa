"""Opening a Hugging Face dataset from an object, a saved folder, local files or a Hub name."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from loaderspec._errors import DataError, import_extra, listing, refuse_idle_options, shortage, suggest, warn
from loaderspec._formats import (
    DELIMITED_SUFFIXES,
    JSON_SUFFIXES,
    PARQUET_SUFFIXES,
    TABLE_SUFFIXES,
    ParquetShard,
    TextOptions,
    as_parquet,
    common_schema,
)
from loaderspec._storage import (
    File,
    Folder,
    as_pattern,
    entries_of,
    find_split_files,
    name_files,
    named_for_split,
    refuse_mixed_splits,
    with_compression,
)
from loaderspec.datasets._hub.fields import judged_places

_BUILDERS = {**dict.fromkeys(JSON_SUFFIXES, "json"), **dict.fromkeys(PARQUET_SUFFIXES, "parquet"), ".arrow": "arrow"}


def open_hub_dataset(
    source: Any, split: str | None, config: str | None, streaming: bool, text: Sequence[str], options: TextOptions
) -> Any:
    datasets = import_extra("datasets", "text")
    if isinstance(source, (str, os.PathLike, list, tuple)):
        try:
            source, split = _load(datasets, source, split, config, streaming, text, options)
        except DataError:
            raise
        except Exception as error:
            cause = next(iter(str(error.__cause__ or error).strip().splitlines()), type(error).__name__)
            remedy = shortage(error) or "Check the path or name, and the files"
            raise DataError(f"Cannot load the dataset {source}: {cause.rstrip('.')}. {remedy}.") from error
    else:
        is_whole = isinstance(source, (datasets.Dataset, datasets.DatasetDict))
        refuse_idle_options("to a dataset that is already loaded", config=config, streaming=streaming and is_whole)
        options.refuse_unless_delimited(())
    if not isinstance(source, (dict, datasets.Dataset, datasets.IterableDataset)):
        raise DataError(f"Expected a Hugging Face dataset, a path or a Hub name, not {type(source).__name__}.")
    return _split_of(source, split)


def _split_of(data: Any, split: str | None) -> Any:
    if not isinstance(data, dict):
        if split is not None:
            raise DataError(f"This dataset has no splits, so split={split!r} cannot apply. Leave it out.")
        return data
    if split is None and len(data) > 1 and "train" not in data:
        raise DataError(f"The dataset has the splits {listing(data)}. Set split.")
    split = split or ("train" if "train" in data else next(iter(data)))
    if split not in data:
        raise DataError(f"The dataset has no split {split!r}. {suggest(split, data)}")
    return data[split]


def _load(
    datasets: Any,
    source: Any,
    split: str | None,
    config: str | None,
    streaming: bool,
    text: Sequence[str],
    options: TextOptions,
) -> tuple[Any, str | None]:
    """The dataset, and the split that is still to be picked from it."""
    folders = [Folder(entry) for entry in entries_of(source)]
    marks = ("state.json", "dataset_dict.json")
    if all(folder.exists() and any(folder.file(mark).exists() for mark in marks) for folder in folders):
        refuse_idle_options("to a saved dataset", config=config, streaming=streaming)
        options.refuse_unless_delimited(())
        saved = [_split_of(datasets.load_from_disk(folder.local_path()), split) for folder in folders]
        return saved[0] if len(saved) == 1 else datasets.concatenate_datasets(saved), None
    if not isinstance(source, (list, tuple)):
        [folder] = folders
        is_local = folder.exists() or File(source).exists() or folder.name.lower().endswith((*TABLE_SUFFIXES, ".txt"))
        is_name = re.fullmatch(r"[\w-][\w.-]*(/[\w.-]+)?", str(source)) and not is_local
        if folder.exists() and split and (tables := _split_tables(folder, split)):
            source, split = list(map(str, tables)), None
        elif is_name or (folder.exists() and split):
            options.refuse_unless_delimited(())
            name = str(source) if is_name else folder.local_path()
            if not is_name:
                _warn_of_mixed_files(datasets, Folder(name), config, split)
            return datasets.load_dataset(name, config, split=split, streaming=streaming), None
    files = find_split_files(source, (*TABLE_SUFFIXES, ".arrow"), with_compression(".txt"))
    refuse_idle_options("to data files", config=config)
    options.refuse_unless_delimited(files)
    if split and not split.startswith("train"):
        raise DataError(f"{name_files(files)} is read whole, so split={split!r} cannot apply. Leave it out.")
    if len({_BUILDERS.get(file.suffix, file.suffix in DELIMITED_SUFFIXES) for file in files}) > 1:
        raise DataError(f"{name_files(files)} are of several formats. Read them as a concat of specs.")
    builder = _BUILDERS.get(files[0].suffix, "text")
    if files[0].suffix in DELIMITED_SUFFIXES:
        builder, files = "parquet", [as_parquet(files, text, text, None, options)]
    # The library takes each path for a pattern, and all files to have the first one's types.
    given: dict[str, Any] = {"data_files": list(map(as_pattern, files))}
    if builder in ("json", "text") and options.encoding != "utf-8":
        given["encoding"] = options.encoding
    shards = [ParquetShard(file) for file in files] if builder == "parquet" else []
    if any(shard.schema != shards[0].schema for shard in shards):
        given["features"] = datasets.Features.from_arrow_schema(common_schema(shards))
    return datasets.load_dataset(builder, split=split or "train", streaming=streaming, **given), None


def _split_tables(folder: Folder, split: str) -> list[File]:
    """A split's CSV and TSV files, which the library's own reader would misread."""
    below = {file.parts_below(folder) or (): file for file in folder.files(recursive=True)}
    tables = {"/".join(parts): below[parts] for parts in sorted(below) if below[parts].suffix in DELIMITED_SUFFIXES}
    if tables and not (chosen := named_for_split(list(tables), split)):
        raise DataError(f"{folder} has no table named for the split {split!r}. Name the file to read.")
    return [tables[name] for name in chosen] if tables else []


def _warn_of_mixed_files(datasets: Any, folder: Folder, config: str | None, split: str | None) -> None:
    """Where the library finds no name of a split, it takes every file for training data."""
    files = datasets.load_dataset_builder(str(folder), config).config.data_files or {}
    names = ["/".join(File(path).parts_below(folder.absolute()) or ()) for path in files.get(split, ())]
    refuse_mixed_splits(folder, names, "Name the files of one split")


def subsampled(data: Any, options: Mapping[str, Any]) -> Any:
    if not set(options) <= {"seed", "ratio", "num_tokens"} or {"ratio", "num_tokens"} <= set(options):
        raise DataError(f"subsample takes a seed, and either ratio or num_tokens, not {listing(options)}.")
    if not hasattr(data, "select"):
        raise DataError("A stream cannot be subsampled. Use its own take().")
    rows, rest = round(len(data) * options.get("ratio", 1)), 0
    if "num_tokens" in options:
        if len(set(map(len, data[judged_places(data)]["input_ids"]))) > 1:
            warn("subsample's num_tokens goes by the first row's length, but rows differ. Give a ratio.")
        rows, rest = divmod(int(options["num_tokens"]), len(data[0]["input_ids"]))
    if rest or not 0 < rows <= len(data):
        raise DataError(f"subsample {dict(options)} must come to a whole number of rows, from 1 to {len(data)}.")
    return data.shuffle(seed=int(options.get("seed", 0)), keep_in_memory=True).select(range(rows), keep_in_memory=True)
