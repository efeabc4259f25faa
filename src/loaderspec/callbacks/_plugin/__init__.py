"""The parts that SpecCallback is made of."""

from loaderspec.callbacks._plugin.filler import MetricGuard, finite_loss, without_rows
from loaderspec.callbacks._plugin.positioning import (
    check_bad_rows,
    check_ranks_agree,
    cut_epoch_steps,
    hand_back,
    is_past_the_cut,
    take_over,
)
from loaderspec.callbacks._plugin.reduction import LoaderData
from loaderspec.callbacks._plugin.scoring import Scoring
from loaderspec.callbacks._plugin.skipping import check_step_numbers, pass_skipped_steps

__all__ = [
    "LoaderData",
    "MetricGuard",
    "Scoring",
    "check_bad_rows",
    "check_ranks_agree",
    "check_step_numbers",
    "cut_epoch_steps",
    "finite_loss",
    "hand_back",
    "is_past_the_cut",
    "pass_skipped_steps",
    "take_over",
    "without_rows",
]
