"""Keeping Composer's clock in step with a Loader that leaves steps out."""

import warnings

from composer.core import State

from loaderspec._errors import DataError
from loaderspec.specs._runtime import Cursor, IndexedSource


def check_step_numbers(cursor: Cursor, state: State) -> None:
    source, skips = cursor.source, cursor.skips
    if not skips.ranges or not isinstance(source, IndexedSource):
        return
    start, steps, now = cursor.next_start, int(state.dataloader_len), int(state.timestamp.batch)
    step = start.epoch * steps + min(steps, source.order.step_at(start.epoch, start.rows))
    # The clock may already have passed steps that the Loader has yet to skip.
    if step > now or not all(skips.has(*divmod(between, steps), steps) for between in range(step, now)):
        raise DataError(
            f"The run is at step {now} but its data at step {step}, as after a change of batch size, so skip_steps "
            "would skip other batches. Resume with the earlier batch size."
        )


def pass_skipped_steps(cursor: Cursor, state: State, steps_schedulers: bool) -> None:
    """Move the clock and the schedulers past steps that the Loader leaves out, so that later ones are as they were."""
    steps = None if state.dataloader_len is None else int(state.dataloader_len)
    while cursor.skips.ranges and (now := state.timestamp) < state.max_duration:
        if not cursor.skips.has(int(now.epoch), int(now.batch_in_epoch), steps):
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for scheduler in state.schedulers if steps_schedulers else ():
                scheduler.step()
        state.timestamp = now.copy(batch=now.batch + 1, batch_in_epoch=now.batch_in_epoch + 1)


class SchedulerWatch:
    """Finds out whether a Trainer steps its schedulers at every batch, which Composer's own tells no callback."""

    def __init__(self, state: State) -> None:
        # Until a step has been seen, Composer's default: its own schedulers go by the batch, and torch's by the epoch.
        functions = [getattr(scheduler, "lr_lambdas", [None])[0] for scheduler in state.schedulers]
        self.steps_by_batch = all(getattr(item, "__module__", "") == "composer.optim.scheduler" for item in functions)
        self._before: list[int] = []

    def begin_step(self, state: State) -> None:
        self._before = _counts(state)

    def end_step(self, state: State) -> None:
        self.steps_by_batch = _counts(state) != self._before


def _counts(state: State) -> list[int]:
    return [getattr(scheduler, "last_epoch", 0) for scheduler in state.schedulers]
