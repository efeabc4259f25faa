"""Opening a Hugging Face dataset from an object, a saved folder, local files or a Hub name."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from loaderspec._errors import DataError, import_extra, listing, suggest
from loaderspec._text_files import format_suffix
from loaderspec.datasets._files import find_split_files
from loaderspec.datasets._tables import DELIMITED_SUFFIXES, JSON_SUFFIXES, PARQUET_SUFFIXES, TABLE_SUFFIXES, with_gzip
from loaderspec.datasets._typed_tables import as_parquet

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
    if not isinstance(source, (list, tuple)):
        path = Path(source).expanduser()
        if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            return datasets.load_from_disk(str(path)), split
        is_name = re.fullmatch(r"[\w-][\w.-]*(/[\w.-]+)?", str(source)) and not path.exists()
        if (is_name and not path.name.lower().endswith((*TABLE_SUFFIXES, ".txt"))) or (path.is_dir() and split):
            return datasets.load_dataset(str(source), config, split=split, streaming=streaming), None
    files = find_split_files(source, (*TABLE_SUFFIXES, ".arrow"), with_gzip(".txt"))
    builder = _BUILDERS.get(format_suffix(files[0]), "text")
    if format_suffix(files[0]) in DELIMITED_SUFFIXES:
        builder, files = "parquet", [as_parquet(files, text, text, None, encoding)]
    return datasets.load_dataset(
        builder, data_files=list(map(str, files)), split=split or "train", streaming=streaming
    ), None
