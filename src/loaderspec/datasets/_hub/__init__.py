"""Hugging Face datasets: opening them, naming and padding their columns, and the two ways to read their rows."""

from loaderspec.datasets._hub.fields import LABEL_COLUMNS, Collation, RowCollate, TokenFacts, asked_dtype
from loaderspec.datasets._hub.formatted import FormattedRows, FormattedStream
from loaderspec.datasets._hub.opening import open_hub_dataset, subsampled
from loaderspec.datasets._hub.rows import ArrowRows

__all__ = [
    "LABEL_COLUMNS",
    "ArrowRows",
    "Collation",
    "FormattedRows",
    "FormattedStream",
    "RowCollate",
    "TokenFacts",
    "asked_dtype",
    "open_hub_dataset",
    "subsampled",
]
