"""A `composer.Trainer` that takes specs."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from composer.core import DataSpec, Evaluator
from composer.utils import dist, ensure_tuple

from loaderspec._errors import DataError
from loaderspec._slurm import adopt_slurm_ranks
from loaderspec.callbacks import SpecCallback
from loaderspec.callbacks._plugin import LoaderData, ranks_per_batch
from loaderspec.specs import DataloaderSpec, Loader
from loaderspec.specs._runtime import cursor_of
from loaderspec.trainer._checkpoints import going_on_after_failure
from loaderspec.trainer._console import console_arguments, quieten
from loaderspec.trainer._loop import CorrectedTrainer


def to_dataspec(
    loader: Loader,
    *,
    count_rows: Callable[[Any], int] | None = None,
    count_loss_tokens: Callable[[Any], int] | None = None,
) -> DataSpec:
    """Returns the `DataSpec` to give, in place of a Loader, to a Trainer that has a `SpecCallback`.

    Args:
        loader: The Loader. Wrapping it again gives the same `DataSpec`.
        count_rows: Counts a batch's rows. Defaults to the dataset's method of that name, else the first axis.
        count_loss_tokens: Counts what the loss averages over. Defaults to the dataset's method of that name.
            Composer's own Trainer weighs by it only with `accumulate_train_batch_on_tokens=True`.
    """
    if not isinstance(loader, Loader):
        raise TypeError(f"to_dataspec takes a Loader, not {type(loader).__name__}. Use Loader(spec, batch_size).")
    data = LoaderData.of(loader) or LoaderData(loader)
    data.row_counter, data.token_counter = count_rows or data.row_counter, count_loss_tokens or data.token_counter
    data.was_given_a_counter |= count_loss_tokens is not None
    return data


def default_precision(arguments: Mapping[str, Any]) -> str | None:
    """Returns bf16 on a GPU that has it. None leaves it to Composer, which takes fp16 on a GPU and fp32 elsewhere."""
    device = arguments.get("device")
    if getattr(device, "name", device) not in (None, "gpu") or not torch.cuda.is_available():
        return None
    if torch.cuda.get_device_capability()[0] >= 8:
        return "amp_bf16"
    # Loss scaling, which fp16 needs, refuses weights that are in half precision themselves.
    is_half = any(item.requires_grad and item.element_size() == 2 for item in arguments["model"].parameters())
    return "fp32" if is_half else None


class Trainer(CorrectedTrainer):
    """`composer.Trainer`, with a spec or a Loader wherever it takes a dataloader. Other arguments are Composer's.

    Args:
        train_dataloader: The training data: a spec, a Loader, or anything that Composer takes.
        eval_dataloader: The evaluation data, in the same forms, or a dict of specs or Loaders by label.
        global_train_batch_size: Rows in a training step, over all ranks.
        global_eval_batch_size: Rows in a step of `eval` or `predict`. Defaults to the training size.
        device_eval_microbatch_size: Rows that a rank evaluates at once. Defaults to `device_train_microbatch_size`.
        num_workers, prefetch_factor, persistent_workers, pin_memory, max_bad_rows, skip_steps, exclude_rows: See
            `Loader`. Evaluation never replaces a row.
        strict_resume: Refuse a checkpoint that was saved on other data. False steers the run to the new data.
        accumulate_train_batch_on_tokens: Weigh microbatches by their loss tokens, and not by their rows. Defaults to
            whether the training data or the model counts such tokens.
        loss_scope: "batch" takes the model's loss over the whole global batch, and "microbatch" over each microbatch by
            itself. It defaults to the model's attribute of that name. Unset, the loss is checked to be a mean.
        bit_exact: Give the same bits on any number of ranks. It needs a `device_train_microbatch_size`.
    """

    def __init__(
        self,
        *,
        train_dataloader: Any = None,
        eval_dataloader: Any = None,
        global_train_batch_size: int | None = None,
        global_eval_batch_size: int | None = None,
        device_eval_microbatch_size: int | str | None = None,
        num_workers: int = 0,
        prefetch_factor: int = 2,
        persistent_workers: bool = False,
        pin_memory: bool | None = None,
        max_bad_rows: int = 0,
        skip_steps: Sequence[int | str] = (),
        exclude_rows: Sequence[Any] | Mapping[str, Any] | str | Path | None = None,
        strict_resume: bool = True,
        accumulate_train_batch_on_tokens: bool | None = None,
        loss_scope: Literal["batch", "microbatch"] | None = None,
        bit_exact: bool = False,
        **composer_kwargs: Any,
    ) -> None:
        adopt_slurm_ranks()
        # torchrun names the machine's rank differently, and Composer's resume needs it.
        if "GROUP_RANK" in os.environ:
            os.environ.setdefault("NODE_RANK", os.environ["GROUP_RANK"])
        self._train_batch_size, self._eval_batch_size = global_train_batch_size, global_eval_batch_size
        self._loader_options: dict[str, Any] = {
            "num_workers": num_workers,
            "prefetch_factor": prefetch_factor,
            "persistent_workers": persistent_workers,
            "pin_memory": pin_memory,
        }
        self._train_options: dict[str, Any] = {"max_bad_rows": max_bad_rows, "skip_steps": skip_steps}
        self._train_options |= {} if exclude_rows is None else {"exclude_rows": exclude_rows}
        microbatch_size = composer_kwargs.get("device_train_microbatch_size")
        self._eval_microbatch_size = device_eval_microbatch_size or microbatch_size
        composer_kwargs["precision"] = composer_kwargs.get("precision") or default_precision(composer_kwargs)
        self._default_batch_size: int | None = None
        train_data = self._train_data(train_dataloader)
        self._strict_callback: SpecCallback | None = None
        callbacks = list(ensure_tuple(composer_kwargs.get("callbacks")))
        if not any(isinstance(callback, SpecCallback) for callback in callbacks):
            # It comes first, so that other callbacks see the position and the seeds that it sets.
            callbacks.insert(0, SpecCallback(strict_resume))
            self._strict_callback = callbacks[0] if strict_resume else None
        super().__init__(
            train_dataloader=train_data,
            eval_dataloader=self._evaluators(eval_dataloader, composer_kwargs.get("eval_subset_num_batches", -1)),
            by_tokens=accumulate_train_batch_on_tokens,
            loss_scope=loss_scope,
            bit_exact=bit_exact,
            **{**composer_kwargs, "callbacks": callbacks, **console_arguments(composer_kwargs)},
        )
        quieten(self.logger.destinations, shows_hyperparameters=self.auto_log_hparams)
        if microbatch_size is None:
            self._default_to_a_ranks_share(train_data)
        self._autoresumed = bool(composer_kwargs.get("autoresume")) and int(self.state.timestamp.batch) > 0

    def _default_to_a_ranks_share(self, data: Any) -> None:
        """Sets the microbatch size to a rank's share, which Composer gets wrong under tensor parallelism."""
        if isinstance(data, LoaderData) and self.state.tp_config is not None:
            shares = dist.get_world_size() // ranks_per_batch(self.state)
            self.state.device_train_microbatch_size = -(-data.dataloader.global_batch_size // shares)

    def _train_data(self, data: Any) -> Any:
        if isinstance(data, DataloaderSpec):
            if self._train_batch_size is None:
                raise DataError("A spec has no batch size. Give the Trainer global_train_batch_size.")
            data = Loader(data, self._train_batch_size, **self._train_options, **self._loader_options)
        elif data is not None and ("exclude_rows" in self._train_options or any(self._train_options.values())):
            raise DataError(
                "max_bad_rows, skip_steps and exclude_rows apply to a spec. Give them to your Loader instead."
            )
        data = to_dataspec(data) if isinstance(data, Loader) else data
        if isinstance(data, LoaderData):
            self._default_batch_size = size = data.dataloader.global_batch_size
            if self._train_batch_size not in (None, size):
                raise DataError(
                    f"global_train_batch_size is {self._train_batch_size}, but the Loader's is {size}. Drop one."
                )
        return data

    def _eval_data(self, data: Any) -> Any:
        if isinstance(data, DataloaderSpec):
            size = self._eval_batch_size or self._train_batch_size or self._default_batch_size
            if size is None:
                raise DataError("A spec has no batch size. Give the Trainer global_eval_batch_size.")
            data = Loader(data._replace(drop_last=False), size, **self._loader_options)
        return to_dataspec(data) if isinstance(data, Loader) else data

    def _evaluators(self, given: Any, subset_num_batches: int) -> Any:
        labelled = {"eval": given} if isinstance(given, (DataloaderSpec, Loader, LoaderData)) else given
        # A dict may also be Composer's own: the arguments of a DataSpec.
        if not isinstance(labelled, Mapping) or not any(
            isinstance(data, (DataloaderSpec, Loader, LoaderData)) for data in labelled.values()
        ):
            if isinstance(given, (list, tuple)) and any(isinstance(item, DataloaderSpec) for item in given):
                raise DataError("Several evaluation specs need labels. Pass a dict: {label: spec}.")
            return given
        evaluators = []
        for label, item in labelled.items():
            data = self._eval_data(item)
            # Composer takes a stream without a length to be endless, unless it is given a limit.
            source = cursor_of(data.dataloader).source if isinstance(data, LoaderData) else None
            is_open_ended = source is not None and source.steps is None and not source.traits.is_endless
            evaluators.append(
                Evaluator(
                    label=label,
                    dataloader=data,
                    subset_num_batches=2**31 if is_open_ended and subset_num_batches == -1 else None,
                    device_eval_microbatch_size=self._eval_microbatch_size,
                )
            )
        return evaluators

    def fit(self, *, train_dataloader: Any = None, eval_dataloader: Any = None, **kwargs: Any) -> None:
        """Trains. A run that autoresumed at its end, or where it was stopped, returns at once.

        The arguments are Composer's, and the dataloaders may have any form that the constructor takes.
        """
        autoresumed, self._autoresumed = self._autoresumed, False
        limit = self.state.max_duration
        extends = kwargs.get("duration") is not None or kwargs.get("reset_time")
        was_stopped = SpecCallback.of(self.state).was_stopped and self._resuming.is_as_long_as_before
        is_over = autoresumed and not extends and limit is not None and (was_stopped or self.state.timestamp >= limit)
        if is_over and train_dataloader is None:
            self._check_same_data(self.state.train_dataloader)
        with going_on_after_failure(self.state, self.logger, self._resuming.saver):
            self._evaluations.make_owed(self._evaluate)
        if is_over:
            if self._resuming.saver is not None:
                self._resuming.saver.let_go()
            return
        if train_dataloader is not None:
            kwargs["train_dataloader"] = self._train_data(train_dataloader)
            if self.state.device_train_microbatch_size is None:
                self._default_to_a_ranks_share(kwargs["train_dataloader"])
        evaluators = self._evaluators(eval_dataloader, kwargs.get("eval_subset_num_batches", -1))
        if self._exact is not None:
            self._exact.take_arguments(kwargs)
        super().fit(eval_dataloader=evaluators, **kwargs)

    def _check_same_data(self, loader: Any) -> None:
        """Refuses data other than the checkpoint's, or a finished run would pass for one on, say, the next fold."""
        saved = self._strict_callback and self._strict_callback.state_dict()["train"]
        if saved and isinstance(loader, Loader):
            copy.copy(loader).load_state_dict(saved)

    def eval(self, eval_dataloader: Any = None, subset_num_batches: int = -1) -> None:
        """Evaluates on each row exactly once: of `eval_dataloader`, or else of the Trainer's own."""
        evaluators = self._evaluators(eval_dataloader, subset_num_batches)
        with going_on_after_failure(self.state, self.logger, self._resuming.saver):
            super().eval(evaluators, subset_num_batches)

    def predict(self, dataloader: Any, subset_num_batches: int = -1, *, return_outputs: bool = True) -> list[Any]:
        """Returns this rank's outputs for each step, in the dataset's order. A step without rows gives empty ones."""
        data = self._eval_data(dataloader)
        with going_on_after_failure(self.state, self.logger, self._resuming.saver):
            return super().predict(data, subset_num_batches, return_outputs=return_outputs)
