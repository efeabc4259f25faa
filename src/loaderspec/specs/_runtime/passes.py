"""One pass over an epoch: finishing each batch for the caller, with one batch of lookahead for `peek`."""

import atexit
import os
import weakref
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Literal

import torch

from loaderspec._errors import DataError, warn
from loaderspec._threads import ordered_map
from loaderspec.specs._batch import Batch, count_rows, slice_rows
from loaderspec.specs._contract import Step, UnreadableRowError
from loaderspec.specs._runtime.device import Preparer, pin, prepare_ahead
from loaderspec.specs._runtime.source import Batches, Position, Source
from loaderspec.specs._runtime.threads import with_own_background

Ending = Literal["stop", "another pass"]


class Pass:
    """The batches from `start` to its epoch's end. With `roll_over`, a start at the end gives the next epoch's."""

    def __init__(self, source: Source, start: Position, roll_over: bool, device: torch.device | None) -> None:
        self.source, self.start = source, start
        self.ended_by: Ending | None = None
        self._batches = with_own_background(_finished(source, start, roll_over, device))
        self._peeked: tuple[Step, Batch] | None = None
        _passes.add(self)

    def peek(self) -> tuple[Step, Batch] | None:
        if self._peeked is None:
            self._peeked = next(self._batches, None)
        return self._peeked

    def take(self) -> tuple[Step, Batch] | None:
        item, self._peeked = self.peek(), None
        return item

    def close(self, reason: Ending = "stop") -> None:
        self.ended_by, self._peeked = reason, None
        self._batches.close()


_passes: weakref.WeakSet[Pass] = weakref.WeakSet()
os.register_at_fork(after_in_child=_passes.clear)


@atexit.register
def _close_all() -> None:
    """Closes the open passes. The garbage collector would do so only after the modules that they need have gone."""
    for each in list(_passes):
        # A daemon thread may be in the middle of it.
        with suppress(ValueError):
            each.close()


def _finished(source: Source, start: Position, roll_over: bool, device: torch.device | None) -> Batches:
    prepare, settings = Preparer(device, source.spec.prefetch_fn), source.settings
    with ExitStack() as stack:
        batches = stack.enter_context(closing(_on_host(source, start, roll_over)))
        if settings.pin_memory and settings.prefetch_factor:
            pinned = ordered_map(_pinned, batches, threads=1, ahead=1, set_up=partial(torch.set_num_threads, 1))
            batches = stack.enter_context(closing(pinned))
        elif settings.pin_memory:
            batches = (_pinned(item) for item in batches)
        if device is not None and device.type == "cuda":
            yield from prepare_ahead(batches, device, prepare)
        else:
            for step, batch in batches:
                yield step, prepare(step, batch)


def _pinned(item: tuple[Step, Batch]) -> tuple[Step, Batch]:
    step, batch = item
    return step, pin(batch)


def _on_host(source: Source, start: Position, roll_over: bool) -> Batches:
    settings, step = source.settings, None
    if not start.done:
        with closing(source.batches(start)) as batches:
            for step, batch in batches:
                if settings.has_checksums:
                    step.checksums = source.checksums_of(step, batch)
                if step.count == 0 and not settings.filler_rows:
                    batch = _emptied(batch)
                yield step, batch
    if step is None and start.rows and roll_over:
        yield from _on_host(source, Position(start.epoch + 1, 0), False)


def _emptied(batch: Batch) -> Batch:
    try:
        return slice_rows(batch, 0, 0, count_rows(batch))
    except DataError as error:
        raise DataError(
            "This rank has no rows in the short last batch, and a batch of this type cannot be cut to zero rows. "
            "Pass filler=True to the Loader, or set drop_last=True."
        ) from error


def report_bad_rows(step: Step, seen: dict[int, str], limit: int) -> None:
    """Warns of each replaced row, and raises once an epoch has had more than `limit`."""
    for index, fault in step.bad_rows.items():
        seen[index] = fault
        if len(seen) > limit:
            raise UnreadableRowError(
                f"{fault} That makes {len(seen)} unreadable rows in epoch {step.epoch}, and max_bad_rows is {limit}. "
                "Mend the cause, or raise the limit."
            )
        warn(f"{fault} Another row takes its place.")
