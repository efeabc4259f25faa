"""Comparing a saved state with today's data, and deciding how its run goes on."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from loaderspec._errors import DataError, warn
from loaderspec.specs._contract import Change, StreamMixture, as_saved, changes
from loaderspec.specs._order import Course, Mark, OrderName
from loaderspec.specs._runtime.migration import ORDER, corrections_for, is_earlier, order_kind_of, with_course
from loaderspec.specs._runtime.source import Position, Source
from loaderspec.specs._runtime.state import Identity, timing_of
from loaderspec.specs._steering import (
    Planner,
    StreamPlanner,
    Turn,
    choices_around,
    mixture_facts,
    read_course,
    turn,
    unknown_time,
)

_CHANGED = "The data has changed since this state was saved"
_LOOSELY = "strict=False (for a Trainer or a YAML, strict_resume=False)"
_OTHER_CHOICE = (
    "the operation around the mixture chooses other rows, so a split may give training rows that it held out (put it "
    "around each source instead)"
)
_LONGEST_IN_HISTORY = 200


class GoingOn(NamedTuple):
    """Where a run goes on, on which course if it needs one, and from which step's number if that is known."""

    position: Position
    course: Course | None
    mark: Mark | None


class Resume:
    """A state that was saved at `position`, beside a `source` that has today's data and no course yet."""

    def __init__(self, state: Mapping[str, Any], position: Position, source: Source, identity: Identity) -> None:
        self._state, self._position, self._source, self._identity = with_course(state), position, source, identity
        self._saved = saved = read_course(self._state)
        self._mark = Mark(*state["next_step"]) if "next_step" in state else None
        if saved.course.history and saved.epochs is not None:
            drawn = saved.epochs.drawn_before(position.epoch) + position.rows
        else:
            drawn = source.drawn_by(position)
        found = list(changes(state["fingerprint"], identity.fingerprint, drawn, keeps_shares=not saved.course.history))
        self._in_attributes = [] if found else list(identity.own_data.changes(state.get("own_data", {})))
        found += self._in_attributes
        found += [] if _has_order(state, source.name, position) else [Change(ORDER, state["order"], str(source.name))]
        self._corrections = corrections_for(state, source, found) if is_earlier(state) else []
        self._settled = {name for correction in self._corrections for name in correction.changes}
        self._found = [change for change in found if change.name not in self._settled]

    def checked(self, strict: bool) -> GoingOn:
        """Returns how the run goes on, and says what has changed. With `strict`, it refuses other data."""
        if strict and (before := self._state.get("excluded", 0)) > (now := len(self._source.settings.excluded)):
            raise DataError(
                f"exclude_rows had {before} rows when this state was saved, and now has {now}, so rows would come "
                f"back. Keep all of them in it, or take them back with {_LOOSELY}."
            )
        if (steered := self._turn()) is not None:
            self._check_turn(steered, strict)
            return self._going_on(steered)
        if self._found:
            self._doubt([*self._of_batch_size(), *map(str, self._found), *self._of_streams()], strict)
            return GoingOn(self._position._replace(stream_state=None), None, self._mark)
        if self._corrections:
            warn(f"This state's data is read otherwise. {self._news_of_release}{self._from_where}.")
        return GoingOn(self._position, None, self._mark)

    def unchecked(self) -> GoingOn:
        """Returns how a live run goes on, of which only the clock or the batch size has changed."""
        steered = self._turn()
        return GoingOn(self._position, None, self._mark) if steered is None else self._going_on(steered)

    # Steering.

    @property
    def _is_to_be_steered(self) -> bool:
        source, saved, position = self._source, self._saved, self._position
        names, is_indexed = {change.name for change in self._found}, isinstance(source.planner, Planner)
        if source.planner is None or source.settings.each_once or is_indexed != (saved.epochs is not None):
            return False
        if saved.is_bare and source.names is None:
            # Of a bare dataset's changes, only one to how it is sorted by length can be made exact.
            is_sorted = saved.bucket or saved.max_tokens is not None
            return names == {ORDER} and is_sorted and position.rows > 0 and not position.done
        if not is_indexed and ORDER in names:
            return False
        if saved.is_bare:
            return bool(names - {ORDER})
        is_as_written = not (saved.course.history or timing_of(source) or self._state["course"].get("clock"))
        return bool(names or self._of_batch_size()) or not (is_as_written and self._has_same_names)

    def _turn(self) -> Turn | None:
        if not self._is_to_be_steered:
            return None
        source, position = self._source, self._position
        assert source.planner is not None
        at = (position.epoch + 1, 0) if position.done else (position.epoch, position.rows)
        self._mark = self._mark or source.numbering.mark_at(*at, is_done=False)
        # A Loader that has no trainer yet cannot place every time, and trusts the places that were saved.
        is_unplaced = unknown_time(source.planner.schedule, source.settings.clock) is not None
        is_timed_alike = is_unplaced or self._state.get("course", {}).get("clock") == timing_of(source)
        keeps_stages = is_timed_alike and self._has_same_names and self._has_same_schedule
        planner, sources = replace(source.planner, mark=self._mark or Mark()), self._identity.sources_in(source)
        if keeps_stages and self._is_unchanged_on_its_course(planner):
            return Turn(self._saved.course)
        steered = turn(self._saved, at, sources, planner, self._settled, keeps_stages)
        fingerprints = self._state["fingerprint"], self._identity.fingerprint
        if self._are_both_mixtures and choices_around(fingerprints[0]) != choices_around(fingerprints[1]):
            steered.doubts.append(_OTHER_CHOICE)
        return steered

    def _is_unchanged_on_its_course(self, planner: Planner | StreamPlanner) -> bool:
        """Whether the data and its batching are as saved, which spares comparing source by source."""
        saved, is_same_data = self._saved, all(change.name == ORDER for change in self._found)
        is_cut_alike = (saved.batch_size, saved.drop_last) == (
            self._source.settings.batch_size,
            self._source.spec.drop_last,
        )
        if not (is_same_data and is_cut_alike and isinstance(planner, Planner)):
            return False
        # With other epochs than it was saved with, a course may make no order at all.
        is_as_long = saved.epochs is not None and saved.epochs.size == planner.epoch_size
        return is_as_long and str(planner.order(saved.course).name) == self._state["order"]

    @property
    def _are_both_mixtures(self) -> bool:
        names = [track.name for track in self._saved.course.tracks if track.place is not None]
        return None not in names and self._source.names is not None

    @property
    def _has_same_names(self) -> bool:
        present = sorted((track.place, track.name) for track in self._saved.course.tracks if track.place is not None)
        return [name for _, name in present] == ([None] if self._source.names is None else list(self._source.names))

    @property
    def _has_same_schedule(self) -> bool:
        then, now = mixture_facts(self._state["fingerprint"]), mixture_facts(self._identity.fingerprint)
        return bool(then and now) and then[-1]["weights"] == as_saved(now[-1]["weights"])

    def _news(self, steered: Turn) -> list[str]:
        """Words each change once. What only follows from a change among the sources is left out."""
        depth = len(mixture_facts(self._identity.fingerprint)) if self._are_both_mixtures else 0
        outside = [change for change in self._found if len(change.within) < depth and change not in self._in_attributes]
        if steered.news or steered.doubts:
            follows = ("rows", "lengths", "weights", "source ", "the hash of", "sources shuffled")
            outside = [change for change in outside if not change.name.startswith(follows)]
        news = [*self._of_batch_size(), *steered.news, *(str(change) for change in outside if change.name != ORDER)]
        if steered.is_resorted:
            news.append(str(Change(ORDER, self._state["order"], str(self._source.name))))
        if steered.is_reweighted and not any(change.name == "weights" for change in outside):
            news.append("another stage holds" if self._has_same_schedule else "other weights are in effect")
        return news

    def _check_turn(self, steered: Turn, strict: bool) -> None:
        news = self._news(steered)
        is_other_data = steered.is_resorted or any(change.name != ORDER for change in self._found)
        is_other_data |= steered.is_reweighted and not self._has_same_schedule
        problem = f"{_CHANGED}: {'; '.join(news or map(str, self._found))}. {self._news_of_release}"
        if steered.doubts:
            self._doubt(news + steered.doubts, strict)
        elif is_other_data and strict:
            raise DataError(
                f"{problem}If that is meant, go on with {_LOOSELY}: each source then goes on from its own place."
            )
        elif is_other_data:
            warn(f"{problem}{self._from_where}, and each source from its own place.")
        elif self._corrections:
            warn(f"This state's data is read otherwise. {self._news_of_release}{self._from_where}.")

    def _going_on(self, steered: Turn) -> GoingOn:
        position, course, mark = self._position, steered.course, self._mark
        said = "; ".join(self._news(steered) + steered.doubts)
        if said or (course.start != self._saved.course.start and self._saved.epochs is not None):
            entry = mark and mark.step, (said or "its epochs are cut otherwise")[:_LONGEST_IN_HISTORY]
            course = replace(course, history=(*course.history, entry))
        if steered.ends_epoch:
            position, mark = position._replace(done=True), mark and Mark(mark.step, position.epoch + 1)
        if steered.is_edited:
            # A stream's saved place may mean nothing in other data.
            position = position._replace(stream_state=None)
        elif self._saved.is_bare and position.stream_state is not None:
            assert isinstance(mixture := self._source.spec.dataset, StreamMixture)
            position = position._replace(stream_state=mixture.bookmark_from_alone(position.stream_state))
        return GoingOn(position, course, mark)

    # Wording.

    def _of_batch_size(self) -> list[str]:
        before, now = self._saved.batch_size, self._source.settings.batch_size
        return [] if before in (None, now) else [str(Change("the global batch size", before, now))]

    def _of_streams(self) -> list[str]:
        """Says so if a mixture has gained its first stream or lost its last, which changes how every source is read."""
        is_indexed = isinstance(self._source.planner, Planner)
        if is_indexed == (self._saved.epochs is not None) or (self._saved.is_bare and self._source.names is None):
            return []
        return [f"the run {'had a stream, and now has none' if is_indexed else 'had no stream, and now has one'}"]

    @property
    def _from_where(self) -> str:
        return f"Going on from row {self._position.rows} of epoch {self._position.epoch}"

    @property
    def _news_of_release(self) -> str:
        corrections = "; ".join(map(str, self._corrections))
        return f"It was saved by release 0.1, and now {corrections}. " if corrections else ""

    def _doubt(self, found: list[str], strict: bool) -> None:
        """Refuses changes that cannot be made exact, or warns of them."""
        problem = f"{_CHANGED}: {'; '.join(found)}. {self._news_of_release}"
        if strict:
            raise DataError(
                f"{problem}Resuming would lose or repeat rows. Restore what changed, or go on regardless with "
                f"{_LOOSELY}. New data can join exactly, as a source of its own in a mixture."
                + " A fingerprint() method of your dataset would be compared in place of its attributes."
                * bool(self._in_attributes)
            )
        warn(f"{problem}{self._from_where}: it may lose or repeat rows.")


def _has_order(state: Mapping[str, Any], name: OrderName, position: Position) -> bool:
    """Within an epoch the order must be the same. Between two, it need only be of the same kind."""
    if state["order"] == str(name):
        return True
    return order_kind_of(state, name) == name.kind and bool(name.detail) and (position.rows == 0 or position.done)
