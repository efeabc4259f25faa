"""Running a Trainer's steps and evaluations under `bit_exact`."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from composer.core import Evaluator, State

from loaderspec._composer import Losses
from loaderspec.callbacks import SpecCallback
from loaderspec.callbacks._plugin import LoaderData
from loaderspec.specs._contract import Stream, digest, digest_in_turn, seed_all
from loaderspec.specs._order import make_key
from loaderspec.trainer._exact.refusals import check_arguments, check_run
from loaderspec.trainer._exact.step import ExactStep
from loaderspec.trainer._sharding import Unit, whole_state_dict


@contextmanager
def one_thread() -> Iterator[None]:
    """Runs torch on one thread. Threads cut up a CPU's sums, and every machine and world size can give a rank one."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _deterministic_kernels(device: str) -> Iterator[None]:
    """Turns on deterministic kernels for the block alone: they are slower, and some operations have none."""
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


@contextmanager
def building_exactly(arguments: Mapping[str, Any]) -> Iterator[None]:
    """Surrounds the making of a Trainer with these arguments."""
    check_arguments(arguments)
    # cuBLAS reads this variable when it starts.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with one_thread():
        yield


@contextmanager
def evaluating_exactly(state: State, evaluator: Evaluator) -> Iterator[None]:
    """Surrounds an evaluation, whose ranks then take whole microbatches if the data allows that."""
    if not isinstance(evaluator.dataloader, LoaderData) or evaluator.auto_microbatching:
        yield
        return
    dataset, facts = evaluator.dataloader.dataloader.dataset, SpecCallback.of(state).facts
    size = None if isinstance(dataset, Stream) and dataset.sharded else evaluator.device_eval_microbatch_size
    with patch.object(facts, "exact_eval_size", size), one_thread(), _deterministic_kernels(state.device.name):
        yield


class BitExact:
    """Begins and finishes the `ExactStep`s of a Trainer that was made with these `arguments`."""

    def __init__(self, state: State, units: list[Unit], arguments: Mapping[str, Any]) -> None:
        self._state, self._units = state, units
        self._step: ExactStep | None = None
        # An optimizer with a closure takes several steps on one batch, and an interrupt goes back to before the first.
        self._first_step_of_batch: ExactStep | None = None
        self._has_compared_values = self._has_microbatch_size = False
        self.take_arguments(arguments)
        if state.is_model_ddp:
            # DDP has given all ranks the first one's weights, and would now only keep a copy of the gradients.
            state.model = state.model.module

    def take_arguments(self, arguments: Mapping[str, Any]) -> None:
        """Checks the arguments of the Trainer or of its `fit`, either of which may give the microbatch size."""
        self._has_microbatch_size |= arguments.get("device_train_microbatch_size") is not None
        check_arguments(arguments)

    @contextmanager
    def training(self, data: LoaderData) -> Iterator[None]:
        self._data = data
        check_run(self._state, self._units, self._has_microbatch_size)
        # Composer has seeded each rank differently, and the start of `fit` may draw.
        seed_all(make_key("fit start", self._state.rank_zero_seed))
        try:
            with one_thread(), _deterministic_kernels(self._state.device.name):
                yield
        finally:
            if self._first_step_of_batch is not None:
                self._first_step_of_batch.restore_buffers()
            if self._step is not None:
                self._step.close()
            self._step = self._first_step_of_batch = None

    def current_step(self) -> ExactStep:
        """Returns the step that is under way, and begins one if there is none."""
        if self._step is None:
            rows = self._data.loader.global_rows
            self._step = ExactStep(self._state, rows, self._units, compares_values=not self._has_compared_values)
            self._first_step_of_batch, self._has_compared_values = self._first_step_of_batch or self._step, True
        return self._step

    def finish_step(self) -> Losses:
        losses, self._step = self.current_step().finish(), None
        # Some algorithms draw once the gradients are whole, and each rank's last microbatch has left its own seed.
        self._data.seed_model("gradients")
        return losses

    def end_batch(self) -> None:
        self._first_step_of_batch = None


def weights_hash(state: State) -> str:
    """Returns a short hash of the parameters and buffers, however they are sharded. All ranks call it together."""
    if state.fsdp_enabled:
        return digest_in_turn(whole_state_dict(state.model))
    return digest((state.model.module if state.is_model_ddp else state.model).state_dict())
