"""`loss_scope`: taking a loss over the whole global batch, or checking that there is no need to."""

from loaderspec.trainer._scope.snapshot import Snapshot
from loaderspec.trainer._scope.step import named_losses
from loaderspec.trainer._scope.training import LossScope, chosen_scope
