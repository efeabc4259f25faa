"""A `composer.Trainer` that takes specs."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from composer.core import Evaluator, TimeUnit
from composer.utils import dist, ensure_tuple

from loaderspec._errors import DataError
from loaderspec._slurm import adopt_slurm_ranks
from loaderspec.callbacks import SpecCallback
from loaderspec.callbacks._plugin import LoaderData, ranks_per_batch
from loaderspec.specs import DataloaderSpec, Loader
from loaderspec.specs._runtime import cursor_of
from loaderspec.trainer._checkpoints import SurvivingTrainer
from loaderspec.trainer._console import console_arguments, quieten
from loaderspec.trainer._dataspec import to_dataspec
from loaderspec.trainer._precision import default_precision
from loaderspec.trainer._scope import ScopedTrainer


class Trainer(ScopedTrainer, SurvivingTrainer):
    """`composer.Trainer`, with a spec or a Loader wherever it takes a dataloader. Other arguments are Composer's.

    Args:
        train_dataloader: A spec.
        eval_dataloader: A spec, or a dict of them by label.
        global_train_batch_size: Rows in a training step, over all ranks.
        global_eval_batch_size: Rows in a step of `eval` or `predict`. Defaults to the training size.
        device_eval_microbatch_size: Defaults to `device_train_microbatch_size`.
        num_workers, prefetch_factor, persistent_workers, pin_memory, max_bad_rows, skip_steps: See `Loader`.
            Evaluation never replaces a row.
        strict_resume: Refuse a checkpoint that was saved on other data.
        accumulate_train_batch_on_tokens: Defaults to whether the training data or the model counts loss tokens.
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
        microbatch_size = composer_kwargs.get("device_train_microbatch_size")
        self._eval_microbatch_size = device_eval_microbatch_size or microbatch_size
        composer_kwargs["precision"] = composer_kwargs.get("precision") or default_precision(composer_kwargs)
        self._default_batch_size: int | None = None
        train_data = self._train_data(train_dataloader)
        self._strict_callback: SpecCallback | None = None
        callbacks = list(ensure_tuple(composer_kwargs.get("callbacks")))
        if not any(isinstance(callback, SpecCallback) for callback in callbacks):
            # First, so that other callbacks see the position and the seeds that it sets.
            callbacks.insert(0, SpecCallback(strict_resume))
            self._strict_callback = callbacks[0] if strict_resume else None
        super().__init__(
            train_dataloader=train_data,
            eval_dataloader=self._evaluators(eval_dataloader, composer_kwargs.get("eval_subset_num_batches", -1)),
            accumulate_train_batch_on_tokens=accumulate_train_batch_on_tokens,
            loss_scope=loss_scope,
            bit_exact=bit_exact,
            **{**composer_kwargs, "callbacks": callbacks, **console_arguments(composer_kwargs)},
        )
        quieten(self.logger.destinations, shows_hyperparameters=self.auto_log_hparams)
        if microbatch_size is None:
            self._default_to_a_ranks_share(train_data)
        self._autoresumed = bool(composer_kwargs.get("autoresume")) and int(self.state.timestamp.batch) > 0

    def _default_to_a_ranks_share(self, data: Any) -> None:
        """Composer's default, which it works out as if tensor-parallel ranks had rows of their own."""
        if isinstance(data, LoaderData) and self.state.tp_config is not None:
            shares = dist.get_world_size() // ranks_per_batch(self.state)
            self.state.device_train_microbatch_size = -(-data.dataloader.global_batch_size // shares)

    def _train_loop(self) -> None:
        if isinstance(data := self._train_data_spec, LoaderData):
            data.steps_schedulers_by_batch = self._scheduler_step_frequency == TimeUnit.BATCH
        super()._train_loop()

    def _train_data(self, data: Any) -> Any:
        if isinstance(data, DataloaderSpec):
            if self._train_batch_size is None:
                raise DataError("A spec has no batch size. Give the Trainer global_train_batch_size.")
            data = Loader(data, self._train_batch_size, **self._train_options, **self._loader_options)
        elif data is not None and any(self._train_options.values()):
            raise DataError("max_bad_rows and skip_steps apply to a spec. Give them to your Loader instead.")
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
        """Train. A run that autoresumed at its end, or where it was stopped, returns at once."""
        autoresumed, self._autoresumed = self._autoresumed, False
        limit = self.state.max_duration
        extends = kwargs.get("duration") is not None or kwargs.get("reset_time")
        was_stopped = self._spec_callback.was_stopped and self._is_as_long_as_before
        if autoresumed and not extends and limit is not None and (was_stopped or self.state.timestamp >= limit):
            self._check_same_data(self.state.train_dataloader if train_dataloader is None else None)
            self._make_owed_evaluations()
            if self._saver is not None:
                self._saver.let_go()
            return
        self._make_owed_evaluations()
        if train_dataloader is not None:
            kwargs["train_dataloader"] = self._train_data(train_dataloader)
            if self.state.device_train_microbatch_size is None:
                self._default_to_a_ranks_share(kwargs["train_dataloader"])
        evaluators = self._evaluators(eval_dataloader, kwargs.get("eval_subset_num_batches", -1))
        super().fit(eval_dataloader=evaluators, **kwargs)

    def _check_same_data(self, loader: Any) -> None:
        """Or a finished run would pass for one on other data, such as the next fold."""
        saved = self._strict_callback and self._strict_callback.state_dict()["train"]
        if saved and isinstance(loader, Loader):
            copy.copy(loader).load_state_dict(saved)

    def eval(self, eval_dataloader: Any = None, subset_num_batches: int = -1) -> None:
        """Evaluate on each row exactly once."""
        super().eval(self._evaluators(eval_dataloader, subset_num_batches), subset_num_batches)

    def predict(self, dataloader: Any, subset_num_batches: int = -1, *, return_outputs: bool = True) -> list[Any]:
        """This rank's outputs for each step, in the dataset's order. A step that left it no rows gives zero rows."""
        return super().predict(self._eval_data(dataloader), subset_num_batches, return_outputs=return_outputs)
