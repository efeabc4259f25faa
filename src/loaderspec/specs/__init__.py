"""The spec tuple and the Loader that turns it into batches. Nothing here imports Composer."""

from loaderspec.specs._batch.trees import split_batch
from loaderspec.specs._contract.spec import DataloaderSpec
from loaderspec.specs._runtime.loader import Loader

__all__ = ["DataloaderSpec", "Loader", "split_batch"]
