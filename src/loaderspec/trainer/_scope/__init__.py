"""`loss_scope`: taking a loss over the whole global batch, or checking that there is no need to."""

from loaderspec.trainer._scope.training import LossScope, chosen_scope
