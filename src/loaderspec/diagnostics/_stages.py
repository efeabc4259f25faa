"""A mixture's stages as a run will meet them, and how often each source will repeat."""

from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np

from loaderspec.specs import Loader
from loaderspec.specs._batch import is_dense, named_fields
from loaderspec.specs._order import Course, MixedOrder
from loaderspec.specs._runtime import IndexedSource, Source, cursor_of
from loaderspec.specs._steering import Estimate, draws_in_run, next_tokens

_STEPS_SAMPLED = 16


def estimate_tokens(loader: Loader, steps_done: int) -> None:
    """Has a Loader that trains nothing place times in tokens by the tokens of a few steps."""
    cursor = cursor_of(loader)
    source, clock = cursor.source, cursor.clock
    is_needed = str(clock.duration).endswith("tok") or (source.planner and next_tokens(source.planner.schedule, clock))
    if not is_needed or source.names is None:
        return
    with closing(source.batches(cursor.whole_epoch())) as batches:
        counts = [_tokens_in(batch, source) for _, batch in islice(batches, _STEPS_SAMPLED)]
    if any(counts):
        cursor.change(clock=clock._replace(estimate=Estimate(steps_done, float(np.mean(counts)), cursor.skips.ranges)))


def _tokens_in(batch: Any, source: Source) -> int:
    if source.traits.count_tokens is not None:
        return source.traits.count_tokens(batch)
    return ids.numel() if is_dense(ids := named_fields(batch).get("input_ids")) else 0


def stages_of(loader: Loader) -> dict[str, Any]:
    """Returns a mixture's `stages` from the one under way on, its `sources`, and how its run has been `steered`."""
    cursor = cursor_of(loader)
    source, names = cursor.source, cursor.source.names
    if names is None or (course := source.course_in(cursor.next_start.epoch)) is None:
        return {}
    stages = [
        {
            "step": _step_with(source, course, stage.start),
            "row": int(stage.start),
            "shares": _by_name(course, stage.weights),
        }
        for stage in course.stages
    ]
    total = draws_in_run(cursor.clock, source.numbering, lambda epoch, step: _draws_before(source, epoch, step))
    drawn = (
        [None] * len(course.tracks) if total is None else course.quotas().counts_at(max(total, course.stages[0].start))
    )
    order = source.order.unsorted if isinstance(source, IndexedSource) else None
    sizes = {number: each.size for number, each in order.sources.items()} if isinstance(order, MixedOrder) else {}
    sources = {
        track.name: {"rows": size, "drawn": count, "passes": count and size and round(count / size, 4)}
        for number, (track, count) in enumerate(zip(course.tracks, drawn))
        if track.place is not None
        for size in [sizes.get(number)]
    }
    steered = [{"step": step, "change": change} for step, change in course.history]
    found: dict[str, Any] = {"stages": stages, "sources": {name: sources[name] for name in names}, "steered": steered}
    found["counts_rows_left_out"] = bool(cursor.skips.ranges) or source.numbering.length != source.steps
    return found | {"tokens_per_step": cursor.clock.estimate and cursor.clock.estimate.tokens_per_step}


def _by_name(course: Course, weights: tuple[float, ...]) -> dict[Any, float]:
    named = ((track, weight) for track, weight in zip(course.tracks, weights) if track.place is not None or weight)
    return {track.name: round(weight / sum(weights), 6) for track, weight in named}


def _draws_before(source: Source, epoch: int, step: int) -> int:
    rows = source.numbering.start_of(epoch, step)
    return rows if source.epochs is None else source.epochs.drawn_before(epoch) + rows


def _step_with(source: Source, course: Course, draw: int) -> int | None:
    """Returns the step that makes a draw, or None if that is before the steps that have numbers."""
    epoch, rows = course.start.epoch, draw
    if (epochs := source.epochs) is not None:
        if draw < epochs.start.drawn:
            return None
        if draw >= (second := epochs.drawn_before(epoch + 1)):
            epoch += 1 + (draw - second) // epochs.size
        rows = draw - epochs.drawn_before(epoch)
    return source.numbering.number(epoch, source.numbering.step_in_epoch(epoch, rows + 1) - 1)
