"""Changing a run's sources, weights or batch size, so that each source goes on from its own place."""

from loaderspec.specs._steering.clock import (
    AT_THE_START,
    Clock,
    Estimate,
    checked_start,
    draws_in_run,
    is_timed,
    next_tokens,
    unknown_time,
)
from loaderspec.specs._steering.planning import Planner, StreamPlanner, numbering_of
from loaderspec.specs._steering.saved import Saved, read_course, write_course
from loaderspec.specs._steering.sources import Sources, choices_around, mixture_facts, mixture_within
from loaderspec.specs._steering.turning import Turn, turn
