"""Tables: where their blocks come from, and their transforms."""

from loaderspec.datasets._tables.categories import Categorify
from loaderspec.datasets._tables.columns import Schema
from loaderspec.datasets._tables.dataset import Categories, Statistics, Table, open_table
from loaderspec.datasets._tables.embeddings import EmbeddingOperator
from loaderspec.datasets._tables.fitted import Bucketize, Normalize
from loaderspec.datasets._tables.sources import MemoryTable
from loaderspec.datasets._tables.transforms import Cast, FillNull, Flatten, Log1p, Padding, Transform
