"""Composer's training step, with its sums taken over."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from composer.core import Evaluator
from composer.utils import dist

from loaderspec.callbacks._plugin import LoaderData
from loaderspec.specs._contract import Stream, seed_all
from loaderspec.specs._order import make_key
from loaderspec.trainer._exact.refusals import check_arguments, check_machines_alike, check_run
from loaderspec.trainer._exact.step import ExactStep, Losses
from loaderspec.trainer._sharding import ShardedTrainer


@contextmanager
def one_thread() -> Iterator[None]:
    """Threads cut up a CPU's sums, and one is the only number that every machine and world size can give a rank."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _deterministic_kernels(device: str) -> Iterator[None]:
    """Only within it, since they are slower, and torch refuses the operations that have none."""
    cudnn, is_on = torch.backends.cudnn, torch.are_deterministic_algorithms_enabled()
    if device == "cpu" or is_on:
        yield
        return
    earlier, (cudnn.benchmark, cudnn.deterministic) = (cudnn.benchmark, cudnn.deterministic), (False, True)
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        cudnn.benchmark, cudnn.deterministic = earlier


class ExactTrainer(ShardedTrainer):
    """The part of `loaderspec.Trainer` that `bit_exact` turns on."""

    def __init__(self, *, bit_exact: bool, **arguments: Any) -> None:
        self._is_exact = bit_exact
        # A closure's optimizer takes several steps on one batch.
        self._exact_step: ExactStep | None = None
        self._first_step_of_batch: ExactStep | None = None
        self._has_compared_values = False
        self._has_microbatch_size = arguments.get("device_train_microbatch_size") is not None
        if not bit_exact:
            super().__init__(**arguments)
            return
        check_arguments(arguments)
        # cuBLAS reads it when it starts.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        with one_thread():
            super().__init__(**arguments)
        if self.state.is_model_ddp:
            # It has given all ranks the first one's weights, and would now only keep a copy of the gradients.
            self.state.model = self.state.model.module

    def fit(self, **arguments: Any) -> None:
        self._has_microbatch_size |= arguments.get("device_train_microbatch_size") is not None
        if self._is_exact:
            check_arguments(arguments)
        super().fit(**arguments)

    def _train_loop(self) -> None:
        if isinstance(data := self._train_data_spec, LoaderData):
            data.is_bit_exact = self._is_exact
        if not self._is_exact:
            super()._train_loop()
            return
        check_run(self.state, self._units, self._has_microbatch_size)
        check_machines_alike(self.state)
        # Composer has seeded each rank differently, and the start of `fit` may draw.
        seed_all(make_key("fit start", self.state.rank_zero_seed))
        try:
            with one_thread(), _deterministic_kernels(self.state.device.name):
                super()._train_loop()
        finally:
            if self._first_step_of_batch is not None:
                self._first_step_of_batch.restore_buffers()
            if self._exact_step is not None:
                self._exact_step.close()
            self._exact_step, self._first_step_of_batch, data.is_bit_exact = None, None, False

    def _eval_loop(self, evaluator: Evaluator, *arguments: Any, **options: Any) -> None:
        data = evaluator.dataloader
        if not self._is_exact or not isinstance(data, LoaderData) or evaluator.auto_microbatching:
            super()._eval_loop(evaluator, *arguments, **options)
            return
        dataset = data.dataloader.dataset
        if not (isinstance(dataset, Stream) and dataset.sharded):
            data.exact_eval_size = evaluator.device_eval_microbatch_size
        try:
            with one_thread(), _deterministic_kernels(self.state.device.name):
                super()._eval_loop(evaluator, *arguments, **options)
        finally:
            data.exact_eval_size = None

    def _train_microbatch(self, use_grad_scaling: bool, current_batch_size: float, is_final_microbatch: bool) -> Losses:
        if not self._is_exact:
            return super()._train_microbatch(use_grad_scaling, current_batch_size, is_final_microbatch)
        # Composer weighs by a rank's mean share, for DDP to divide again, which rounds differently on each world size.
        global_size = max(1, round(current_batch_size * dist.get_world_size()))
        step = self._exact_step_in_hand()
        step.add(super()._train_microbatch(use_grad_scaling, global_size, is_final_microbatch))
        return self._finish_exact_step() if is_final_microbatch else {}

    def _exact_step_in_hand(self) -> ExactStep:
        """Begins a step if there is none."""
        if self._exact_step is None:
            rows = self._train_data_spec.loader.global_rows
            self._exact_step = ExactStep(self.state, rows, self._units, compares_values=not self._has_compared_values)
            self._first_step_of_batch, self._has_compared_values = self._first_step_of_batch or self._exact_step, True
        return self._exact_step

    def _finish_exact_step(self) -> Losses:
        losses, self._exact_step = self._exact_step_in_hand().finish(), None
        # For algorithms that draw once the gradients are whole: each rank's last microbatch has left its own seed.
        self._train_data_spec.seed_model("gradients")
        return losses

    def _train_batch(self, use_grad_scaling: bool) -> Losses | None:
        losses = super()._train_batch(use_grad_scaling)
        if not self._is_exact:
            return losses
        self._first_step_of_batch = None
        # They are already the global batch's. Given them, Composer would average them over the ranks, and round.
        self.state.total_loss_dict = {name: loss.item() for name, loss in losses.items()}
        self.logger.log_metrics(self.state.total_loss_dict)
        return None
