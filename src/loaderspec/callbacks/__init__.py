"""Composer callbacks."""

from loaderspec.callbacks._spec_callback import SpecCallback

__all__ = ["SpecCallback"]
