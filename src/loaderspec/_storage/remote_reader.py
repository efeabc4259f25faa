"""An object in a store, or a span of a file, as a seekable stream."""

import io
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np

from loaderspec._threads import in_parallel

_PAGES_KEPT = 4


class _Seekable(io.RawIOBase):
    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position


class RangeReader(_Seekable):
    """Fetches exactly what is read, and keeps nothing."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        super().__init__(size)
        self._fetch = fetch

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, max(self._position, min(self._size, self._position + len(buffer)))
        buffer[: stop - start], self._position = self._fetch(start, stop), stop
        return stop - start


class PagedReader(_Seekable):
    """Fetches whole pages, so that other readers find the same ones in the cache.

    Args:
        ranges: These are fetched at once, each as one piece, and reads within them need no page.
        pages_ahead: How many pages are fetched side by side while the stream is read in order.
    """

    def __init__(
        self,
        fetch: Callable[[int, int], np.ndarray],
        size: int,
        page: int,
        ranges: Sequence[tuple[int, int]] = (),
        pages_ahead: int = 1,
    ) -> None:
        super().__init__(size)
        self._fetch, self._page, self._pages_ahead = fetch, page, pages_ahead
        self._pages: dict[int, np.ndarray] = {}
        self._coming: Generator[tuple[int, np.ndarray], None, None] | None = None
        self._last_page = -1
        self._ranges = list(in_parallel(lambda bounds: (bounds[0], fetch(*bounds)), ranges))

    def readinto(self, buffer: Any) -> int:
        """Fills the whole buffer, since h5py does not ask again for the rest."""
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
