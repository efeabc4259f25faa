"""Sorting by length from a point within an epoch on, as a run must once it has been steered there."""

from collections.abc import Callable

import numpy as np

from loaderspec.specs._order.base import Order, OrderName


class _Stretch(Order):
    """Epochs of `size` rows, the first of which is what `inner` has from `start` of `epoch` on."""

    def __init__(self, inner: Order, epoch: int, start: int, size: int) -> None:
        super().__init__(size, inner.request)
        self._inner, self._epoch, self._start = inner, epoch, start
        self._drawn_before = inner.drawn_by(epoch, start)

    @property
    def name(self) -> OrderName:
        return self._inner.name

    @property
    def stage_starts(self) -> list[int]:
        later = (start - self._drawn_before for start in self._inner.stage_starts)
        # The rest of an epoch has no next epoch.
        return [0, *(start for start in later if start > 0 and (start < self.size or not self._start))]

    def rows_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        return self._inner.rows_at(self._epoch + epoch, self._start + positions)


class RegroupedFrom(Order):
    """Has `regroup` sort the rest of the epoch in which `inner` starts by itself, and the later epochs as usual."""

    def __init__(self, inner: Order, regroup: Callable[[Order], Order]) -> None:
        super().__init__(inner.size, inner.request)
        self._inner, (epoch, rows, _) = inner, inner.epochs.start
        self._rest = regroup(_Stretch(inner, epoch, rows, inner.epochs.first_end - rows)) if rows else None
        self._later = regroup(_Stretch(inner, epoch + bool(rows), 0, inner.size))
        self.window_rows = self._later.window_rows

    def _part(self, epoch: int) -> tuple[Order, int, int]:
        """Returns the order that has this epoch, its own number for that, and the position at which it begins."""
        first, rows, _ = self._inner.epochs.start
        if self._rest is not None and epoch == first:
            return self._rest, 0, rows
        return self._later, epoch - first - bool(rows), 0

    @property
    def name(self) -> OrderName:
        return self._later.name

    @property
    def unsorted(self) -> Order:
        return self._inner

    @property
    def steps(self) -> int:
        return self._later.steps

    def start_of(self, epoch: int, step: int, start: int = 0) -> int:
        order, own, first = self._part(epoch)
        return first + order.start_of(own, step, max(0, start - first))

    def step_at(self, epoch: int, position: int, start: int = 0) -> int:
        order, own, first = self._part(epoch)
        return order.step_at(own, position - first, max(0, start - first))

    def steps_left(self, epoch: int, start: int) -> int:
        order, own, first = self._part(epoch)
        return order.steps_left(own, start - first)

    def stop_of(self, epoch: int, start: int) -> int | None:
        order, own, first = self._part(epoch)
        return None if (stop := order.stop_of(own, start - first)) is None else first + stop

    def drawn_by(self, epoch: int, position: int) -> int:
        order, own, first = self._part(epoch)
        return self._inner.drawn_by(epoch, first) + order.drawn_by(own, position - first) - own * order.size

    def rows_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        order, own, first = self._part(epoch)
        return order.rows_at(own, positions - first)
