"""Tables: where their blocks come from, their transforms, and the window of decoded blocks."""

from loaderspec.datasets._tables.batches import Schema
from loaderspec.datasets._tables.dataset import WINDOW, Categories, Table, open_table
from loaderspec.datasets._tables.sources import MemoryTable
from loaderspec.datasets._tables.transforms import (
    Cast,
    Categorify,
    EmbeddingOperator,
    FillNull,
    Flatten,
    Padding,
    Transform,
)

__all__ = [
    "Cast",
    "Categories",
    "Categorify",
    "EmbeddingOperator",
    "FillNull",
    "Flatten",
    "MemoryTable",
    "Padding",
    "Schema",
    "Table",
    "Transform",
    "WINDOW",
    "open_table",
]
