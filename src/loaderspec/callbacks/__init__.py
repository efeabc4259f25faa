"""Composer callbacks."""

from loaderspec.callbacks._lm_eval import LmEval
from loaderspec.callbacks._monitor import DataMonitor
from loaderspec.callbacks._spec_callback import SpecCallback

__all__ = ["DataMonitor", "LmEval", "SpecCallback"]
