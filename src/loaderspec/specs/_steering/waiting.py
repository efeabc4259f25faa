"""Rows that had been drawn, and were waiting in a sort by length, when a run was steered."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from loaderspec.specs._order import MixedOrder, Order, Owed, Plan, Start, Track
from loaderspec.specs._steering.planning import Planner
from loaderspec.specs._steering.saved import Saved


def order_as_saved(saved: Saved, tracks: Sequence[Track], planner: Planner) -> Order | None:
    """Makes a saved run's sorted order again from today's sources. Returns None if their lengths are not known."""
    request = planner.request._replace(batch_size=saved.batch_size, drop_last=saved.drop_last)
    if saved.is_bare:
        assert tracks[0].place is not None
        plan = _source_alone(planner, tracks[0].place)
        request = request._replace(shuffle=request.shuffle and planner.mix.shuffles[tracks[0].place])
    else:
        assert saved.epochs is not None
        plan = replace(planner.plan, draws=planner.mix, epoch_rows=saved.epochs.size)
        request = request._replace(course=replace(saved.course, tracks=tuple(tracks[: len(saved.course.tracks)])))
    return (
        None if plan.lengths is None else replace(plan, bucket=saved.bucket, max_tokens=saved.max_tokens).order(request)
    )


def _source_alone(planner: Planner, place: int) -> Plan:
    """Returns a source's plan, with the lengths that a `bucketed` around the mixture has for its rows."""
    part, lengths = planner.mix.parts[place], planner.plan.lengths
    rows = np.arange(*planner.mix.bounds[place : place + 2])
    return part if lengths is None else replace(part, lengths=lambda: lengths().take(rows))


def with_what_is_owed(saved: Saved, tracks: Sequence[Track], order: Order, at: Start) -> tuple[Track, ...]:
    """Returns the tracks at a position of the sorted `order`, each with the draws that have not been handed out."""
    unsorted, quotas = order.unsorted, replace(saved.course, tracks=tuple(tracks)).quotas()
    stop = order.drawn_by(at.epoch, at.rows)
    end = at.rows + stop - at.drawn
    if saved.max_tokens is not None:
        # A budget may leave an epoch's last batches out.
        end = order.start_of(at.epoch, order.steps_left(at.epoch, at.rows), at.rows)
    waiting = np.sort(order.rows_at(at.epoch, np.arange(at.rows, end)))
    first = max(stop - order.window_rows, at.drawn - at.rows, saved.course.start.drawn)
    found = []
    for number, (track, *span) in enumerate(zip(tracks, quotas.counts_at(first), quotas.counts_at(stop))):
        draws: np.ndarray = np.arange(*span)
        last = span[1]
        if len(draws):
            is_mixed = isinstance(unsorted, MixedOrder) and not saved.is_bare
            rows = unsorted.rows_of(number, draws) if is_mixed else unsorted.rows_across_epochs(draws)  # type: ignore[attr-defined]
            draws = draws[_last_copies(rows, waiting)]
        if track.owed is not None and last < track.owed.stop:
            draws, last = np.append(draws, np.arange(last, track.owed.stop)), track.owed.stop
        owed = Owed(track.own_draws(draws), last) if len(draws) else None
        found.append(track._replace(drawn=last - len(draws), owed=owed))
    return tuple(found)


def _last_copies(rows: np.ndarray, waiting: np.ndarray) -> np.ndarray:
    """Marks each row's last copies, as many as there are among the `waiting` rows, which are sorted."""
    by_row = rows.argsort(kind="stable")
    ordered, is_waiting = rows[by_row], np.empty(len(rows), bool)
    from_last = ordered.searchsorted(ordered, "right") - np.arange(len(rows))
    is_waiting[by_row] = from_last <= waiting.searchsorted(ordered, "right") - waiting.searchsorted(ordered)
    return is_waiting
