"""A Composer Trainer that takes specs, and `to_dataspec` for Composer's own."""

from loaderspec.trainer._schedule import WarmupStableDecayScheduler
from loaderspec.trainer._trainer import Trainer, to_dataspec

__all__ = ["Trainer", "WarmupStableDecayScheduler", "to_dataspec"]
