"""What a mixture tells the Loader, so that a run can be steered source by source."""

from collections.abc import Sequence
from typing import Any

from loaderspec.specs._contract.fingerprint import Schedule
from loaderspec.specs._contract.stream import Stream
from loaderspec.specs._order import Course


class Mixture:
    """A dataset that draws from named sources by weight. `datasets` are those of their specs."""

    names: Sequence[str]
    stages: Schedule

    @property
    def datasets(self) -> list[Any]:
        raise NotImplementedError


class StreamMixture(Mixture, Stream):
    """A mixture with a stream among its sources. `order_names` says how each of them is read."""

    order_names: Sequence[str]

    def follow(self, course: Course) -> None:
        """Sets the tracks and stages of its next pass."""
        raise NotImplementedError

    def bookmark_from_alone(self, bookmark: dict[str, Any]) -> dict[str, Any]:
        """Turns the saved place of a bare stream into that of a mixture whose first track is that stream."""
        raise NotImplementedError

    def passes(self, course: Course, drawn: Sequence[int], bookmark: dict[str, Any] | None) -> dict[int, float]:
        """Returns each source's passes by its place, given each track's rows. A stream's take its state."""
        raise NotImplementedError
