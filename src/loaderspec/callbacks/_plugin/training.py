"""Keeping a training Loader and Composer's clock in step, through resumes, skipped steps and interrupts."""

import signal
import threading
import warnings
from functools import partial
from typing import Any

from composer.core import Callback, State
from composer.loggers import Logger

from loaderspec._composer import lift_length
from loaderspec._errors import DataError
from loaderspec.callbacks._plugin.filler import finite_loss
from loaderspec.callbacks._plugin.ranks import TrainerFacts, check_ranks_agree, cut_epoch_steps, hand_back, take_over
from loaderspec.callbacks._plugin.reduction import LoaderData
from loaderspec.specs._contract import Step, seed_all
from loaderspec.specs._order import make_key
from loaderspec.specs._runtime import Position, cursor_of
from loaderspec.specs._steering import Clock, next_tokens


class Training(Callback):
    """One `fit` on a Loader, whose events `SpecCallback` passes on. It holds the Loader's cursor until `release`."""

    def __init__(self, data: LoaderData, state: State, facts: TrainerFacts) -> None:
        self.data, self._state, self._facts = data, state, facts
        self.cursor = cursor = cursor_of(data.dataloader)
        # A callback stops a run by replacing its `max_duration`.
        self._planned_duration = state.max_duration
        # The clock, and the cursor's step and position, before the latest batch was asked for.
        self._bookmark: tuple[int, Step | None, Position] | None = None
        self._idle_metrics: Any = None
        self._interrupts = _InterruptHold()
        # Composer's own Trainer does not tell whether it steps schedulers at every batch, so they are watched. Until
        # a step has been seen its default is assumed: its own schedulers go by the batch, and torch's by the epoch.
        functions = [getattr(scheduler, "lr_lambdas", [None])[0] for scheduler in state.schedulers]
        self._schedulers_moved = all(getattr(f, "__module__", "") == "composer.optim.scheduler" for f in functions)
        self._scheduler_counts: list[int] = []
        # Algorithms have just edited the dataset's transform, of which running workers hold an old copy.
        cursor.release()
        take_over(
            cursor, state, state.device_train_microbatch_size if facts.is_bit_exact else None, facts.has_checksums
        )
        cursor.cut = cut_epoch_steps(cursor, state)
        self._sets_length = not cursor.is_stream and cursor.cut is None
        if cursor.driver is not None and self._sets_length:
            # A pass that is steered on its way may have more steps than it began with.
            cursor.driver = cursor.driver._replace(before_pass=partial(lift_length, state))
        # The count of tokens at which the next stage of a mixture starts, if one does.
        self._tokens_due: int | None = None
        self._tell_time()

    def _tell_time(self) -> None:
        cursor, state = self.cursor, self._state
        cursor.set_clock(Clock(state.max_duration and str(state.max_duration), int(state.timestamp.token)))
        planner = cursor.source.planner
        self._tokens_due = None if planner is None else next_tokens(planner.schedule, cursor.clock)

    @property
    def is_stopped(self) -> bool:
        return self._planned_duration is not None and self._state.max_duration is not self._planned_duration

    @property
    def before_unfinished_step(self) -> Position | None:
        """The position before a batch that has been handed out but not trained on, or None if there is none."""
        if self._bookmark is None:
            return None
        clock, step, position = self._bookmark
        return position if self.cursor.step is not step and int(self._state.timestamp.batch) == clock else None

    @property
    def _is_past_the_cut(self) -> bool:
        """Whether an epoch that Composer cuts short is over. Composer restarts its own count on resume."""
        return self.cursor.cut is not None and int(self._state.timestamp.batch_in_epoch) >= self.cursor.cut

    def resume(self) -> None:
        """Puts the cursor where the clock is."""
        cursor, state = self.cursor, self._state
        step = int(state.timestamp.batch_in_epoch)
        cursor.resume_at(int(state.timestamp.batch), int(state.timestamp.epoch), step)
        self._take_length()
        if self._is_past_the_cut:
            cursor.end_epoch()
        if step and cursor.next_start.done:
            # Only the epoch's end is left, where Composer would compute metrics that have had no update.
            self._idle_metrics, state.train_metrics = state.train_metrics, {}
        check_ranks_agree(cursor)
        if step:
            self._pass_skipped_steps()

    def epoch_start(self, state: State, logger: Logger) -> None:
        epoch = int(state.timestamp.epoch)
        self.cursor.seek(epoch, 0)
        self.cursor.count_from(int(state.timestamp.batch), 0)
        seed_all(make_key("epoch start", state.rank_zero_seed, epoch))
        self._pass_skipped_steps()

    def _take_length(self) -> None:
        """Gives Composer an epoch's length. It asks only once, and a dataset may have grown or been steered since."""
        if self._sets_length:
            self._state.dataloader_len = -1

    def before_dataloader(self, state: State, logger: Logger) -> None:
        self._take_length()
        # Composer would not end the pass here: it restarts its count on resume, and knows of no skipped steps.
        if state.timestamp >= state.max_duration or self._is_past_the_cut:
            self.cursor.end_epoch()
        self._bookmark = int(state.timestamp.batch), self.cursor.step, self.cursor.position

    def after_dataloader(self, state: State, logger: Logger) -> None:
        self._scheduler_counts = self._count_scheduler_steps()

    def before_train_batch(self, state: State, logger: Logger) -> None:
        if self.data.dataloader.max_bad_rows:
            logger.log_metrics({"data/bad_rows": self.data.bad_rows})

    def before_backward(self, state: State, logger: Logger) -> None:
        microbatch = self.data.microbatch
        if microbatch is not None and (not microbatch.rows or (self.data.loss_counter and not microbatch.tokens)):
            state.loss = finite_loss(state.loss, state.outputs, state.model)

    def after_backward(self, state: State, logger: Logger) -> None:
        if self.data.is_uncounted:
            self.data.guard.note_filler((state.train_metrics or {}).values())

    def after_train_batch(self, state: State, logger: Logger) -> None:
        self.data.seed_model("optimizer")
        self._interrupts.begin()

    def batch_end(self, state: State, logger: Logger) -> None:
        clock, tokens = state.timestamp, self.data.trained_tokens
        # Composer has counted the batch's tokens before algorithms such as SeqLengthWarmup cut it.
        if tokens is not None and (excess := int(clock.token) - int(state.previous_timestamp.token) - tokens):
            names = "token", "token_in_epoch", "token_in_iteration"
            state.timestamp = clock.copy(**{name: int(getattr(clock, name)) - excess for name in names})
        self._schedulers_moved = self._count_scheduler_steps() != self._scheduler_counts
        self._begin_any_stage()
        self._pass_skipped_steps()
        self._interrupts.end()

    def epoch_end(self, *_: object) -> None:
        if self._idle_metrics is not None:
            self._state.train_metrics, self._idle_metrics = self._idle_metrics, None

    def release(self) -> None:
        if (position := self.before_unfinished_step) is not None:
            self.cursor.go_to(position)
        hand_back(self.cursor)
        self._bookmark = None
        self.epoch_end()
        self._interrupts.end()

    def _count_scheduler_steps(self) -> list[int]:
        return [getattr(scheduler, "last_epoch", 0) for scheduler in self._state.schedulers]

    def _begin_any_stage(self) -> None:
        """Starts a mixture's next stage once the clock has counted its tokens."""
        if self._tokens_due is None:
            return
        if not (tokens := int(self._state.timestamp.token)):
            raise DataError(
                "A stage starts at a count of tokens, but this data has none to count. Give the start in batches or "
                "rows, or give the datasets a count_tokens(batch) method."
            )
        if tokens >= self._tokens_due:
            self._tell_time()

    def _pass_skipped_steps(self) -> None:
        """Moves the clock and the schedulers past steps that the Loader leaves out, so that later ones do not shift."""
        state, skips, told = self._state, self.cursor.skips, self._facts.steps_schedulers_by_batch
        steps_schedulers = self._schedulers_moved if told is None else told
        while skips.ranges and (now := state.timestamp) < state.max_duration:
            if not skips.has(self.cursor.source.numbering, int(now.epoch), int(now.batch_in_epoch)):
                return
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                for scheduler in state.schedulers if steps_schedulers else ():
                    scheduler.step()
            state.timestamp = now.copy(batch=now.batch + 1, batch_in_epoch=now.batch_in_epoch + 1)


class _InterruptHold:
    """Holds back Ctrl-C between the optimizer's update and the clock's, or the batch would be trained on twice."""

    def __init__(self) -> None:
        self._handler: Any = None
        self._is_pending = False

    def begin(self) -> None:
        is_ours_to_set = threading.current_thread() is threading.main_thread() and self._handler is None
        if is_ours_to_set and callable(signal.getsignal(signal.SIGINT)):
            self._handler = signal.signal(signal.SIGINT, self._note)

    def end(self) -> None:
        """Lets through an interrupt that was held."""
        if self._handler is None or threading.current_thread() is not threading.main_thread():
            return
        signal.signal(signal.SIGINT, self._handler)
        is_pending, self._handler, self._is_pending = self._is_pending, None, False
        if is_pending:
            signal.raise_signal(signal.SIGINT)

    def _note(self, *_: object) -> None:
        if self._is_pending:
            # A second Ctrl-C goes through at once, since the step may never end.
            self.end()
        else:
            self._is_pending = True
