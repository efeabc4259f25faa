"""Where each source of a mixture has got to, and from which point of the run on its present weights hold."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from loaderspec.specs._order.quotas import Quotas, Stage


class Owed(NamedTuple):
    """A source's `draws` that were waiting to be sorted when the run was steered. They come before draw `stop`."""

    draws: np.ndarray
    stop: int

    def in_place_of(self, draws: np.ndarray) -> np.ndarray:
        is_owed, draws = draws < self.stop, draws.copy()
        draws[is_owed] = self.draws[draws[is_owed] - self.stop]
        return draws


class Track(NamedTuple):
    """One source that a run has ever had. Its number among the run's tracks never changes, and seeds its order.

    Attributes:
        place: Its number among today's sources, or None if it has been dropped.
        drawn: How many rows it had given when the course's first stage began.
        began_alone: It was the run's only dataset, and so is seeded as that was.
        known_by: What it will be recognised by if it comes back.
    """

    name: str | None
    place: int | None
    drawn: int = 0
    owed: Owed | None = None
    began_alone: bool = False
    known_by: Mapping[str, Any] = {}

    def own_draws(self, earlier: np.ndarray) -> np.ndarray:
        """Returns the draws of its own order that it makes after so many `earlier` ones."""
        return earlier if self.owed is None else self.owed.in_place_of(earlier)


class Start(NamedTuple):
    """A position of a run, and how many draws the run had made by then."""

    epoch: int = 0
    rows: int = 0
    drawn: int = 0


class Epochs(NamedTuple):
    """How draws fall into epochs of `size` rows. The one in which they `start` ends at position `first_end`."""

    start: Start
    first_end: int
    size: int

    def drawn_before(self, epoch: int) -> int:
        """Returns what to add to a position in that epoch to get its draw."""
        first, later = self.start.drawn - self.start.rows, epoch - self.start.epoch
        return first + (self.first_end + (later - 1) * self.size if later > 0 else 0)


@dataclass(frozen=True, eq=False)
class Course:
    """All that a mixture's order needs from `start` on. It does not grow with the steps or the changes before that.

    Attributes:
        stages: Each has a weight for each track. The first is under way at the start.
        history: For each time that the run was steered, the step and a sentence.
        cuts: The draws that a stream's shuffle buffer moves no row across: where a stage with a time starts.
    """

    tracks: tuple[Track, ...]
    stages: tuple[Stage, ...]
    start: Start = Start()
    history: tuple[tuple[int | None, str], ...] = ()
    cuts: tuple[int, ...] = ()

    def quotas(self) -> Quotas:
        return Quotas(self.stages, [track.drawn for track in self.tracks])
