"""A Loader for Accelerate, in place of a prepared DataLoader."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import concatenate, gather_object, recursively_apply, send_to_device

from loaderspec import specs
from loaderspec._errors import DataError
from loaderspec.specs._runtime import check_can_be_run_by, cursor_of

__all__ = ["Loader"]


class Loader(specs.Loader):
    """A Loader whose batches are on the accelerator's device, and whose position `save_state` and `load_state` keep.

    During a pass, `gather_for_metrics` gives the step's real rows, once each and in their order.

    Args:
        accelerator: The Accelerator, which this Loader prepares itself with.
        spec, global_batch_size, options: These mean what they do for `loaderspec.Loader`.
        evaluates: Give every row once and unshuffled, whatever the spec's `drop_last`, `shuffle` and weights.
    """

    # What Accelerate looks for on a DataLoader.
    _is_accelerate_prepared = use_stateful_dataloader = True
    remainder = -1

    def __init__(
        self,
        accelerator: Accelerator,
        spec: specs.DataloaderSpec,
        global_batch_size: int,
        *,
        evaluates: bool = False,
        **options: Any,
    ) -> None:
        spec = spec._replace(drop_last=False, shuffle=False) if evaluates else spec
        super().__init__(spec, global_batch_size, **{"device": accelerator.device, "filler": True, **options})
        if self.world_size != accelerator.num_processes and options.get("world_size") is None:
            raise DataError(
                f"{self.world_size} ranks were launched, but Accelerate counts {accelerator.num_processes}, so each "
                "would train alone on its share. Without GPUs, give Accelerator cpu=True, or TrainingArguments "
                "use_cpu=True."
            )
        cursor_of(self).each_once, self._gradient_state = evaluates, accelerator.gradient_state
        accelerator.gather_for_metrics = partial(_gather_for_metrics, accelerator)
        accelerator.prepare(self)

    @property
    def loss_weight(self) -> float:
        """The factor by which a rank's mean loss over the latest batch gives the global batch's gradient."""
        return self.real_rows * self.world_size / self.global_rows

    @property
    def end_of_dataloader(self) -> bool:
        step = cursor_of(self).step
        return step is not None and step.is_last

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        check_can_be_run_by(sys._getframe(1).f_globals.get("__name__", ""), cursor_of(self))
        self._gradient_state._add_dataloader(self)  # noqa: SLF001
        try:
            yield from super().__iter__()
        finally:
            self._gradient_state._remove_dataloader(self)  # noqa: SLF001


def _gather_for_metrics(accelerator: Accelerator, input_data: Any, use_gather_object: bool = False) -> Any:
    loader = accelerator.gradient_state.active_dataloader
    if not isinstance(loader, Loader):
        return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    if use_gather_object or not _holds_only_tensors(input_data):
        return gather_object(list(input_data)[: loader.real_rows])
    # As objects, since the ranks' shapes may differ.
    own = recursively_apply(lambda rows: torch.atleast_1d(rows.detach())[: loader.real_rows].cpu().clone(), input_data)
    shares = gather_object([own] if loader.real_rows else [])
    return send_to_device(concatenate(shares), accelerator.device)


def _holds_only_tensors(data: Any) -> bool:
    try:
        recursively_apply(id, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
