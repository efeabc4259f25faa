"""A `Folder` as a store that the zarr library can read. Import it only once that library is known to be there."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest

from loaderspec._storage import Folder


class FolderStore(Store):
    supports_writes, supports_deletes, supports_listing = False, False, True

    def __init__(self, folder: Folder) -> None:
        super().__init__(read_only=True)
        self._folder = folder

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FolderStore) and other._folder == self._folder

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if not (file := self._folder.file(key)).exists():
            return None
        start, stop = 0, file.size
        if isinstance(byte_range, RangeByteRequest):
            start, stop = byte_range.start, min(stop, byte_range.end)
        elif isinstance(byte_range, OffsetByteRequest):
            start = byte_range.offset
        elif isinstance(byte_range, SuffixByteRequest):
            start = max(0, stop - byte_range.suffix)
        return prototype.buffer.from_bytes(file.fetched(start, stop).tobytes() if stop > start else b"")

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[tuple[str, Any]]) -> list[Any]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return self._folder.file(key).exists()

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        """Yields only the folders, which is where a group's members are."""
        for folder in self._folder.folder(prefix).folders():
            yield folder.name

    def _unused(self, *_: Any) -> Any:
        raise NotImplementedError("Reading arrays needs no more than one folder's names.")

    set = delete = list = list_prefix = _unused  # type: ignore[assignment]
