"""Keeping filler, the rows that a rank runs only to stay in step, out of losses, metrics and predictions."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.graph import Node
from torchmetrics import Metric

from loaderspec.specs._batch import RowLists, leaves, map_tensors, slice_rows


class _MetricSnapshot:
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


class MetricGuard:
    """Takes back what metrics learn from filler, and from a try at a batch that ran out of memory."""

    def __init__(self) -> None:
        self._before_filler: _MetricSnapshot | None = None
        self._before_batch: _MetricSnapshot | None = None

    def begin_batch(self, metrics_to_retry: Iterable[Metric] | None = None) -> None:
        self._before_filler = None
        self._before_batch = None if metrics_to_retry is None else _MetricSnapshot(metrics_to_retry)

    def note_filler(self, metrics: Iterable[Metric]) -> None:
        """Notes that the next updates come from filler, so that `drop_filler_updates` can take them back."""
        self._before_filler = _MetricSnapshot(metrics)

    def drop_filler_updates(self) -> None:
        if self._before_filler is not None:
            self._before_filler.restore()
            self._before_filler = None

    def undo_failed_try(self) -> None:
        """Takes back this batch's updates: out of memory, Composer evaluates it again from its first microbatch."""
        if self._before_batch is not None:
            self._before_filler = None
            self._before_batch.restore()

    def end_batch(self) -> None:
        self.drop_filler_updates()
        self._before_batch = None


def finite_loss(loss: Any, outputs: Any, model: torch.nn.Module) -> Any:
    """Replaces a mean over nothing (NaN) by a zero whose backward pass still runs: DDP and FSDP communicate in it."""

    def mend(part: torch.Tensor) -> torch.Tensor:
        if part.isfinite().all():
            return part
        if part.grad_fn is not None:
            _stop_nans_beneath(part.grad_fn)
            return torch.where(part.isfinite(), part, 0.0)
        tensors = [leaf for _, leaf in leaves(outputs) if torch.is_tensor(leaf) and leaf.requires_grad]
        sound = [tensor for tensor in tensors if not tensor.isnan().any()]
        sound = sound or [parameter for parameter in model.parameters() if parameter.requires_grad]
        return torch.stack([tensor.reshape(-1)[:0].sum().float() for tensor in sound]).sum()

    return map_tensors(mend, loss)


def _stop_nans_beneath(root: Node) -> None:
    """Zeroes NaN gradients throughout the graph. A division by no tokens makes them, and may lie anywhere in it."""

    def without_nans(gradients: tuple[Any, ...], _: object) -> tuple[Any, ...]:
        return map_tensors(lambda gradient: gradient.nan_to_num(0.0, math.inf, -math.inf), gradients)

    seen, waiting = {root}, [root]
    while waiting:
        node = waiting.pop()
        # A node with nothing beneath it belongs to a parameter, and would keep the hook for later steps.
        if beneath := {child for child, _ in node.next_functions if child is not None}:
            node.register_hook(without_nans)
            waiting += beneath - seen
            seen |= beneath


def without_rows(outputs: Any, row_lists: RowLists) -> Any:
    """Cuts a batch or a model's outputs to zero rows, in its tensors and in any lists of one item a row."""
    for items in list(row_lists.values())[:1]:
        outputs = slice_rows(outputs, 0, 0, len(items))
    return map_tensors(lambda tensor: tensor[:0] if tensor.ndim else tensor, outputs)
