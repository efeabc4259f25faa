"""Merlin's and TorchLingo's interfaces, as thin layers on our datasets."""

from loaderspec.datasets._compat.merlin import MerlinLoader
from loaderspec.datasets._compat.torchlingo import (
    BucketBatchSampler,
    Config,
    NMTDataset,
    collate_fn,
    create_dataloaders,
)
