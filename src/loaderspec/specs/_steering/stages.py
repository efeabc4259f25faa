"""Comparing and joining lists of stages. A later list may have weights for more tracks than an earlier one."""

from collections.abc import Sequence
from dataclasses import replace

from loaderspec.specs._order import Course, Dealer, Stage, Start


def _in_effect(stages: Sequence[Stage], draw: int) -> int:
    return max((number for number, stage in enumerate(stages) if stage.start <= draw), default=0)


def in_use(stages: Sequence[Stage]) -> list[int]:
    """Returns the tracks that have a weight in any stage."""
    return sorted({number for stage in stages for number, weight in enumerate(stage.weights) if weight})


def agree_at(earlier: Sequence[Stage], later: Sequence[Stage], draw: int) -> bool:
    """Whether both lists deal this draw by the same shares."""
    ours, theirs = (stages[_in_effect(stages, draw)].weights for stages in (earlier, later))
    theirs, added = theirs[: len(ours)], theirs[len(ours) :]
    return not any(added) and (ours == theirs or Dealer(ours).shares() == Dealer(theirs).shares())


def agree_within(earlier: Sequence[Stage], later: Sequence[Stage], start: int, stop: int) -> bool:
    draws = {start, *(stage.start for stage in (*earlier, *later))}
    return all(agree_at(earlier, later, draw) for draw in draws if start <= draw < stop)


def joined(begun: Sequence[Stage], wanted: Sequence[Stage], drawn: int) -> tuple[Stage, ...]:
    """Returns stages that are the `begun` ones for so many draws, and the `wanted` ones from then on."""
    kept, current = [stage for stage in begun if stage.start < drawn], wanted[_in_effect(wanted, drawn)]
    goes_on = kept and current.start < drawn and agree_at(kept, wanted, drawn)
    return (
        *kept,
        *([] if goes_on else [Stage(drawn, current.weights)]),
        *(item for item in wanted if item.start > drawn),
    )


def starting_at(course: Course, start: Start) -> Course:
    """Returns the same course from a later start, without the stages that are over and the draws that were owed."""
    stages, quotas = course.stages[_in_effect(course.stages, start.drawn) :], course.quotas()
    each = zip(course.tracks, quotas.counts_at(stages[0].start), quotas.counts_at(start.drawn))
    tracks = (
        track._replace(drawn=first, owed=track.owed if track.owed and now < track.owed.stop else None)
        for track, first, now in each
    )
    return replace(course, tracks=tuple(tracks), stages=stages, start=start)
