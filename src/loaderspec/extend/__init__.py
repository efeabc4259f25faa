"""The contract that the built-in datasets stand on, for writing a dataset, an operation or a format of your own."""

from loaderspec._errors import DataError, check_count, import_extra, refuse_idle_options, warn
from loaderspec._formats import ArrayFiles
from loaderspec._listings import ListedFiles, Listing, computed_once, number_classes
from loaderspec._operations import row_classes, row_places, row_times, row_values, shared_copy, source_of, spec_over
from loaderspec._records import TextOptions
from loaderspec._storage import File, Folder, Paths, find_files, fingerprint_files
from loaderspec._tokenizers import load_tokenizer
from loaderspec.diagnostics import check_contract
from loaderspec.extend._blocks import Block, BlockDataset, BlockFormat
from loaderspec.specs import DataloaderSpec, split_batch
from loaderspec.specs._batch import RowList, leaves, map_fields, pad_rows
from loaderspec.specs._contract import REFERENCE, REGION, Dataset, Traits, View, compared_on_resume, digest, padded
from loaderspec.specs._order import Lengths, Plan, Rows, draw, uniform

__all__ = [
    "REFERENCE",
    "REGION",
    "ArrayFiles",
    "Block",
    "BlockDataset",
    "BlockFormat",
    "DataError",
    "DataloaderSpec",
    "Dataset",
    "File",
    "Folder",
    "Lengths",
    "ListedFiles",
    "Listing",
    "Paths",
    "Plan",
    "RowList",
    "Rows",
    "TextOptions",
    "Traits",
    "View",
    "check_contract",
    "check_count",
    "compared_on_resume",
    "computed_once",
    "digest",
    "draw",
    "find_files",
    "fingerprint_files",
    "import_extra",
    "leaves",
    "load_tokenizer",
    "map_fields",
    "number_classes",
    "pad_rows",
    "padded",
    "refuse_idle_options",
    "row_classes",
    "row_places",
    "row_times",
    "row_values",
    "shared_copy",
    "source_of",
    "spec_over",
    "split_batch",
    "uniform",
    "warn",
]
