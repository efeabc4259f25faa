"""Stages that start at one of Composer's times, such as "0.9dur", and the draws at which those fall."""

import math
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from loaderspec._errors import DataError, check_count
from loaderspec.specs._order import Numbering, Stage

_TIME = re.compile(r"\s*(\d[\d_]*\.?\d*(?:e[-+]?\d\d?)?|\.\d+)\s*(sp|ba|ep|tok|dur)\s*", re.IGNORECASE)
_DrawAt = Callable[[int, int], int | None]
_UNITS = "5000sp, 200ba, 3ep, 2e9tok or 0.9dur"


class Estimate(NamedTuple):
    """For a command that trains nothing: the steps that had the clock's tokens, and the tokens in each later one."""

    steps: int
    tokens_per_step: float
    skipped: tuple[range, ...]

    def step_after(self, tokens: int) -> int:
        """Returns the first step before which so many more tokens have been counted."""
        step, reached = self.steps + math.ceil(tokens / self.tokens_per_step), self.steps
        for skipped in sorted(self.skipped, key=lambda steps: steps.start):
            if skipped.start < step and skipped.stop > reached:
                step, reached = step + skipped.stop - max(reached, skipped.start), skipped.stop
        return step


class Clock(NamedTuple):
    """What only a trainer knows: its `max_duration`, and the tokens that it had counted when it last told."""

    duration: str | None = None
    tokens: int | None = None
    estimate: Estimate | None = None


# For a check or a timing of the first steps, in which no stage with a time has begun.
AT_THE_START = Clock("1e9ba", 0)


def _parsed(time: str) -> tuple[Fraction, str] | None:
    found = _TIME.fullmatch(time)
    return None if found is None else (Fraction(found[1].replace("_", "")), found[2].lower())


def checked_start(start: Any, earlier: Sequence[Stage]) -> int | str:
    """Returns a stage's start as a number of rows or as a time, if it is later than those before it in its unit."""
    if isinstance(start, str):
        if (time := _parsed(start)) is None:
            raise DataError(
                f"A stage cannot start at {start!r}. Give a number of rows, or a time such as {_UNITS}. Seconds and "
                "iterations would not be the same in every run."
            )
        value, unit = time
        if not (0 < value <= 1 if unit == "dur" else value.denominator == 1 and value > 0):
            raise DataError(f"A stage cannot start at {start}. Give a whole number above 0, or in dur up to 1.")
        if unit != "sp":
            before = [_parsed(stage.start) for stage in earlier if isinstance(stage.start, str)]
            if any(other and other[1] == unit and other[0] >= value for other in before):
                raise DataError(f"The stage at {start} comes after a later one. List the stages in their order.")
            return start.strip()
        start = int(value)
    least = max((stage.start + 1 for stage in earlier if isinstance(stage.start, int)), default=0)
    return check_count("A stage's start", start, least=least)


def is_timed(schedule: Sequence[Stage]) -> bool:
    return any(isinstance(stage.start, str) for stage in schedule)


def _in_own_unit(time: str, clock: Clock) -> tuple[Fraction, str] | None:
    """Returns a time in any unit but dur, or None if that takes a trainer and there is none."""
    value, unit = _parsed(time) or (Fraction(0), "")
    if unit == "dur" and (duration := _parsed(clock.duration or "")) is not None:
        value, unit = value * duration[0], duration[1]
    return None if unit == "dur" or (unit == "tok" and clock.tokens is None) else (value, unit)


def unknown_time(schedule: Sequence[Stage], clock: Clock) -> str | None:
    """Returns the first start that this clock cannot place, if any."""
    times = (stage.start for stage in schedule if isinstance(stage.start, str))
    return next((time for time in times if _in_own_unit(time, clock) is None), None)


def next_tokens(schedule: Sequence[Stage], clock: Clock) -> int | None:
    """Returns the count of tokens at which the next stage that goes by tokens starts, if any is left."""
    times = (_in_own_unit(stage.start, clock) for stage in schedule if isinstance(stage.start, str))
    counts = (int(time[0]) for time in times if time is not None and time[1] == "tok")
    return min((count for count in counts if count > (clock.tokens or 0)), default=None)


def placed(
    schedule: Sequence[Stage], clock: Clock, numbering: Numbering, draw_at: _DrawAt, buffer: int = 1
) -> list[Stage]:
    """Returns the stages with a draw for each start. The last whose time has come holds, whatever its unit.

    One that has begun by tokens starts at 0, and one that has not is left out: the trainer tells when it does.

    Args:
        draw_at: Gives the first draw of an epoch's step, 0 if that is long past, or None if it never comes.
        buffer: The rows that a stream has read ahead at a time. A stage by tokens can only begin after those.
    """
    stages: list[Stage] = []
    for stage in reversed(schedule):
        start = (
            _draw_of(stage.start, clock, numbering, draw_at, buffer) if isinstance(stage.start, str) else stage.start
        )
        if start is not None and (not stages or start < stages[-1].start):
            stages.append(Stage(start, stage.weights))
    return stages[::-1]


def draws_in_run(clock: Clock, numbering: Numbering, draw_at: _DrawAt) -> int | None:
    """Returns how many draws a run has made by its end, or None if the clock does not tell."""
    return _draw_of("1dur", clock, numbering, draw_at)


def _draw_of(time: str, clock: Clock, numbering: Numbering, draw_at: _DrawAt, buffer: int = 1) -> int | None:
    # A share of a run is rounded down, as it is for Composer's schedulers.
    match _in_own_unit(time, clock):
        case value, "sp":
            return math.floor(value)
        case value, "tok" if clock.estimate and math.floor(value) > (clock.tokens or 0):
            step = clock.estimate.step_after(math.floor(value) - (clock.tokens or 0))
            draw = _draw_of(f"{step}ba", clock, numbering, draw_at)
            return draw and draw + -draw % buffer
        case value, "tok":
            return 0 if math.floor(value) <= (clock.tokens or 0) else None
        case value, "ba":
            return 0 if value < numbering.mark.step else draw_at(*numbering.place_of(math.floor(value)))
        case value, "ep":
            return draw_at(math.floor(value), math.floor(value % 1 * (numbering.length or 0)))
    return None
