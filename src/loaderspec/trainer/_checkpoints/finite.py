"""Noticing a step that has left weights that are not finite."""

import torch
from torch import nn

from loaderspec._errors import DataError


class FiniteWeights:
    """Watches the parameters that are trained. One that has an infinity from the start, such as a mask, is left out."""

    def __init__(self, model: nn.Module) -> None:
        trained = {name: item for name, item in model.named_parameters() if item.requires_grad}
        self._watched = {name: item for name, item in trained.items() if nn.parameter.is_lazy(item) or _is_finite(item)}

    def spoilt(self) -> str | None:
        """The name of the first that is not finite on this rank."""
        parts = [_own_part(item) for item in self._watched.values() if not nn.parameter.is_lazy(item)]
        # The norm is quick, but may overflow although all values are finite.
        if not parts or torch.nn.utils.get_total_norm(parts).isfinite():
            return None
        return next((name for name, item in self._watched.items() if not _is_finite(item)), None)


def spoilt_error(step: int, name: str) -> DataError:
    return DataError(
        f"Step {step} has left {name} with values that are not finite, so the run stops, and nothing of that step is "
        f"saved. `loaderspec inspect FILE --step {step}` shows its rows. Lower the learning rate, clip the gradients, "
        f"or add {step} to skip_steps."
    )


def _own_part(parameter: torch.Tensor) -> torch.Tensor:
    return getattr(parameter, "_local_tensor", parameter).detach()


def _is_finite(parameter: torch.Tensor) -> bool:
    return bool(_own_part(parameter).isfinite().all())
