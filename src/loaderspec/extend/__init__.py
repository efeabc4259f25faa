"""The contract that the built-in datasets stand on, for writing a dataset, an operation or a format of your own."""

from loaderspec._storage import File, find_files, fingerprint_files
from loaderspec.datasets._operations import source_of, spec_over
from loaderspec.diagnostics import check_contract
from loaderspec.extend._blocks import Block, BlockDataset, BlockFormat
from loaderspec.specs._contract import Dataset, Traits, View, compared_on_resume, padded
from loaderspec.specs._order import Rows, uniform

__all__ = [
    "Block",
    "BlockDataset",
    "BlockFormat",
    "Dataset",
    "File",
    "Rows",
    "Traits",
    "View",
    "check_contract",
    "compared_on_resume",
    "find_files",
    "fingerprint_files",
    "padded",
    "source_of",
    "spec_over",
    "uniform",
]
