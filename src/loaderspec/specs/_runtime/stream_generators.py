"""The generators that a stream owns, which are seeded once a pass and then run on from row to row."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from loaderspec.specs._contract import Owned, restore_states


class StreamGenerators:
    """A stream is read in order, so seeding it once is as repeatable as seeding each row.

    It is also safer. A stream may draw once for many rows, as when it shuffles its files, and a resume at another row
    must repeat that draw.
    """

    def __init__(self, owner: Any) -> None:
        # Those that it held before the pass, and those that it holds now.
        self._first = self._now = Owned(owner)
        self._inside: list[tuple[Any, Any]] = []
        self._as_seeded = self._after_a_row = ""
        self._seeds_itself = False

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """The rest of the program may draw from the same generators between two reads."""
        outside = self._first.states()
        restore_states(self._inside)
        try:
            yield
        finally:
            self._inside = self._first.states()
            restore_states(outside)

    def seed(self, key: int) -> None:
        self._first.seed(key)
        self._as_seeded, self._after_a_row = self._first.mark(), ""

    def note_opened(self) -> None:
        """Called after the stream's `set_epoch` and `load_state_dict`, which may seed or replace its generators."""
        self._now = Owned(self._first.owner)
        self._seeds_itself = self._now.mark() != self._as_seeded

    def note_first_row(self) -> None:
        self._now = Owned(self._first.owner)
        self._after_a_row = self._now.mark()

    def mark(self) -> str:
        return self._now.mark()

    @property
    def draws_as_it_goes(self) -> bool:
        return self.mark() != self._after_a_row

    def part_from_other_shards(self, key: int) -> None:
        """So that shards do not all augment alike. A stream that seeds itself may mean them to draw the same."""
        if self.draws_as_it_goes and not self._seeds_itself:
            self._first.seed(key)
