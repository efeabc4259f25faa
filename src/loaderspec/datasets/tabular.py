"""Tables for recommenders: Parquet, CSV and TSV of any size, or a table in memory."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from loaderspec._formats import Ordering
from loaderspec._records import TextOptions
from loaderspec.datasets._compat import MerlinLoader as Loader
from loaderspec.datasets._tables import (
    Bucketize,
    Cast,
    Categories,
    Categorify,
    EmbeddingOperator,
    FillNull,
    Flatten,
    Log1p,
    Normalize,
    Padding,
    Statistics,
    Transform,
    open_table,
)
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import compared_on_resume

__all__ = [
    "Bucketize",
    "Cast",
    "Categorify",
    "EmbeddingOperator",
    "FillNull",
    "Flatten",
    "Loader",
    "Log1p",
    "Normalize",
    "Padding",
    "spec",
]


@compared_on_resume(
    but=("labelled", "columns", "categories", "statistics", "window", "order", "totals", "missing_labels")
)
def spec(
    path: Any,
    *,
    columns: Sequence[str] | None = None,
    labels: str | int | Sequence[str | int] | None = None,
    transforms: Sequence[Callable[[dict[str, Any]], dict[str, Any]] | Transform] | None = None,
    categories: Categories = None,
    statistics: Statistics = None,
    window: int | None = None,
    order: Literal["full", "blocks"] | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    header: bool | None = None,
    separator: str | None = None,
    quoting: bool | None = None,
    max_ragged_rows: int = 0,
    totals: Literal["auto", "skip", "keep"] = "auto",
    missing_labels: Literal["refuse", "skip", "keep"] = "refuse",
    labelled: bool = True,
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Batches of `(features, labels)`: a dict by column, and None, one tensor, or a dict for several labels.

    Args:
        path: A file, folder (with Hive partitions or not), glob or list; or an Arrow table or a DataFrame.
        columns: The features to read. Defaults to those of a Merlin schema file beside the data, or else to all.
        labels: Defaults to the schema's columns that are tagged `target`. Text is numbered from 0.
        transforms: This module's, or functions from the dict of features to another.
        categories: What `Categorify` learned from the training data (that dataset's `categories`), or its JSON file.
        statistics: The same for `Normalize` and `Bucketize`.
        order, window: "full" shuffles all rows together, and holds the whole table in memory on every rank. That is the
            default up to 256 MiB. "blocks" shuffles `window` row groups together, which are 16 by default.
        decimal: The decimal mark in a text file, for when the data leaves it in doubt.
        encoding: A text file's encoding, unless it starts with a byte-order mark.
        header: Whether a text file's first row names the columns. Without one they are "0", "1" and so on.
        separator: What stands between a text file's cells, in place of what is found. " " is any run of spaces.
        quoting: Whether double quotes enclose cells or are text, in place of what is found.
        max_ragged_rows: Rows of a text file with too many or too few cells to skip, with a warning.
        totals: A text file's rows of totals are skipped, and those in doubt are refused. "skip" skips those too, and
            "keep" reads every row as data.
        missing_labels: What becomes of a row whose label is null, NaN or infinite. "skip" leaves it out, and "keep" is
            for a loss that masks NaN.
        labelled: False, for predicting, leaves the labels' columns unread, whether or not they are there.
    """
    dataset = open_table(
        path,
        columns,
        labels,
        transforms,
        categories=categories,
        statistics=statistics,
        ordering=Ordering(order, window),
        decimal=decimal,
        reading=TextOptions(encoding, max_ragged_rows, header, separator, quoting, totals),
        labelled=labelled,
        missing_labels=missing_labels,
    )
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last)
