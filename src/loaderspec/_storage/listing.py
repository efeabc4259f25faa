"""What a store holds below a prefix."""

from typing import Any

from loaderspec._errors import RemoteError
from loaderspec._storage.client import request

_KEYS_A_PAGE = 1000


class Listing:
    """All that lay below a prefix at one time: each folder's files with their sizes and versions, and its folders."""

    def __init__(self, origin: str, prefix: str) -> None:
        self.prefix = prefix
        self.files: dict[str, dict[str, tuple[int, str]]] = {}
        self.folders: dict[str, set[str]] = {}
        after = None
        while page := _page(origin, prefix, after):
            for key, size, version in page:
                self._add(key, size, version)
            after = page[-1][0]
            if len(page) < _KEYS_A_PAGE:
                break

    def _add(self, key: str, size: int, version: str) -> None:
        folder, _, name = key.rpartition("/")
        self.files.setdefault(folder, {})[name] = size, version
        while len(folder) > len(self.prefix):
            folder, _, name = folder.rpartition("/")
            self.folders.setdefault(folder, set()).add(name)

    def covers(self, folder: str) -> bool:
        return not self.prefix or f"{folder}/".startswith(f"{self.prefix}/")

    def names_in(self, folder: str) -> list[str]:
        """Consoles make an empty object for each folder."""
        return sorted(self.files.get(folder, {}).keys() - self.folders.get(folder, set()))


def _page(origin: str, prefix: str, after: str | None) -> list[Any]:
    if (page := request(origin, "list", prefix, after, _KEYS_A_PAGE)) is None:
        raise RemoteError(f"{origin}/{prefix} is on a web server, which lists no folders. Name each file.")
    return page
