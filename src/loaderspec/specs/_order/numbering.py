"""Numbering a run's steps across epochs, also once its batch size or its epochs' length has changed."""

from typing import NamedTuple

from loaderspec.specs._order.base import Order


class Mark(NamedTuple):
    """Says that the batch which begins `rows` into `epoch` is step `step` of the run, and `step_in_epoch` of that."""

    step: int = 0
    epoch: int = 0
    step_in_epoch: int = 0
    rows: int = 0


class Numbering(NamedTuple):
    """Counts steps on from a `mark`. Those before it have no numbers.

    Attributes:
        order: What cuts epochs into batches.
        length: The steps in an epoch, which a trainer may cut short. None for a stream without a length.
    """

    order: Order
    mark: Mark
    length: int | None

    def step_in_epoch(self, epoch: int, rows: int) -> int:
        """Returns which step of its epoch begins at a position."""
        mark = self.mark
        if epoch == mark.epoch and rows >= mark.rows:
            return mark.step_in_epoch + self.order.step_at(epoch, rows, mark.rows)
        return self.order.step_at(epoch, rows)

    def start_of(self, epoch: int, step: int) -> int:
        """Returns how many rows of its epoch come before a step."""
        mark = self.mark
        if epoch == mark.epoch and step >= mark.step_in_epoch:
            return self.order.start_of(epoch, step - mark.step_in_epoch, mark.rows)
        return self.order.start_of(epoch, step)

    def steps_in(self, epoch: int) -> int | None:
        mark = self.mark
        if self.length is None or epoch != mark.epoch or not mark.rows:
            return self.length
        steps = mark.step_in_epoch + self.order.steps_left(epoch, mark.rows)
        return max(mark.step_in_epoch, min(steps, self.length)) if self.length < self.order.steps else steps

    def number(self, epoch: int, step: int) -> int | None:
        """Returns the number in the run of an epoch's step, or None if that is not known or there is no such step."""
        mark, steps, first_steps = self.mark, self.steps_in(epoch), self.steps_in(self.mark.epoch)
        if (epoch, step) < (mark.epoch, mark.step_in_epoch) or (steps is not None and step >= steps):
            return None
        if epoch == mark.epoch:
            return mark.step - mark.step_in_epoch + step
        if first_steps is None or self.length is None:
            return None
        return mark.step - mark.step_in_epoch + first_steps + (epoch - mark.epoch - 1) * self.length + step

    def mark_at(self, epoch: int, rows: int, is_done: bool) -> Mark | None:
        """Returns the mark of the next step from a position, or None if its number is not known."""
        step, steps = (0, None) if is_done else (self.step_in_epoch(epoch, rows), self.steps_in(epoch))
        if is_done or (steps is not None and step >= steps):
            epoch, step, rows = epoch + 1, 0, 0
        return None if (number := self.number(epoch, step)) is None else Mark(number, epoch, step, rows)

    def place_of(self, number: int) -> tuple[int, int]:
        """Returns the epoch and the step in it that have this number, which is not before the mark."""
        mark, first_steps = self.mark, self.steps_in(self.mark.epoch)
        step = number - mark.step + mark.step_in_epoch
        if first_steps is None or self.length is None or step < first_steps:
            return mark.epoch, step
        later, step = divmod(step - first_steps, self.length)
        return mark.epoch + 1 + later, step
