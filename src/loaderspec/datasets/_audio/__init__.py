"""Clips of sound: `sources` finds their bytes, `decoding` makes samples of those, and `dataset` makes batches."""

from loaderspec.datasets._audio.dataset import NO_TRANSCRIPT, Clips
from loaderspec.datasets._audio.sources import Columns, open_source
