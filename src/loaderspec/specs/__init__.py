"""The spec tuple and the Loader that turns it into batches. Nothing here imports Composer."""

from loaderspec.specs._batch import split_batch
from loaderspec.specs._contract import DataloaderSpec
from loaderspec.specs._runtime import Loader

__all__ = ["DataloaderSpec", "Loader", "split_batch"]
