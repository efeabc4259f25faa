"""The spec tuple and the Loader that turns it into batches. Nothing here imports Composer."""

from loaderspec.specs._batches import split_batch
from loaderspec.specs._loader import Loader
from loaderspec.specs._spec import DataloaderSpec

__all__ = ["DataloaderSpec", "Loader", "split_batch"]
