"""Opening a Hugging Face dataset from an object, a saved folder, local files or a Hub name."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from loaderspec._errors import DataError, import_extra, listing, suggest
from loaderspec._formats.cell_types import as_parquet
from loaderspec._formats.records import DELIMITED_SUFFIXES, JSON_SUFFIXES, PARQUET_SUFFIXES, TABLE_SUFFIXES, with_gzip
from loaderspec._storage.finding import find_split_files
from loaderspec._storage.text import format_suffix

_BUILDERS = {**dict.fromkeys(JSON_SUFFIXES, "json"), **dict.fromkeys(PARQUET_SUFFIXES, "parquet"), ".arrow": "arrow"}


def open_dataset(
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
    if isinstance(source, dict):
        if split is None and len(source) > 1 and "train" not in source:
            raise DataError(f"The dataset has the splits {listing(source)}. Set split.")
        split = split or ("train" if "train" in source else next(iter(source)))
        if split not in source:
            raise DataError(f"The dataset has no split {split!r}. {suggest(split, source)}")
        return source[split]
    if not isinstance(source, (datasets.Dataset, datasets.IterableDataset)):
        raise DataError(f"Expected a Hugging Face dataset, a path or a Hub name, not {type(source).__name__}.")
    if split is not None:
        raise DataError(f"This dataset has no splits, so split={split!r} cannot apply. Leave it out.")
    return source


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
    paths = [Path(entry).expanduser() for entry in (source if isinstance(source, (list, tuple)) else [source])]
    if all((path / "state.json").is_file() or (path / "dataset_dict.json").is_file() for path in paths):
        saved = [open_dataset(datasets.load_from_disk(str(path)), split, None, False, text, encoding) for path in paths]
        return saved[0] if len(saved) == 1 else datasets.concatenate_datasets(saved), None
    if not isinstance(source, (list, tuple)):
        [path] = paths
        is_name = re.fullmatch(r"[\w-][\w.-]*(/[\w.-]+)?", str(source)) and not path.exists()
        if path.is_dir() and split and (tables := _split_tables(path, split)):
            source, split = tables, None
        elif (is_name and not path.name.lower().endswith((*TABLE_SUFFIXES, ".txt"))) or (path.is_dir() and split):
            return datasets.load_dataset(str(source), config, split=split, streaming=streaming), None
    files = find_split_files(source, (*TABLE_SUFFIXES, ".arrow"), with_gzip(".txt"))
    builder = _BUILDERS.get(format_suffix(files[0]), "text")
    if format_suffix(files[0]) in DELIMITED_SUFFIXES:
        builder, files = "parquet", [as_parquet(files, text, text, None, encoding)]
    return datasets.load_dataset(
        builder, data_files=list(map(str, files)), split=split or "train", streaming=streaming
    ), None


def _split_tables(folder: Path, split: str) -> list[Path]:
    """A split's CSV and TSV files, which the library's own reader would misread."""
    tables = [file for file in sorted(folder.rglob("*")) if format_suffix(file) in DELIMITED_SUFFIXES]
    names = {"validation", "valid", "val", "dev"}
    names = names if split in names else {split.lower()}
    chosen = [file for file in tables if names & set(re.split(r"[^a-z0-9]", str(file.relative_to(folder)).lower()))]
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
