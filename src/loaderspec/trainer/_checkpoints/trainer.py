"""The places where Composer's Trainer has to be changed for a run to survive."""

import datetime
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import composer
import torch
from composer.utils import dist

from loaderspec._errors import warn
from loaderspec.callbacks import SpecCallback
from loaderspec.trainer._checkpoints.finding import Autoresume
from loaderspec.trainer._checkpoints.loading import loading_any_kind
from loaderspec.trainer._checkpoints.overrides import Override, Settings
from loaderspec.trainer._checkpoints.saver import safe_saver


def overrides_of(trainer: "SurvivingTrainer") -> list[Override]:
    return trainer._overrides  # noqa: SLF001


class SurvivingTrainer(composer.Trainer):
    """The part of `loaderspec.Trainer` that saves, resumes, and goes on after an interrupt."""

    def __init__(self, **arguments: Any) -> None:
        self._saver = safe_saver(arguments)
        if self._saver is not None:
            arguments |= {"save_folder": self._saver.folder, "callbacks": [*arguments["callbacks"], self._saver]}
        self._autoresumes = bool(arguments.get("autoresume"))
        self._has_seed, self._shows_download = (
            arguments.get("seed") is not None,
            arguments.get("load_progress_bar", True),
        )
        try:
            with loading_any_kind():
                super().__init__(**arguments)
        except BaseException:
            if self._saver is not None:
                self._saver.let_go()
            raise
        self._overrides = self._settings.overrides() if self.state.load_path is not None else []
        if self._overrides and dist.get_global_rank() == 0:
            warn(
                f"Resuming from {self.state.load_path}: {'; '.join(map(str, self._overrides))}. To train these weights "
                "with the given settings, start another run with load_path and load_weights_only."
            )

    def _wrap_model_for_distributed(self, *arguments: Any) -> None:
        """The last thing that Composer does before it looks for a checkpoint."""
        super()._wrap_model_for_distributed(*arguments)
        self._settings = Settings(self.state, self._has_seed)
        if self._saver is not None and self.state.train_dataloader is not None:
            self._saver.lock_folder(self.state)
        saver = self._checkpoint_saver
        if self.state.fsdp_sharded_state_dict_enabled and self._autoresumes and saver and saver.latest_filename:
            # For sharded checkpoints Composer only follows the `latest` link, which this repairs.
            self._get_autoresume_checkpoint()

    def _get_autoresume_checkpoint(self, *_: Any, **__: Any) -> str | None:
        path = Autoresume(self._checkpoint_saver, self.state, self.logger, self._shows_download).find()
        return None if path is None else str(path)

    @property
    def _spec_callback(self) -> SpecCallback:
        return next(callback for callback in self.state.callbacks if isinstance(callback, SpecCallback))

    def _accumulate_time_across_ranks(
        self, num_samples: float, num_tokens: int, batch_time: datetime.timedelta
    ) -> tuple[int, int, datetime.timedelta]:
        """Follows every batch of training and evaluation, so news of a SIGTERM rides along at no cost."""
        termination = None if self._saver is None else self._saver.termination
        seconds = batch_time.total_seconds() if dist.get_global_rank() == 0 else 0
        counts = [num_samples, num_tokens, seconds, termination is not None and termination.is_heard]
        if dist.get_world_size() > 1:
            summed = self.state.device.tensor_to_device(torch.tensor(counts, dtype=torch.float64))
            dist.all_reduce(summed)
            counts = summed.tolist()
        if termination is not None:
            termination.is_agreed = bool(counts[3])
        return round(counts[0]), round(counts[1]), datetime.timedelta(seconds=counts[2])

    def _train_loop(self) -> None:
        with self._ready_to_go_on():
            super()._train_loop()

    def eval(self, *arguments: Any, **options: Any) -> None:
        with self._ready_to_go_on():
            super().eval(*arguments, **options)

    def predict(self, *arguments: Any, **options: Any) -> list[Any]:
        with self._ready_to_go_on():
            return super().predict(*arguments, **options)

    @contextmanager
    def _ready_to_go_on(self) -> Iterator[None]:
        """After an interrupt in an evaluation, Composer's next `fit` would train on the evaluation's data."""
        state = self.state
        loader, label, length, evaluators = (
            state.dataloader,
            state.dataloader_label,
            state.dataloader_len,
            [*state.evaluators],
        )
        try:
            yield
        except BaseException:
            state.set_dataloader(loader, label, -1 if length is None else length)
            state.evaluators = evaluators
            if self._saver is not None:
                self._saver.let_go()
            self._spec_callback.close(state, self.logger)
            raise
