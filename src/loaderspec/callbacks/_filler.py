"""Keeping filler out of losses, metrics and predictions."""

from collections.abc import Iterable
from typing import Any

import torch
from torchmetrics import Metric

from loaderspec.specs._batch.trees import leaves
from loaderspec.specs._runtime.device import map_tensors


class MetricSnapshot:
    """Undoes the updates that some metrics get after it is taken."""

    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._saved = [
            (part, name, len(value) if isinstance(value, list) else value.clone())
            for metric in metrics
            for part in metric.modules()
            if isinstance(part, Metric)
            for name, value in part.metric_state.items()
        ]

    def restore(self) -> None:
        for metric, name, saved in self._saved:
            current = getattr(metric, name)
            if isinstance(saved, int):
                # Emptied rather than removed: a rank whose list is empty cannot be gathered with the others.
                current[saved:] = [torch.atleast_1d(item)[:0] for item in current[saved:] if torch.is_tensor(item)]
            else:
                setattr(metric, name, saved.to(metric.device))


def finite_loss(loss: Any, outputs: Any, model: torch.nn.Module) -> Any:
    """Replace a mean over nothing (NaN) by a zero that still reaches every parameter, as DDP requires."""

    def mend(part: torch.Tensor) -> torch.Tensor:
        if part.isfinite().all():
            return part
        tensors = [leaf for _, leaf in leaves(outputs) if torch.is_tensor(leaf) and leaf.requires_grad]
        sound = [tensor for tensor in tensors if not tensor.isnan().any()]
        sound = sound or [parameter for parameter in model.parameters() if parameter.requires_grad]
        return torch.stack([tensor.reshape(-1)[:0].sum().float() for tensor in sound]).sum()

    return map_tensors(mend, loss)


def without_rows(outputs: Any) -> Any:
    return map_tensors(lambda tensor: tensor[:0] if tensor.ndim else tensor, outputs)
