"""From a spec as it is today, and a course, to an order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import mul

from loaderspec.specs._contract import StreamMixture
from loaderspec.specs._order import (
    Course,
    Mark,
    Mixed,
    Numbering,
    Order,
    OrderRequest,
    Plan,
    Stage,
    Start,
    Track,
    order_of_track,
)
from loaderspec.specs._steering.clock import Clock, is_timed, placed


def numbering_of(order: Order, mark: Mark, cut: int | None, has_length: bool = True) -> Numbering:
    """Numbers the steps of an order whose epochs a trainer may `cut` to so many steps."""
    return Numbering(order, mark, min(order.steps, cut or order.steps) if has_length else cut)


def first_tracks(names: Sequence[str | None]) -> tuple[Track, ...]:
    return tuple(Track(name, place) for place, name in enumerate(names))


def _by_track(stages: Sequence[Stage], tracks: Sequence[Track]) -> list[Stage]:
    places = [track.place for track in tracks]
    return [Stage(start, tuple(0.0 if at is None else weights[at] for at in places)) for start, weights in stages]


@dataclass(frozen=True)
class Planner:
    """Makes the orders of a dataset that can be indexed. One that is no mixture is steered as a mixture of one."""

    plan: Plan
    request: OrderRequest
    clock: Clock
    mark: Mark
    cut: int | None
    # Whether the sources of a mixture within can be told apart, as they cannot beneath a user's own wrapper.
    shows_sources: bool

    @cached_property
    def mix(self) -> Mixed:
        if self.shows_sources and isinstance(self.plan.draws, Mixed) and self.plan.draws.names is not None:
            return self.plan.draws
        return Mixed((self.plan,), (True,), (Stage(0, (1.0,)),))

    @property
    def schedule(self) -> Sequence[Stage]:
        return self.mix.schedule

    def order(self, course: Course | None) -> Order:
        """Returns the order on a course. Without one, it is that of a run which has always had this spec."""
        if self.request.each_once or (course is None and not is_timed(self.schedule)):
            return self.plan.order(self.request)
        if course is None:
            course = Course(first_tracks(self.mix.names or ()), ())
            course = replace(course, stages=tuple(self.stages_on(course)))
        plan = replace(self.plan, draws=self.mix, epoch_rows=self.plan.epoch_size)
        return plan.order(self.request._replace(course=course))

    @property
    def _row_multiple(self) -> int:
        """What a mixture's epoch is a multiple of: it draws only what it hands out."""
        return (self.request.batch_size or 1) if self.request.drop_last and self.plan.max_tokens is None else 1

    @property
    def epoch_size(self) -> int:
        return self.plan.epoch_size - self.plan.epoch_size % self._row_multiple

    def has_a_batch_from(self, position: int) -> bool:
        return position + self._row_multiple <= self.epoch_size

    def order_name(self, track: Track) -> str:
        """Names the order in which a track that is present gives its rows."""
        if track.place is None or not self.mix.parts[track.place].has_rows_to_draw:
            return ""
        return str(order_of_track(self.mix, self.request, 0, track).name)

    def stages_on(self, course: Course) -> list[Stage]:
        """Returns today's stages, for a course's tracks and at its draws. Its own stages are not looked at."""
        has_rows = [part.has_rows_to_draw for part in self.mix.parts]
        schedule = [Stage(start, tuple(map(mul, own, has_rows))) for start, own in self.schedule]
        stages = schedule = _by_track(schedule, course.tracks)
        if is_timed(schedule):
            stages = self._placed(schedule, replace(course, stages=(schedule[0],)))
            if self.plan.max_tokens:
                # Under a budget, the number of an epoch's steps depends on the stages themselves.
                stages = self._placed(schedule, replace(course, stages=tuple(stages)))
        return stages

    def _placed(self, schedule: list[Stage], course: Course) -> list[Stage]:
        order = self.order(course)
        numbering = numbering_of(order, self.mark, self.cut)

        def draw_at(epoch: int, step: int) -> int:
            if (epoch, step) < (self.mark.epoch, self.mark.step_in_epoch) or epoch < course.start.epoch:
                return 0
            return order.unsorted.drawn_by(epoch, numbering.start_of(epoch, step))

        return placed(schedule, self.clock, numbering, draw_at)


@dataclass(frozen=True)
class StreamPlanner:
    """Does for a mixture with a stream what `Planner` does. Its draws are counted anew in each epoch."""

    mixture: StreamMixture
    buffer: int
    clock: Clock
    mark: Mark
    numbering: Numbering

    @property
    def schedule(self) -> Sequence[Stage]:
        return self.mixture.stages

    def course_in(self, epoch: int, course: Course | None) -> Course:
        if course is not None and course.start.epoch == epoch:
            return course
        course = replace(course or Course(first_tracks(self.mixture.names), ()), start=Start(epoch))
        stages = tuple(self.stages_on(course))
        return replace(course, stages=stages, cuts=self.cuts_among(stages))

    def cuts_among(self, stages: Sequence[Stage]) -> tuple[int, ...]:
        """Returns the starts that are not given in rows. A buffer has always been shuffled across those that are."""
        in_rows = {stage.start for stage in self.schedule}
        return tuple(stage.start for stage in stages if stage.start not in in_rows)

    def order_name(self, track: Track) -> str:
        return "" if track.place is None else self.mixture.order_names[track.place]

    def stages_on(self, course: Course) -> list[Stage]:
        numbering = self.numbering._replace(mark=self.mark)

        def draw_at(epoch: int, step: int) -> int | None:
            if epoch == course.start.epoch and (epoch, step) >= (self.mark.epoch, self.mark.step_in_epoch):
                return numbering.start_of(epoch, step)
            return 0 if epoch <= course.start.epoch else None

        return placed(_by_track(self.schedule, course.tracks), self.clock, numbering, draw_at, self.buffer)
