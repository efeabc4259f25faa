"""Gathering each step's figures, which travel in the sum that the ranks exchange anyway."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import torch
from composer.core import State
from composer.loggers import Logger
from composer.utils import dist, format_name_with_dist

from loaderspec._errors import warn
from loaderspec._journal import EXCLUDED, JOURNAL, JournalWriter, Step
from loaderspec._storage import Folder
from loaderspec.callbacks import SpecCallback
from loaderspec.callbacks._plugin import LoaderData, ranks_per_batch
from loaderspec.specs._order import Course
from loaderspec.specs._runtime import cursor_of
from loaderspec.trainer._checkpoints import CheckpointSaver
from loaderspec.trainer._recording.modules import ModuleChecksums
from loaderspec.trainer._recording.sources import figures_by_source, rows_and_tokens
from loaderspec.trainer._recording.starts import device_name, facts_of_start, settings_of
from loaderspec.trainer._recording.tally import LossTally
from loaderspec.trainer._sharding import Unit


class StepSeen(NamedTuple):
    """A step as a replay has seen it. `losses` are by slot in the global batch, or else `why_not` says why."""

    step: Step
    modules: list[str]
    losses: list[float | None] | None
    why_not: str | None


class Recorder:
    """Keeps a run's journal if it saves checkpoints, and logs each source's figures if its data is a mixture.

    Attributes:
        settings, facts, files: What a YAML run adds to each start in the journal. The files are texts, by name.
        watched: The number of a step whose rows' losses are wanted, and what to call with them.
    """

    def __init__(
        self, state: State, logger: Logger, model: Any, scope: str | None, saver: CheckpointSaver | None
    ) -> None:
        self._state, self._logger, self._model, self._scope, self._saver = state, logger, model, scope, saver
        self.settings: dict[str, Any] = {}
        self.facts: dict[str, Any] = {}
        self.files: dict[str, str] = {}
        self.watched: tuple[int, Callable[[StepSeen], None]] | None = None
        self._writer: JournalWriter | None = None
        self._course: Course | None = None
        # Evaluation exchanges its counts in the same way, and has nothing to record.
        self._is_in_a_step = False

    @property
    def _run(self) -> Folder | None:
        folder = None if self._saver is None else self._saver.journal_folder
        return None if folder is None else Folder(format_name_with_dist(folder, self._state.run_name))

    @contextmanager
    def training(self, data: Any, units: Sequence[Unit] | None, given: Mapping[str, Any]) -> Iterator[None]:
        """Surrounds one `fit`. `units` are FSDP's, or None without `bit_exact`."""
        state, callback = self._state, SpecCallback.of(self._state)
        self._data = data if isinstance(data, LoaderData) else None
        callback.facts.has_checksums = has_checksums = self._run is not None or self.watched is not None
        self._modules = ModuleChecksums(state, units) if units is not None and has_checksums else None
        self._first_step, self._given = int(state.timestamp.batch), given
        self._has_begun = self._has_warned = False
        self._devices = dist.all_gather_object(device_name(state)) if self._run is not None else []
        self._tally: LossTally | None = None
        if self._saver is not None:
            self._saver.before_save = self._note_checkpoint
        try:
            yield
        finally:
            callback.listener, self._is_in_a_step = None, False
            if self._saver is not None:
                self._saver.before_save = None
            writer, self._writer = self._writer, None
            if writer is not None:
                writer.flush(int(state.timestamp.batch))

    # The journal.

    def _begin_journal(self, run: Folder) -> None:
        """Adds this start. That waits for the first step, since `fit` may yet refuse the run."""
        state, callback, files = self._state, SpecCallback.of(self._state), dict(self.files)
        facts = facts_of_start(state, run, settings_of(state, {**self._given, **self.settings}), self._devices)
        facts["data_parallel_ranks"] = dist.get_world_size() // ranks_per_batch(state)
        facts |= {
            "loader": _loader_state(callback),
            "modules": self._modules.names if self._modules else [],
            **self.facts,
        }
        if self._data is not None and (excluded := cursor_of(self._data.loader).excluded):
            files[EXCLUDED] = json.dumps(excluded.as_given())
        self._writer = JournalWriter(run.folder(JOURNAL), {"first_step": self._first_step, **facts}, files)

    def _note_checkpoint(self, name: str | None) -> None:
        """Has the journal reach as far as a checkpoint that is about to be saved, whatever happens afterwards."""
        if self._writer is not None:
            if name is not None:
                self._writer.note(int(self._state.timestamp.batch), checkpoint=name)
            self._writer.flush(int(self._state.timestamp.batch))

    # A step.

    def begin_step(self) -> None:
        state, data, callback = self._state, self._data, SpecCallback.of(self._state)
        course = None if data is None else cursor_of(data.loader).course
        if not self._has_begun and dist.get_global_rank() == 0 and (run := self._run) is not None:
            self._begin_journal(run)
        elif self._writer is not None and course is not self._course:
            # A stage has begun at a count of tokens, which the data alone does not tell.
            self._writer.note(int(state.timestamp.batch), loader=_loader_state(callback))
        self._has_begun, self._course, self._by_module = True, course, list[torch.Tensor]()
        self._is_in_a_step = True
        self._counts: list[float] = []
        callback.listener = None
        if data is not None:
            self._begin_tally(data, callback)

    def _begin_tally(self, data: LoaderData, callback: SpecCallback) -> None:
        source, step = cursor_of(data.loader).source, data.step
        if self.watched is not None and self.watched[0] == int(self._state.timestamp.batch):
            groups, count = step.slots, step.stop - step.start
        elif self.watched is None and source.names is not None:
            groups, count = source.sources_of(step), len(source.names)
            self._counts = rows_and_tokens(data, self._state.batch, groups, count)
        else:
            return
        callback.listener = self._tally = self._tally or LossTally(self._state, self._model, data, self._scope)
        self._tally.begin_step(groups, count)

    def note_gradients(self, are_applied: bool) -> None:
        """Takes the checksums of the gradients as they were summed, or as the optimizer is about to get them."""
        if self._modules is not None:
            self._by_module[are_applied:] = [self._modules.of_gradients()]

    def terms(self) -> tuple[list[float], list[torch.Tensor]]:
        """Returns this rank's terms once the optimizer has stepped: those on the host, and those on the device."""
        if not self._is_in_a_step:
            return [], []
        on_device = [self._modules.by_module([*self._by_module, self._modules.of_weights()])] if self._modules else []
        if SpecCallback.of(self._state).listener is not None and self._tally is not None:
            on_device.append(self._tally.terms())
        checksums = None if self._data is None or self._data.is_echo else self._data.step.checksums
        return [*(term or 0 for term in checksums or (0, 0)), *self._counts], on_device

    def end_step(self, totals: list[float]) -> None:
        """Takes the sums of all ranks' `terms`."""
        is_in_a_step, self._is_in_a_step = self._is_in_a_step, False
        if not is_in_a_step:
            return
        state, left = self._state, iter(totals)
        rows, values, *counts = islice(left, 2 + len(self._counts))
        own = (None if self._data is None else self._data.step.checksums) or (None, None)
        checksums = [None if term is None else int(total) % 2**32 for term, total in zip(own, (rows, values))]
        names = self._modules.names if self._modules else []
        modules = [int(total) % 2**32 for total in islice(left, 3 * len(names))]
        step = Step(state.total_loss_dict["loss/train/total"], checksums[0], checksums[1], modules)
        if self._writer is not None:
            self._writer.add(int(state.timestamp.batch), step)
        if SpecCallback.of(state).listener is None or self._tally is None:
            return
        losses = self._tally.means(list(left))
        if self.watched is not None:
            self.watched[1](StepSeen(step, names, losses, self._tally.why_not))
        elif self._data is not None:
            self._logger.log_metrics(figures_by_source(self._data, counts, losses))
            if self._tally.why_not is not None and not self._has_warned and dist.get_global_rank() == 0:
                self._has_warned = True
                warn(f"{type(self._model).__name__}'s loss is not logged by source, since {self._tally.why_not}.")


def _loader_state(callback: SpecCallback) -> dict[str, Any] | None:
    """Returns the Loader's state less a stream's own, which may be anything."""
    state = callback.loader_state
    return state and {key: value for key, value in state.items() if key != "stream"}


def recorder_of(trainer: Any) -> Recorder:
    return trainer._recorder  # noqa: SLF001
