"""A callback that makes Lightning count each of a Loader's rows once."""

import copy
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch.utils._pytree import tree_leaves
from torchmetrics import Metric

from loaderspec._errors import DataError, warn
from loaderspec.specs import Loader
from loaderspec.specs._runtime import cursor_of

__all__ = ["EachRowOnce"]


class EachRowOnce(Callback):
    """For steps in which the ranks have different numbers of rows, or some have none.

    It weighs the gradient, and all that `self.log` averages in validation and testing, by each rank's real rows. A rank
    with none runs a filler row, which reaches no gradient, logged value or torchmetrics `Metric` of the module's.
    """

    def __init__(self) -> None:
        self._evaluated: list[Any] = []
        self._metric_states: list[tuple[Metric, dict[str, Any]]] = []

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and (loop := checkpoint.get("loops", {}).get("fit_loop")):
            _reopen_a_cut_epoch(loop)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if _take_over(loader := trainer.train_dataloader):
            _warn_of_unused_seed(loader)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _take_over(trainer.train_dataloader)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        if isinstance(loader := trainer.train_dataloader, Loader):
            weight = loader.real_rows * loader.world_size / loader.global_rows
            loss.register_hook(lambda gradient: gradient * weight)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluated = tree_leaves(trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders)
        for loader in filter(_take_over, self._evaluated):
            if loader.drop_last:
                raise DataError("Evaluation would leave out the last rows. Give its spec drop_last=False.")

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if isinstance(loader := self._evaluated[dataloader_idx], Loader):
            vars(pl_module)["log"] = partial(_log_by_rows, pl_module, loader.real_rows)
            self._metric_states = [] if loader.real_rows else list(_states_of_metrics(pl_module))

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        vars(pl_module).pop("log", None)
        for metric, state in self._metric_states:
            vars(metric).update(state)
        self._metric_states = []

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end


def _reopen_a_cut_epoch(loop: dict[str, Any]) -> None:
    """Lightning counts an epoch as done when `max_steps` or `should_stop` ends it, and would skip the rest of it."""
    positions, batches = loop["state_dict"].get("combined_loader", ()), loop["epoch_loop.batch_progress"]
    if batches["is_last_batch"] or not any("order_version" in state and state["rows"] for state in positions):
        return
    for counts in loop["epoch_progress"].values():
        counts["processed"] = counts["completed"] = counts["started"] - 1


def _warn_of_unused_seed(loader: Any) -> None:
    seed = os.environ.get("PL_GLOBAL_SEED", "0")
    if seed != "0" and loader.spec.shuffle and cursor_of(loader).given_seed is None:
        warn(f"seed_everything does not reach a Loader's order. Give the Loader seed={seed}.")


def _take_over(loader: Any) -> bool:
    """Whether it is a Loader."""
    if isinstance(loader, Loader):
        loader.filler = cursor_of(loader).is_weighed = True
    return isinstance(loader, Loader)


def _states_of_metrics(module: LightningModule) -> Iterator[tuple[Metric, dict[str, Any]]]:
    return ((part, copy.deepcopy(part.metric_state)) for part in module.modules() if isinstance(part, Metric))


def _log_by_rows(module: LightningModule, rows: int, name: str, value: Any, *arguments: Any, **options: Any) -> None:
    if not isinstance(value, Metric):
        # As a float, or Lightning rounds down the ranks' mean count, which it divides by.
        options |= {"batch_size": float(rows and (options.get("batch_size") or rows)), "sync_dist": True}
        value = value * 0 if not rows and options.get("reduce_fx") in ("sum", torch.sum) else value
    type(module).log(module, name, value, *arguments, **options)
