"""The Composer plugin."""

from loaderspec.trainer._dataspec import to_dataspec
from loaderspec.trainer._schedule import WarmupStableDecayScheduler
from loaderspec.trainer._trainer import Trainer

__all__ = ["Trainer", "WarmupStableDecayScheduler", "to_dataspec"]
