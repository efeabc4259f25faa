"""Opening Hugging Face datasets, naming and padding their columns, and the two ways to read their rows."""

from loaderspec.datasets._hub.fields import BatchOptions, RowCollate, asked_dtype
from loaderspec.datasets._hub.formatted import FormattedRows, FormattedStream, has_transform
from loaderspec.datasets._hub.labels import LABEL_COLUMNS, LabelOptions
from loaderspec.datasets._hub.opening import is_saved_dataset, open_hub_dataset, subsampled
from loaderspec.datasets._hub.rows import ArrowRows
from loaderspec.datasets._hub.splits import Wanted
