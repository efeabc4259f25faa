"""The callback that positions Loaders, resumes them without replay and keeps filler uncounted."""

from typing import Any

from composer.core import Callback, State
from composer.loggers import Logger

from loaderspec._errors import DataError
from loaderspec.callbacks._plugin import (
    LoaderData,
    MetricGuard,
    Scoring,
    check_bad_rows,
    check_ranks_agree,
    check_step_numbers,
    cut_epoch_steps,
    finite_loss,
    hand_back,
    is_past_the_cut,
    pass_skipped_steps,
    take_over,
    without_rows,
)
from loaderspec.specs import Loader
from loaderspec.specs._contract import seed_all
from loaderspec.specs._order import make_key
from loaderspec.specs._runtime import Cursor, cursor_of


class SpecCallback(Callback):
    """Serves every `to_dataspec` loader of a Trainer. `loaderspec.Trainer` adds one itself.

    Args:
        strict_resume: Refuse a checkpoint that was saved on other data.
    """

    def __init__(self, strict_resume: bool = True) -> None:
        self._strict = strict_resume
        self._train: LoaderData | None = None
        self._saved: dict[str, Any] | None = None
        self._idle_metrics: Any = None
        self._scoring, self._guard = Scoring(), MetricGuard()

    @property
    def _cursor(self) -> Cursor | None:
        """The training Loader's."""
        return None if self._train is None else cursor_of(self._train.dataloader)

    def state_dict(self) -> dict[str, Any]:
        if self._saved is None and self._cursor is not None:
            return {"train": self._cursor.state_dict()}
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
        if (data := LoaderData.of(state.dataloader)) is None:
            raise DataError("SpecCallback needs the Loader wrapped. Pass to_dataspec(loader) to the Trainer.")
        data.state, data.guard = state, self._guard
        return data

    def fit_start(self, state: State, logger: Logger) -> None:
        self._release()
        self._train = self._attach(state)
        ours = [evaluator.label for evaluator in state.evaluators if isinstance(evaluator.dataloader, LoaderData)]
        state.dataset_resumption.setdefault("eval", {}).update(dict.fromkeys(ours, True))
        if (cursor := self._cursor) is None:
            return
        self.before_load(state, logger)
        state.dataset_resumption["train"] = True
        # Algorithms have just edited the dataset's transform, of which running workers hold an old copy.
        cursor.release()
        take_over(cursor, state)
        if cursor.skips.ranges:
            cursor.skips = cursor.skips._replace(epoch_steps=cut_epoch_steps(cursor, state))
        self._resume(cursor, state)
        check_ranks_agree(cursor)
        check_step_numbers(cursor, state)
        if int(state.timestamp.batch_in_epoch):
            pass_skipped_steps(cursor, state)

    def _resume(self, cursor: Cursor, state: State) -> None:
        if self._saved is not None and int(state.timestamp.batch):
            cursor.load_state_dict(self._saved, self._strict)
        self._saved, step = None, int(state.timestamp.batch_in_epoch)
        cursor.resume_at(int(state.timestamp.epoch), step)
        if is_past_the_cut(cursor, state):
            cursor.end_epoch()
        if step and cursor.next_start.done:
            # Only the epoch's end is left, where Composer would compute metrics that have had no update.
            self._idle_metrics, state.train_metrics = state.train_metrics, {}

    def epoch_start(self, state: State, logger: Logger) -> None:
        if (cursor := self._cursor) is not None:
            cursor.seek(int(state.timestamp.epoch), 0)
            seed_all(make_key("epoch start", state.rank_zero_seed, int(state.timestamp.epoch)))
            pass_skipped_steps(cursor, state)

    def before_dataloader(self, state: State, logger: Logger) -> None:
        """End the pass where Composer would not: it restarts its count on resume, and knows of no skipped steps."""
        cursor = self._cursor
        if cursor is not None and (state.timestamp >= state.max_duration or is_past_the_cut(cursor, state)):
            cursor.end_epoch()

    def after_dataloader(self, state: State, logger: Logger) -> None:
        if (cursor := self._cursor) is not None and cursor.max_bad_rows:
            logger.log_metrics({"data/bad_rows": check_bad_rows(cursor, state)})

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self._guard.begin_batch()

    def before_backward(self, state: State, logger: Logger) -> None:
        if self._train is None or (microbatch := self._train.microbatch) is None:
            return
        if not microbatch.rows or (self._train.token_counter and not microbatch.tokens):
            state.loss = finite_loss(state.loss, state.outputs, state.model)

    def after_backward(self, state: State, logger: Logger) -> None:
        if self._train is not None and self._train.is_on_filler:
            self._guard.note_filler((state.train_metrics or {}).values())

    def after_train_batch(self, state: State, logger: Logger) -> None:
        self._guard.end_batch()
        if self._train is not None:
            self._train.seed_model("optimizer")

    def batch_end(self, state: State, logger: Logger) -> None:
        if (cursor := self._cursor) is not None:
            pass_skipped_steps(cursor, state)

    def epoch_end(self, state: State, logger: Logger) -> None:
        if self._idle_metrics is not None:
            state.train_metrics, self._idle_metrics = self._idle_metrics, None

    def fit_end(self, state: State, logger: Logger) -> None:
        self._release()
        if self._train is not None:
            del state.dataset_resumption["train"]

    def eval_start(self, state: State, logger: Logger) -> None:
        self._scoring.begin(state, self._attach(state), "eval")

    def eval_batch_start(self, state: State, logger: Logger) -> None:
        label = state.dataloader_label
        if self._scoring.data and any(item.label == label and item.auto_microbatching for item in state.evaluators):
            self._guard.begin_batch(metrics_to_retry=state.eval_metrics[label].values())

    def eval_after_forward(self, state: State, logger: Logger) -> None:
        if self._scoring.data is not None and self._scoring.data.is_on_filler:
            self._guard.note_filler(state.eval_metrics.get(state.dataloader_label, {}).values())

    def eval_batch_end(self, state: State, logger: Logger) -> None:
        self._guard.end_batch()

    def eval_end(self, state: State, logger: Logger) -> None:
        self._end_scoring()

    def predict_start(self, state: State, logger: Logger) -> None:
        self._scoring.begin(state, self._attach(state), "predict")

    def predict_after_forward(self, state: State, logger: Logger) -> None:
        if self._scoring.data is not None and not self._scoring.data.loader.real_rows:
            state.batch, state.outputs = without_rows(state.batch), without_rows(state.outputs)

    def predict_end(self, state: State, logger: Logger) -> None:
        self._end_scoring()

    def _end_scoring(self) -> None:
        self._scoring.end()
        # Workers stay for the next evaluation only while training goes on.
        if self._cursor is None or self._cursor.driver is None:
            self._release()

    def _release(self) -> None:
        self._scoring.release()
        if self._cursor is not None:
            hand_back(self._cursor)

    def close(self, state: State, logger: Logger) -> None:
        self._release()
