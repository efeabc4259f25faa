"""`bit_exact`: a step whose every bit is decided by the global batch, and nothing by the ranks."""

from loaderspec.trainer._exact.buffers import Statistics
from loaderspec.trainer._exact.hashing import weights_hash
from loaderspec.trainer._exact.step import ExactStep, Losses
from loaderspec.trainer._exact.trainer import ExactTrainer, one_thread
