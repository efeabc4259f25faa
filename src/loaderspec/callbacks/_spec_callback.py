"""The callback that positions Loaders, resumes them without replay and keeps filler uncounted."""

from typing import Any

from composer.core import Callback, State, Time
from composer.loggers import Logger

from loaderspec._errors import DataError
from loaderspec.callbacks._plugin import (
    Bookmark,
    InterruptHold,
    LoaderData,
    MetricGuard,
    Purpose,
    SchedulerWatch,
    Scoring,
    boxed,
    check_documents_stay_apart,
    check_ranks_agree,
    check_step_numbers,
    cut_epoch_steps,
    finite_loss,
    follow_length,
    hand_back,
    is_past_the_cut,
    keep_integrations,
    match_model_to_data,
    mend_optimizer_load,
    pass_skipped_steps,
    sam_optimizer,
    save_optimizer_beneath,
    set_steps_tokens,
    take_over,
    unboxed,
    unwrapped_model,
    without_rows,
)
from loaderspec.specs import Loader
from loaderspec.specs._contract import check_learned_as_saved, seed_all
from loaderspec.specs._order import make_key
from loaderspec.specs._runtime import PREDATES_LOSS_CHECK, Cursor, Position, cursor_of, predates_loss_check


class SpecCallback(Callback):
    """Serves every `to_dataspec` loader of a Trainer. `loaderspec.Trainer` adds one itself.

    Args:
        strict_resume: Refuse a checkpoint that was saved on other data.
    """

    def __init__(self, strict_resume: bool = True) -> None:
        self._strict = strict_resume
        self._train: LoaderData | None = None
        self._saved: dict[str, Any] | None = None
        self._bookmark: Bookmark | None = None
        self._idle_metrics: Any = None
        self._scoring, self._guard, self._interrupts = Scoring(), MetricGuard(), InterruptHold()
        self._is_sharded = False
        self._sam: Any = None
        self._sam_steps: int | None = None
        self._schedulers: SchedulerWatch
        # A callback stops a run by shortening its `max_duration`.
        self._planned_duration: Time | None = None
        self.was_stopped = False
        # What `loaderspec.Trainer` keeps in checkpoints about the run.
        self.notes: dict[str, Any] = {}
        # Kernels may treat a batch of one row otherwise than a batch of several.
        self._rows_probed: set[int] = set()
        self.predates_loss_check = False

    @property
    def _cursor(self) -> Cursor | None:
        """The training Loader's."""
        return None if self._train is None else cursor_of(self._train.dataloader)

    @property
    def _before_unfinished_step(self) -> Position | None:
        """During a step, or after an interrupt in one, the cursor is a batch ahead of the clock."""
        if self._train is None or self._bookmark is None:
            return None
        is_unfinished = self._bookmark.is_unfinished(cursor_of(self._train.dataloader), self._train.state)
        return self._bookmark.position if is_unfinished else None

    @property
    def is_stopped(self) -> bool:
        """Whether a callback has ended the training that is under way."""
        state = None if self._train is None else self._train.state
        return (
            state is not None
            and self._planned_duration is not None
            and state.max_duration is not self._planned_duration
        )

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"train": self._saved}
        if self._saved is None and self._cursor is not None:
            state["train"] = self._cursor.state_dict(self._before_unfinished_step)
        if self._sam is not None:
            state["sam_steps"] = self._sam.global_step
        state |= {"stopped": True} if self.is_stopped else {}
        state |= {"notes": dict(self.notes)} if self.notes else {}
        state |= {PREDATES_LOSS_CHECK: True} if self.predates_loss_check else {}
        return boxed(state) if self._is_sharded else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Kept until `fit`, which may bring another loader.
        state = unboxed(state)
        self._saved, self._sam_steps = state.get("train"), state.get("sam_steps")
        self.was_stopped, self.notes = "stopped" in state, dict(state.get("notes", {}))
        self.predates_loss_check = predates_loss_check(state)

    def init(self, state: State, logger: Logger) -> None:
        if sum(isinstance(callback, SpecCallback) for callback in state.callbacks) > 1:
            raise DataError("Two SpecCallbacks would overwrite each other's state. One serves all loaders.")

    def before_load(self, state: State, logger: Logger) -> None:
        self._is_sharded = state.fsdp_sharded_state_dict_enabled
        mend_optimizer_load(state)
        keep_integrations(state, False)
        # Without a dataloader there is nothing to load it into, yet a sharded load would insist on it.
        _keep_dataset_state(state, state.train_dataloader is not None)

    def after_load(self, state: State, logger: Logger) -> None:
        keep_integrations(state, True)
        _keep_dataset_state(state, True)
        if not int(state.timestamp.batch) and hasattr(model := unwrapped_model(state), "begin_run"):
            model.begin_run()
        if (sam := sam_optimizer(state)) is not None:
            self._sam, sam.global_step = sam, self._sam_steps or 0
            save_optimizer_beneath(sam, state)

    def _attach(self, state: State) -> LoaderData | None:
        if not isinstance(state.dataloader, Loader):
            return None
        if (data := LoaderData.of(state.dataloader)) is None:
            raise DataError("SpecCallback needs the Loader wrapped. Pass to_dataspec(loader) to the Trainer.")
        if data.state is not state:
            match_model_to_data(state, cursor_of(data.dataloader).source.traits)
        data.state, data.guard = state, self._guard
        return data

    def fit_start(self, state: State, logger: Logger) -> None:
        self._release()
        self._train = self._attach(state)
        ours = {each.label: each.dataloader for each in state.evaluators if isinstance(each.dataloader, LoaderData)}
        # Now, so that a run is not refused only once it has trained.
        for label, data in ours.items():
            self._scoring.prepare(state, data, "eval", label)
        state.dataset_resumption.setdefault("eval", {}).update(dict.fromkeys(ours, True))
        if self._train is None:
            return
        if getattr(unwrapped_model(state), "loss_scope", None) == "batch" and not self._train.is_scoped:
            raise DataError("""The model's loss_scope is "batch", which only loaderspec.Trainer keeps. Use that.""")
        cursor, self._schedulers = cursor_of(self._train.dataloader), SchedulerWatch(state)
        self._planned_duration = state.max_duration
        _keep_dataset_state(state, False)
        state.dataset_resumption["train"] = True
        # Algorithms have just edited the dataset's transform, of which running workers hold an old copy.
        cursor.release()
        take_over(cursor, state, state.device_train_microbatch_size if self._train.is_bit_exact else None)
        follow_length(cursor, state)
        if cursor.skips.ranges:
            cursor.skips = cursor.skips._replace(epoch_steps=cut_epoch_steps(cursor, state))
        self._resume(cursor, state)
        check_ranks_agree(cursor)
        check_step_numbers(cursor, state)
        if int(state.timestamp.batch_in_epoch):
            self._pass_skipped_steps(state)

    def _pass_skipped_steps(self, state: State) -> None:
        if self._train is not None:
            told = self._train.steps_schedulers_by_batch
            steps_schedulers = self._schedulers.steps_by_batch if told is None else told
            pass_skipped_steps(cursor_of(self._train.dataloader), state, steps_schedulers)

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
            self._pass_skipped_steps(state)

    def before_dataloader(self, state: State, logger: Logger) -> None:
        if (cursor := self._cursor) is None:
            return
        # Composer would not end the pass here: it restarts its count on resume, and knows of no skipped steps.
        if state.timestamp >= state.max_duration or is_past_the_cut(cursor, state):
            cursor.end_epoch()
        self._bookmark = Bookmark.of(cursor, state)

    def after_dataloader(self, state: State, logger: Logger) -> None:
        if self._train is not None:
            self._schedulers.begin_step(state)

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self._guard.begin_batch()
        if self._train is not None and self._train.dataloader.max_bad_rows:
            logger.log_metrics({"data/bad_rows": self._train.bad_rows})

    def before_forward(self, state: State, logger: Logger) -> None:
        self._probe_once(state, self._train)

    def _probe_once(self, state: State, data: LoaderData | None) -> None:
        if data is None or not data.is_packed:
            return
        if (rows := min(2, _microbatch_size(state, data is self._train))) not in self._rows_probed:
            check_documents_stay_apart(state, rows)
            self._rows_probed.add(rows)

    def before_backward(self, state: State, logger: Logger) -> None:
        if self._train is None or (microbatch := self._train.microbatch) is None:
            return
        if not microbatch.rows or (self._train.loss_counter and not microbatch.tokens):
            state.loss = finite_loss(state.loss, state.outputs, state.model)

    def after_backward(self, state: State, logger: Logger) -> None:
        if self._train is not None and self._train.is_uncounted:
            self._guard.note_filler((state.train_metrics or {}).values())

    def after_train_batch(self, state: State, logger: Logger) -> None:
        self._guard.end_batch()
        if self._train is not None:
            self._train.seed_model("optimizer")
            self._interrupts.begin()

    def batch_end(self, state: State, logger: Logger) -> None:
        if self._train is not None:
            if self._train.trained_tokens is not None:
                set_steps_tokens(state, self._train.trained_tokens)
            self._schedulers.end_step(state)
            self._pass_skipped_steps(state)
        self._interrupts.end()

    def epoch_end(self, state: State, logger: Logger) -> None:
        if self._idle_metrics is not None:
            state.train_metrics, self._idle_metrics = self._idle_metrics, None

    def fit_end(self, state: State, logger: Logger) -> None:
        self._release()
        if self._train is not None:
            del state.dataset_resumption["train"]

    def eval_start(self, state: State, logger: Logger) -> None:
        self._begin_scoring(state, "eval")

    def _begin_scoring(self, state: State, purpose: Purpose) -> None:
        data = self._attach(state)
        if data is not None and state.train_dataloader is None and self._saved is not None and self._strict:
            check_learned_as_saved(data.dataloader.dataset, self._saved["fingerprint"], state.dataloader_label)
        self._scoring.begin(state, data, purpose)

    def eval_batch_start(self, state: State, logger: Logger) -> None:
        label = state.dataloader_label
        if self._scoring.data and any(item.label == label and item.auto_microbatching for item in state.evaluators):
            self._guard.begin_batch(metrics_to_retry=state.eval_metrics[label].values())

    def eval_before_forward(self, state: State, logger: Logger) -> None:
        self._probe_once(state, self._scoring.data)

    def eval_after_forward(self, state: State, logger: Logger) -> None:
        if self._scoring.data is not None and self._scoring.data.is_uncounted:
            self._guard.note_filler(state.eval_metrics.get(state.dataloader_label, {}).values())

    def eval_batch_end(self, state: State, logger: Logger) -> None:
        self._guard.end_batch()

    def eval_end(self, state: State, logger: Logger) -> None:
        self._end_scoring()

    def predict_start(self, state: State, logger: Logger) -> None:
        self._begin_scoring(state, "predict")

    def predict_before_forward(self, state: State, logger: Logger) -> None:
        self._probe_once(state, self._scoring.data)

    def predict_after_forward(self, state: State, logger: Logger) -> None:
        if self._scoring.data is not None and self._scoring.data.is_uncounted:
            lists = self._scoring.data.row_lists
            state.batch, state.outputs = without_rows(state.batch, lists), without_rows(state.outputs, lists)

    def predict_end(self, state: State, logger: Logger) -> None:
        self._end_scoring()

    def _end_scoring(self) -> None:
        self._scoring.end()
        # Workers stay for the next evaluation only while training goes on.
        if self._cursor is None or self._cursor.driver is None:
            self._release()

    def _release(self) -> None:
        """Also after an interrupt, which leaves a step or an evaluation half done."""
        self._scoring.end()
        self._scoring.release()
        if (cursor := self._cursor) is not None:
            if (position := self._before_unfinished_step) is not None:
                cursor.go_to(position)
            hand_back(cursor)
        self._bookmark = None
        self._interrupts.end()

    def close(self, state: State, logger: Logger) -> None:
        self._release()


def _keep_dataset_state(state: State, keep: bool) -> None:
    """Never for a Loader: Composer would call its dataset's state_dict with arguments that only Streaming's takes."""
    names = [name for name in state.serialized_attributes if name != "dataset_state"]
    is_kept = keep and not isinstance(state.train_dataloader, Loader)
    state.serialized_attributes = [*names, "dataset_state"] if is_kept else names


def _microbatch_size(state: State, is_training: bool) -> int:
    evaluated = (item.device_eval_microbatch_size for item in state.evaluators if item.label == state.dataloader_label)
    return (state.device_train_microbatch_size if is_training else next(evaluated, None)) or 2
