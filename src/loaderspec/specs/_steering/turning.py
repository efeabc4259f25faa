"""Working out how a saved run goes on under today's sources, weights and batch size."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from loaderspec._errors import listing
from loaderspec.specs._order import Course, Order, Stage, Start, Track
from loaderspec.specs._steering.planning import Planner, StreamPlanner
from loaderspec.specs._steering.saved import Saved
from loaderspec.specs._steering.sources import Matcher, Source
from loaderspec.specs._steering.stages import agree_at, agree_within, in_use, joined, starting_at
from loaderspec.specs._steering.waiting import order_as_saved, with_what_is_owed

_NAMES_LISTED = 4
_WEIGHT_OF_0 = "(to drop a source exactly, give it a weight of 0 until a later resume)"


@dataclass
class Turn:
    """How a run goes on.

    Attributes:
        news: What has changed among the sources, and costs no row.
        doubts: What has changed, and may lose or repeat rows.
        is_edited: A source goes on from its place in other data.
        is_reweighted: The weights in effect are no longer the saved ones.
        is_resorted: Rows that were waiting in a sort by length are now batched by another rule.
        ends_epoch: No batch is left in the epoch under way.
    """

    course: Course
    news: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    is_edited: bool = False
    is_reweighted: bool = False
    is_resorted: bool = False
    ends_epoch: bool = False


def turn(
    saved: Saved,
    at: tuple[int, int],
    sources: Sequence[Source],
    planner: Planner | StreamPlanner,
    ignored: Collection[str],
    keeps_stages: bool,
) -> Turn:
    """Returns how a run goes on from an epoch and a position in it.

    Args:
        ignored: The names of facts whose change does not count.
        keeps_stages: Nothing has changed that would move the saved stages which have yet to begin.
    """
    drawn = at[1] + (0 if saved.epochs is None else saved.epochs.drawn_before(at[0]))
    found = Turn(saved.course)
    _find_tracks(found, sources, Matcher(saved.course.tracks, saved.course.quotas().counts_at(drawn), ignored), planner)
    if isinstance(planner, StreamPlanner):
        _turn_stream(found, planner, *at, keeps_stages and at[0] == saved.course.start.epoch)
    else:
        _turn_indexed(found, saved, planner, Start(*at, drawn), keeps_stages)
    return found


# The sources.


def _find_tracks(found: Turn, sources: Sequence[Source], matcher: Matcher, planner: Planner | StreamPlanner) -> None:
    """Gives the course's tracks today's places, and one more track for each new source, and notes what has changed."""
    before, numbers = found.course.tracks, matcher.numbers(sources)
    tracks, new = [track._replace(place=None) for track in before], []
    for place, (source, number) in enumerate(zip(sources, numbers)):
        if number is None:
            tracks.append(Track(source.name, place))
            new.append(source)
        else:
            tracks[number] = before[number]._replace(name=source.name, place=place)
            _note_differences(found, matcher, number, source, planner.order_name(tracks[number]))
    gone = {track.name: at for at, track in enumerate(before) if track.place is not None and at not in numbers}
    for source in [source for source in new if source.name in gone]:
        differences = ", ".join(map(str, matcher.changes(gone.pop(source.name), source)))
        found.doubts.append(f"in {_called(source.name)}, {differences}, so it starts again from its first pass")
        new = [other for other in new if other is not source]
    kept = [(before[number], source) for source, number in zip(sources, numbers) if number is not None]
    renamed = [f"{_called(old.name)} is now {_called(now.name)}" for old, now in kept if old.name != now.name]
    back = [source.name for track, source in kept if track.place is None]
    places = [track.place for track, _ in kept if track.place is not None]
    lists = {"added": [source.name for source in new], "back": back, "dropped": list(gone)}
    found.news += renamed[:_NAMES_LISTED] + [_said_of(names, what) for what, names in lists.items() if names]
    found.news += ["the sources are reordered"] * (places != sorted(places))
    found.course = replace(found.course, tracks=tuple(tracks))


def _note_differences(found: Turn, matcher: Matcher, number: int, source: Source, order: str) -> None:
    in_rows = list(map(str, matcher.changes(number, source, of_rows_alone=True)))
    if (then := found.course.tracks[number].known_by.get("order")) and then != order:
        in_rows.append(f"the order was {then!r} and is now {order!r}")
    found.is_edited |= bool(in_rows)
    notes = found.doubts if in_rows else found.news
    notes += [f"in {_called(source.name)}, {each}" for each in in_rows or matcher.changes(number, source)]


def _called(name: str | None) -> str:
    return "the only dataset" if name is None else f"source {name}"


def _said_of(names: Sequence[str | None], what: str) -> str:
    return (
        f"{_called(names[0])} is {what}" if len(names) == 1 else f"sources {listing(names, _NAMES_LISTED)} are {what}"
    )


def _gone(course: Course) -> list[str | None]:
    """Names the tracks that are absent, although one of the course's stages draws from them."""
    return [course.tracks[number].name for number in in_use(course.stages) if course.tracks[number].place is None]


# A dataset that can be indexed.


