"""Keeping Composer's clock in step with a Loader that leaves steps out."""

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


def pass_skipped_steps(cursor: Cursor, state: State) -> None:
    """Move the clock past steps that the Loader leaves out, so that later batches keep their step numbers."""
    steps = None if state.dataloader_len is None else int(state.dataloader_len)
    while cursor.skips.ranges and (now := state.timestamp) < state.max_duration:
        if not cursor.skips.has(int(now.epoch), int(now.batch_in_epoch), steps):
            return
        state.timestamp = now.copy(batch=now.batch + 1, batch_in_epoch=now.batch_in_epoch + 1)
