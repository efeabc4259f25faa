"""An object in a store as a seekable stream."""

import io
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np

from loaderspec._threads import in_parallel

_PAGES_KEPT = 4


class PagedReader(io.RawIOBase):
    """Fetches whole pages, so that other readers find the same ones in the cache.

    Args:
        ranges: Are fetched at once, each as one piece, and spare their pages.
        pages_ahead: Are fetched side by side, once it is being read from start to end.
    """

    def __init__(
        self,
        fetch: Callable[[int, int], np.ndarray],
        size: int,
        page: int,
        ranges: Sequence[tuple[int, int]] = (),
        pages_ahead: int = 1,
    ) -> None:
        self._fetch, self._size, self._page, self._pages_ahead, self._position = fetch, size, page, pages_ahead, 0
        self._pages: dict[int, np.ndarray] = {}
        self._coming: Generator[tuple[int, np.ndarray], None, None] | None = None
        self._last_page = -1
        self._ranges = list(in_parallel(lambda bounds: (bounds[0], fetch(*bounds)), ranges))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        """Fills it whole: h5py does not ask again."""
        out, filled = memoryview(buffer).cast("B"), 0
        while filled < len(out) and self._position < self._size:
            piece = self._from_position()[: len(out) - filled]
            out[filled : filled + len(piece)] = piece.data
            filled, self._position = filled + len(piece), self._position + len(piece)
        return filled

    def _from_position(self) -> np.ndarray:
        for start, data in self._ranges:
            if start <= self._position < start + len(data):
                return data[self._position - start :]
        page, within = divmod(self._position, self._page)
        if page not in self._pages:
            self._pages = dict([*self._pages.items(), self._next_page(page)][-_PAGES_KEPT:])
        return self._pages[page][within:]

    def _next_page(self, page: int) -> tuple[int, np.ndarray]:
        follows, self._last_page = page == self._last_page + 1, page
        if not follows or page < 2 or self._pages_ahead == 1:
            self._coming = None
            return self._fetch_page(page)
        if self._coming is None:
            self._coming = in_parallel(self._fetch_page, range(page, -(-self._size // self._page)), self._pages_ahead)
        return next(self._coming)

    def _fetch_page(self, page: int) -> tuple[int, np.ndarray]:
        return page, self._fetch(page * self._page, min(self._size, (page + 1) * self._page))

    def close(self) -> None:
        self._coming, self._pages, self._ranges = None, {}, []
        super().close()


class RangeReader(io.RawIOBase):
    """Fetches exactly what is read, and keeps nothing."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size, self._place = fetch, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        start, stop = self._place, max(self._place, min(self._size, self._place + len(buffer)))
        buffer[: stop - start], self._place = self._fetch(start, stop), stop
        return stop - start
