"""`bit_exact`: a step whose every bit is decided by the global batch, and nothing by the ranks."""

from loaderspec.trainer._exact.buffers import Statistics
from loaderspec.trainer._exact.step import ExactStep
from loaderspec.trainer._exact.training import BitExact, building_exactly, evaluating_exactly, one_thread, weights_hash
