"""Opening a Hugging Face dataset from an object, a saved folder, local files or a Hub name."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from loaderspec._errors import DataError, import_extra, listing, suggest
from loaderspec._formats import DELIMITED_SUFFIXES, JSON_SUFFIXES, PARQUET_SUFFIXES, TABLE_SUFFIXES, as_parquet
from loaderspec._storage import VALIDATION_NAMES, File, Folder, entries_of, find_split_files, with_compression

_BUILDERS = {**dict.fromkeys(JSON_SUFFIXES, "json"), **dict.fromkeys(PARQUET_SUFFIXES, "parquet"), ".arrow": "arrow"}


def open_hub_dataset(
    source: Any, split: str | None, config: str | None, streaming: bool, text: Sequence[str], encoding: str
) -> Any:
    datasets = import_extra("datasets", "text")
    if isinstance(source, (str, os.PathLike, list, tuple)):
        try:
            source, split = _load(datasets, source, split, config, streaming, text, encoding)
        except DataError:
            raise
        except Exception as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            raise DataError(f"Cannot load the dataset {source}: {cause} Check the path or name.") from error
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
    encoding: str,
) -> tuple[Any, str | None]:
    """The dataset, and the split that is still to be picked from it."""
    folders = [Folder(entry) for entry in entries_of(source)]
    if all(folder.file("state.json").exists() or folder.file("dataset_dict.json").exists() for folder in folders):
        saved = [_split_of(datasets.load_from_disk(str(folder)), split) for folder in folders]
        return saved[0] if len(saved) == 1 else datasets.concatenate_datasets(saved), None
    if not isinstance(source, (list, tuple)):
        [folder] = folders
        is_local = folder.exists() or File(source).exists() or folder.name.lower().endswith((*TABLE_SUFFIXES, ".txt"))
        is_name = re.fullmatch(r"[\w-][\w.-]*(/[\w.-]+)?", str(source)) and not is_local
        if folder.exists() and split and (tables := _split_tables(folder, split)):
            source, split = list(map(str, tables)), None
        elif is_name or (folder.exists() and split):
            return datasets.load_dataset(str(source), config, split=split, streaming=streaming), None
    files = find_split_files(source, (*TABLE_SUFFIXES, ".arrow"), with_compression(".txt"))
    builder = _BUILDERS.get(files[0].suffix, "text")
    if files[0].suffix in DELIMITED_SUFFIXES:
        builder, files = "parquet", [as_parquet(files, text, text, None, encoding)]
    paths = [file.local_path() for file in files]
    return datasets.load_dataset(builder, data_files=paths, split=split or "train", streaming=streaming), None


def _split_tables(folder: Folder, split: str) -> list[File]:
    """A split's CSV and TSV files, which the library's own reader would misread."""
    below = {file.parts_below(folder) or (): file for file in folder.files(recursive=True)}
    tables = {parts: below[parts] for parts in sorted(below) if below[parts].suffix in DELIMITED_SUFFIXES}
    names = set(VALIDATION_NAMES) if split in VALIDATION_NAMES else {split.lower()}
    chosen = [file for parts, file in tables.items() if names & set(re.split(r"[^a-z0-9]", "/".join(parts).lower()))]
    if tables and not chosen:
        raise DataError(f"{folder} has no table named for the split {split!r}. Name the file to read.")
    return chosen


def subsampled(data: Any, options: Mapping[str, Any]) -> Any:
    if not set(options) <= {"seed", "ratio", "num_tokens"} or {"ratio", "num_tokens"} <= set(options):
        raise DataError(f"subsample takes a seed, and either ratio or num_tokens, not {listing(options)}.")
    if not hasattr(data, "select"):
        raise DataError("A stream cannot be subsampled. Use its own take().")
    rows, rest = round(len(data) * options.get("ratio", 1)), 0
    if "num_tokens" in options:
        rows, rest = divmod(int(options["num_tokens"]), len(data[0]["input_ids"]))
    if rest or not 0 < rows <= len(data):
        raise DataError(f"subsample {dict(options)} must come to a whole number of rows, from 1 to {len(data)}.")
    return data.shuffle(seed=int(options.get("seed", 0)), keep_in_memory=True).select(range(rows), keep_in_memory=True)
