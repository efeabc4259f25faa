"""Tables for recommenders: Parquet, CSV and TSV of any size, or a table in memory."""

from collections.abc import Callable, Sequence
from typing import Any

from loaderspec.datasets._compat import MerlinLoader
from loaderspec.datasets._tables import (
    WINDOW,
    Cast,
    Categories,
    Categorify,
    EmbeddingOperator,
    FillNull,
    Flatten,
    Padding,
    Transform,
    open_table,
)
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import compared_on_resume

__all__ = ["Cast", "Categorify", "EmbeddingOperator", "FillNull", "Flatten", "Loader", "Padding", "spec"]

Loader = MerlinLoader


@compared_on_resume(but=("columns", "categories", "window"))
def spec(
    path: Any,
    *,
    columns: Sequence[str] | None = None,
    labels: str | Sequence[str] | None = None,
    transforms: Sequence[Callable[[dict[str, Any]], dict[str, Any]] | Transform] | None = None,
    categories: Categories = None,
    window: int = WINDOW,
    decimal: str | None = None,
    encoding: str = "utf-8",
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Batches of `(features, labels)`: a dict by column, and None, one tensor, or a dict for several labels.

    Args:
        path: A file, folder (with Hive partitions or not), glob or list; or an Arrow table or a DataFrame.
        columns: The features to read. Defaults to those of a Merlin schema file beside the data, or else to all.
        labels: Defaults to the schema's columns that are tagged `target`.
        transforms: This module's, or functions from the dict of features to another.
        categories: What `Categorify` learned from the training data (that dataset's `categories`), or its JSON file.
        window: The row groups that are shuffled together, and so held in memory, over all ranks.
        decimal: The decimal mark in a text file, for when the data leaves it in doubt.
    """
    dataset = open_table(path, columns, labels, transforms, categories, window, decimal, encoding)
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last)