def _turn_indexed(found: Turn, saved: Saved, planner: Planner, start: Start, keeps_stages: bool) -> None:
    is_within_a_sort = start.rows > 0 and start != saved.course.start and (saved.bucket or saved.max_tokens is not None)
    sorted_order = _sorted_order(found, saved, planner) if is_within_a_sort else None
    found.is_resorted = sorted_order is not None and not _is_cut_alike(saved, planner)
    if _goes_straight_on(found, saved, planner, start, sorted_order, keeps_stages):
        return
    course = found.course
    if sorted_order is None:
        # A stage that is under way goes on, so that a new batch size alone leaves the rows in their sequence.
        course = starting_at(course, start)
    else:
        course = Course(with_what_is_owed(saved, course.tracks, sorted_order, start), (), start, course.history)
    if start.rows and not planner.has_a_batch_from(start.rows):
        course, found.ends_epoch = replace(course, start=Start(start.epoch + 1, 0, start.drawn)), True
        planner = replace(planner, mark=planner.mark._replace(epoch=start.epoch + 1, step_in_epoch=0, rows=0))
    wanted = planner.stages_on(course)
    found.is_reweighted = _is_reweighted(saved.course.stages, wanted, start.drawn)
    found.course = starting_at(replace(course, stages=joined(course.stages, wanted, start.drawn)), course.start)


def _is_reweighted(saved: Sequence[Stage], wanted: Sequence[Stage], drawn: int) -> bool:
    """Whether other weights are in effect. A stage that starts at this very draw had not begun."""
    return not (agree_at(saved, wanted, drawn) or (drawn > saved[0].start and agree_at(saved, wanted, drawn - 1)))


def _sorted_order(found: Turn, saved: Saved, planner: Planner) -> Order | None:
    """Returns the saved run's order, to find the rows that were waiting in it, or else notes why it cannot."""
    if found.doubts:
        return None
    if not (gone := _gone(found.course)) and (order := order_as_saved(saved, found.course.tracks, planner)):
        return order
    cause = f"{_said_of(gone, 'gone')} {_WEIGHT_OF_0}" if gone else "their lengths are no longer known"
    found.doubts.append(f"the rows that were waiting to be sorted by length cannot be found, since {cause}")
    return None


def _is_cut_alike(saved: Saved, planner: Planner) -> bool:
    """Whether draws are cut into batches and epochs by the same rule as they were."""
    request, plan = planner.request, planner.plan
    is_bucketed = plan.bucket and request.shuffle and plan.max_tokens is None
    if (is_bucketed, plan.max_tokens, request.drop_last) != (saved.bucket, saved.max_tokens, saved.drop_last):
        return False
    return saved.batch_size in (None, request.batch_size) or not (is_bucketed or plan.max_tokens or request.drop_last)


def _goes_straight_on(
    found: Turn, saved: Saved, planner: Planner, start: Start, sorted_order: Order | None, keeps_stages: bool
) -> bool:
    """Keeps the saved course, with today's later stages, if that leaves alone every draw that has been made."""
    course, is_as_long = found.course, saved.epochs is not None and saved.epochs.size == planner.epoch_size
    if saved.is_bare or found.doubts or _gone(course) or not (is_as_long and _is_cut_alike(saved, planner)):
        return False
    if not (keeps_stages and saved.batch_size == planner.request.batch_size):
        wanted = planner.stages_on(course)
        settled = start.drawn if sorted_order is None else sorted_order.drawn_by(start.epoch, start.rows)
        if _is_reweighted(course.stages, wanted, start.drawn) or not agree_within(
            course.stages, wanted, start.drawn, settled
        ):
            return False
        course = replace(course, stages=joined(course.stages, wanted, settled))
    order = planner.order(course)
    if order.unsorted.epochs != saved.epochs or (sorted_order is not None and order.steps != sorted_order.steps):
        return False
    found.course = course
    return True


# A mixture with a stream.


def _turn_stream(found: Turn, planner: StreamPlanner, epoch: int, position: int, keeps_stages: bool) -> None:
    """Changes the weights after the shuffle buffer in hand, since a resume fills that again."""
    course, quotas = replace(found.course, start=Start(epoch)), found.course.quotas()
    filled_from, settled = position - position % planner.buffer, position + -position % planner.buffer
    in_hand = zip(course.tracks, quotas.counts_at(filled_from), quotas.counts_at(settled))
    if gone := [track.name for track, first, last in in_hand if track.place is None and first < last]:
        settled = filled_from
        found.doubts.append(
            f"the shuffle buffer in hand is filled otherwise, since {_said_of(gone, 'gone')} {_WEIGHT_OF_0}"
        )
    wanted = course.stages if keeps_stages and not found.news + found.doubts else planner.stages_on(course)
    found.is_reweighted = settled > 0 and _is_reweighted(course.stages, wanted, settled)
    stages = joined(course.stages, wanted, settled)
    cuts = *(cut for cut in course.cuts if cut < settled), *(cut for cut in planner.cuts_among(stages) if cut > settled)
    found.course = replace(course, stages=stages, cuts=cuts)
