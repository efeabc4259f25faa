"""The callback that positions Loaders, resumes them without replay and keeps filler uncounted."""

from collections.abc import Iterable
from typing import Any

from composer.core import Callback, State
from composer.loggers import Logger

from loaderspec._errors import DataError
from loaderspec.callbacks._filler import MetricSnapshot, finite_loss, without_rows
from loaderspec.callbacks._positioning import Driver, check_bad_rows, check_ranks_agree, inherit_seed, twin_for
from loaderspec.callbacks._reduction import LoaderData
from loaderspec.specs import Loader
from loaderspec.specs._contract.seeding import restore_generators, save_generators, seed_all
from loaderspec.specs._order.base import Mode
from loaderspec.specs._order.hashing import make_key


class SpecCallback(Callback):
    """Serves every `to_dataspec` loader of a Trainer. `loaderspec.Trainer` adds one itself.

    Args:
        strict_resume: Refuse a checkpoint that was saved on other data.
    """

    def __init__(self, strict_resume: bool = True) -> None:
        self._strict = strict_resume
        self._train: LoaderData | None = None
        self._scoring: LoaderData | None = None
        self._saved: dict[str, Any] | None = None
        self._snapshot: MetricSnapshot | None = None
        self._batch_snapshot: MetricSnapshot | None = None
        self._idle_metrics: Any = None
        self._twins: list[Loader] = []

    def state_dict(self) -> dict[str, Any]:
        if self._saved is None and self._train is not None:
            return {"train": self._train.dataloader.state_dict()}
        return {"train": self._saved}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Kept until `fit`, which may bring another loader.
        self._saved = state.get("train")

    def init(self, state: State, logger: Logger) -> None:
        if sum(isinstance(callback, SpecCallback) for callback in state.callbacks) > 1:
            raise DataError("Two SpecCallbacks would overwrite each other's state. One serves all loaders.")

    def before_load(self, state: State, logger: Logger) -> None:
        # Composer would call a dataset's own state_dict with arguments that only Mosaic Streaming takes.
        if isinstance(state.train_dataloader, Loader) and "dataset_state" in state.serialized_attributes:
            state.serialized_attributes.remove("dataset_state")

    def _attach(self, state: State) -> LoaderData | None:
        if not isinstance(state.dataloader, Loader):
            return None
        data = getattr(state.dataloader, "_adapter", None)
        if data is None:
            raise DataError("SpecCallback needs the Loader wrapped. Pass to_dataspec(loader) to the Trainer.")
        data.state, data.on_microbatch, data.on_split = state, self._drop_filler_updates, self._undo_failed_try
        return data

    def fit_start(self, state: State, logger: Logger) -> None:
        self._release()
        self._train = self._attach(state)
        ours = [evaluator.label for evaluator in state.evaluators if isinstance(evaluator.dataloader, LoaderData)]
        state.dataset_resumption.setdefault("eval", {}).update(dict.fromkeys(ours, True))
        if self._train is None:
            return
        self.before_load(state, logger)
        state.dataset_resumption["train"] = True
        loader = self._train.dataloader
        # Algorithms have just edited the dataset's transform, of which running workers hold an old copy.
        loader._release()
        Driver(state, loader)
        inherit_seed(loader, state)
        if loader._skips.ranges:
            is_cut = self._is_subset(state, loader)
            loader._skips = loader._skips._replace(epoch_steps=int(state.dataloader_len) if is_cut else None)
        self._resume(state, loader)
        check_ranks_agree(loader)
        self._check_step_numbers(state, loader)
        if int(state.timestamp.batch_in_epoch):
            self._pass_skipped_steps(state)

    @staticmethod
    def _check_step_numbers(state: State, loader: Loader) -> None:
        if not loader._skips.ranges or loader._is_stream:
            return
        start, steps = loader._next_start(), int(state.dataloader_len)
        step = start.epoch * steps + min(steps, loader._source.order.step_at(start.epoch, start.rows))
        # The clock may already have passed steps that the Loader has yet to skip.
        between = range(step, int(state.timestamp.batch))
        if step > int(state.timestamp.batch) or not all(loader._skips.has(*divmod(at, steps), steps) for at in between):
            raise DataError(
                f"The run is at step {int(state.timestamp.batch)} but its data at step {step}, as after a change of "
                "batch size, so skip_steps would skip other batches. Resume with the earlier batch size."
            )

    def _pass_skipped_steps(self, state: State) -> None:
        """Move the clock past steps that the Loader leaves out, so that later batches keep their step numbers."""
        if self._train is None or not (skips := self._train.dataloader._skips).ranges:
            return
        steps = None if state.dataloader_len is None else int(state.dataloader_len)
        while (now := state.timestamp) < state.max_duration and skips.has(
            int(now.epoch), int(now.batch_in_epoch), steps
        ):
            state.timestamp = now.copy(batch=now.batch + 1, batch_in_epoch=now.batch_in_epoch + 1)

    def batch_end(self, state: State, logger: Logger) -> None:
        self._pass_skipped_steps(state)

    def _resume(self, state: State, loader: Loader) -> None:
        epoch, step = int(state.timestamp.epoch), int(state.timestamp.batch_in_epoch)
        if self._saved is not None and int(state.timestamp.batch):
            loader.load_state_dict(self._saved, strict=self._strict)
        self._saved = None
        known = loader._pending or loader._position
        if step and known.epoch == epoch and known.rows:
            loader._go_to(known, exact=True)
        else:
            loader.seek(epoch, step if loader._is_stream else min(step, len(loader)))
        # Composer restarts its count of a subset's steps on resume.
        if state.dataloader_len is not None and step >= int(state.dataloader_len) and self._is_subset(state, loader):
            loader._go_to(loader._next_start()._replace(done=True), exact=True)
        if step and loader._next_start().done:
            # Only the epoch's end is left, where Composer would compute metrics that have had no update.
            self._idle_metrics, state.train_metrics = state.train_metrics, {}

    @staticmethod
    def _is_subset(state: State, loader: Loader) -> bool:
        try:
            return state.dataloader_len is not None and int(state.dataloader_len) < len(loader)
        except TypeError:
            return True

    def epoch_start(self, state: State, logger: Logger) -> None:
        if self._train is not None:
            self._train.dataloader.seek(int(state.timestamp.epoch), 0)
            seed_all(make_key("epoch start", state.rank_zero_seed, int(state.timestamp.epoch)))
            self._pass_skipped_steps(state)

    def before_dataloader(self, state: State, logger: Logger) -> None:
        """End the pass where Composer would not: it restarts its count on resume, and knows of no skipped steps."""
        if self._train is None:
            return
        loader, now = self._train.dataloader, state.timestamp
        if now >= state.max_duration or (self._is_subset(state, loader) and now.batch_in_epoch >= state.dataloader_len):
            if (running := loader._running()) is not None:
                running.close()
            else:
                loader._go_to(loader._next_start()._replace(done=True), exact=True)

    def after_dataloader(self, state: State, logger: Logger) -> None:
        if self._train is not None and self._train.dataloader.max_bad_rows:
            logger.log_metrics({"data/bad_rows": check_bad_rows(state, self._train.dataloader)})

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self._snapshot = None

    def before_backward(self, state: State, logger: Logger) -> None:
        if self._train is None or (microbatch := self._train.microbatch) is None:
            return
        if not microbatch.rows or (self._train.token_counter and not microbatch.tokens):
            state.loss = finite_loss(state.loss, state.outputs, state.model)

    def after_backward(self, state: State, logger: Logger) -> None:
        self._note_filler(self._train, (state.train_metrics or {}).values())

    def after_train_batch(self, state: State, logger: Logger) -> None:
        self._drop_filler_updates()
        if self._train is not None:
            self._train.seed_model("optimizer")

    def epoch_end(self, state: State, logger: Logger) -> None:
        if self._idle_metrics is not None:
            state.train_metrics, self._idle_metrics = self._idle_metrics, None

    def fit_end(self, state: State, logger: Logger) -> None:
        self._release()
        if self._train is not None:
            del state.dataset_resumption["train"]

    def _note_filler(self, data: LoaderData | None, metrics: Iterable[Any]) -> None:
        if data is not None and data.microbatch is not None and not data.microbatch.rows:
            self._snapshot = MetricSnapshot(metrics)

    def _drop_filler_updates(self) -> None:
        if self._snapshot is not None:
            self._snapshot.restore()
            self._snapshot = None

    def _undo_failed_try(self) -> None:
        """After running out of memory, Composer evaluates a batch again from its first microbatch."""
        if self._batch_snapshot is not None:
            self._snapshot = None
            self._batch_snapshot.restore()

    def _begin_scoring(self, state: State, mode: Mode) -> None:
        self._generators = save_generators(device=True)
        data = self._scoring = self._attach(state)
        if data is None:
            return
        is_new = mode not in data.twins
        if is_new:
            data.twins[mode] = twin_for(data.dataloader, mode)
        twin = data.loader = data.twins[mode]
        data.mode = mode
        if twin._driver is None:
            Driver(state, twin)
            self._twins.append(twin)
        inherit_seed(twin, state)
        twin.seek(0, 0)
        if is_new:
            check_ranks_agree(twin)
        steps = state.dataloader_len if self._is_subset(state, data.dataloader) else None
        state.set_dataloader(twin, state.dataloader_label, -1 if steps is None else steps)

    def _end_scoring(self) -> None:
        restore_generators(self._generators)
        if (data := self._scoring) is not None:
            if running := data.loader._live():
                running.close()
            data.loader, data.mode, data.microbatch, self._scoring = data.dataloader, "train", None, None
        # Workers stay for the next evaluation only while training goes on.
        if self._train is None or self._train.dataloader._driver is None:
            self._release()

    def eval_start(self, state: State, logger: Logger) -> None:
        self._begin_scoring(state, "eval")

    def eval_batch_start(self, state: State, logger: Logger) -> None:
        label = state.dataloader_label
        if self._scoring and any(item.label == label and item.auto_microbatching for item in state.evaluators):
            self._batch_snapshot = MetricSnapshot(state.eval_metrics[label].values())

    def eval_after_forward(self, state: State, logger: Logger) -> None:
        self._note_filler(self._scoring, state.eval_metrics.get(state.dataloader_label, {}).values())

    def eval_batch_end(self, state: State, logger: Logger) -> None:
        self._drop_filler_updates()
        self._batch_snapshot = None

    def eval_end(self, state: State, logger: Logger) -> None:
        self._end_scoring()

    def predict_start(self, state: State, logger: Logger) -> None:
        self._begin_scoring(state, "predict")

    def predict_after_forward(self, state: State, logger: Logger) -> None:
        if self._scoring is not None and not self._scoring.loader.real_rows:
            state.batch, state.outputs = without_rows(state.batch), without_rows(state.outputs)

    def predict_end(self, state: State, logger: Logger) -> None:
        self._end_scoring()

    def _release(self) -> None:
        loaders, self._twins = self._twins + ([self._train.dataloader] if self._train else []), []
        for loader in loaders:
            if loader._driver is not None:
                loader._driver.release()

    def close(self, state: State, logger: Logger) -> None:
        self._release()
