"""A callback that makes Lightning count each of a Loader's rows once."""

import copy
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import pytorch_lightning
import torch
from lightning import Callback, LightningModule, Trainer
from torch.utils._pytree import tree_leaves
from torchmetrics import Metric

from loaderspec._errors import DataError
from loaderspec.specs import Loader
from loaderspec.specs._runtime import Lookahead, Skips, attachments_of, cursor_of

__all__ = ["EachRowOnce"]

# Each of Lightning's two packages takes only its own callbacks. A type checker would find their methods at odds.
_TwinCallback: Any = pytorch_lightning.Callback


class EachRowOnce(Callback, _TwinCallback):
    """The callback that Lightning needs to run a Loader, whether imported as `lightning` or `pytorch_lightning`.

    Validation and testing see every row once, whatever the spec's `drop_last` and weights. A Loader without a seed
    takes that of `seed_everything`.

    It weighs the gradient, and all that `self.log` averages in validation and testing, by each rank's real rows. A rank
    with none runs a filler row, which reaches no gradient, logged value or torchmetrics `Metric` of the module's.
    """

    def __init__(self) -> None:
        self._evaluated: list[Any] = []
        self._metric_states: list[tuple[Metric, dict[str, Any]]] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # No hook of a callback's sees a dataloader before Lightning has taken its length and begun to read it.
        vars(trainer.strategy)["process_dataloader"] = partial(_take_over, trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        vars(trainer.strategy).pop("process_dataloader", None)
        for loader in _loaders_in(trainer.train_dataloader):
            attachments_of(loader).pop(Lookahead, None)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and (loop := checkpoint.get("loops", {}).get("fit_loop")):
            _reopen_a_cut_epoch(loop)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        for loader in _loaders_in(trainer.train_dataloader):
            attachments_of(loader)[Lookahead].begin_step()

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        loaders = _loaders_in(trainer.train_dataloader)
        if len(tree_leaves(trainer.train_dataloader)) == len(loaders) == 1:
            weight = loaders[0].real_rows * loaders[0].world_size / loaders[0].global_rows
            loss.register_hook(lambda gradient: gradient * weight)
        elif any(loader.global_rows % loader.world_size for loader in loaders):
            raise DataError(
                "The ranks have different numbers of rows in this step, and a loss over several dataloaders cannot be "
                "weighed by them. Set drop_last=True with batch sizes that the ranks divide, or use mixture.spec."
            )

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluated = tree_leaves(trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if isinstance(loader := self._evaluated[dataloader_idx], Loader):
            attachments_of(loader)[Lookahead].begin_step()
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
    """Marks an epoch that `max_steps` or `should_stop` ended as unfinished, or Lightning would skip its rest."""
    positions, batches = loop["state_dict"].get("combined_loader", ()), loop["epoch_loop.batch_progress"]
    if batches["is_last_batch"] or not any("order_version" in state and state["rows"] for state in positions):
        return
    for counts in loop["epoch_progress"].values():
        counts["processed"] = counts["completed"] = counts["started"] - 1


def _loaders_in(dataloaders: Any) -> list[Loader]:
    return [leaf for leaf in tree_leaves(dataloaders) if isinstance(leaf, Loader)]


def _take_over(trainer: Trainer, dataloader: Any) -> Any:
    """Returns what Lightning reads in that dataloader's place. Evaluation gets a copy: training may share it."""
    if isinstance(dataloader, Loader):
        if not trainer.training:
            dataloader = copy.copy(dataloader)
            dataloader.spec = dataloader.spec._replace(drop_last=False)
            vars(dataloader)["drop_last"], cursor_of(dataloader).each_once = False, True
            cursor_of(dataloader).max_bad_rows, cursor_of(dataloader).skips = 0, Skips()
        cursor = cursor_of(dataloader)
        cursor.filler, attachments_of(dataloader)[Lookahead] = True, Lookahead(cursor)
        cursor.inherit_seed(int(os.environ.get("PL_GLOBAL_SEED", 0)))
    return type(trainer.strategy).process_dataloader(trainer.strategy, dataloader)


def _states_of_metrics(module: LightningModule) -> Iterator[tuple[Metric, dict[str, Any]]]:
    return ((part, copy.deepcopy(part.metric_state)) for part in module.modules() if isinstance(part, Metric))


def _log_by_rows(module: LightningModule, rows: int, name: str, value: Any, *arguments: Any, **options: Any) -> None:
    if not isinstance(value, Metric):
        # The size is a float, or Lightning would round down the ranks' mean count, which it divides by.
        options |= {"batch_size": float(rows and (options.get("batch_size") or rows)), "sync_dist": True}
        value = value * 0 if not rows and options.get("reduce_fx") in ("sum", torch.sum) else value
    type(module).log(module, name, value, *arguments, **options)
