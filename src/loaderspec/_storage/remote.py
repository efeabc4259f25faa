"""Files and folders in object stores. What is read of them goes through the cache of blocks."""

import hashlib
import io
import re
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from itertools import pairwise, starmap
from pathlib import Path
from typing import IO, Any, Self, TypeVar

import numpy as np
import pyarrow

from loaderspec._errors import DataError, MissingShardError, RemoteError, warn, writing
from loaderspec._progress import progress_bar
from loaderspec._storage.atomic import temporary_folder
from loaderspec._storage.block_cache import Entry, WantedBlock, cache_limit, cached_together
from loaderspec._storage.cache import cached
from loaderspec._storage.client import DeniedError, Request, carry_out, has_granted, request
from loaderspec._storage.file import CLASSES_FOR_URLS, File, Folder, Location
from loaderspec._storage.remote_reader import PagedReader, RangeReader
from loaderspec._threads import in_parallel

_REQUEST_BYTES = 4 << 20
_REQUESTS_AT_ONCE = 8
_KEYS_A_PAGE = 1000
# What stands for the version of an object whose server gives neither a tag nor a date.
_NO_VERSIONS = ("", "1970-01-01 00:00:00+00:00")
_Piece = TypeVar("_Piece")


class _Listing:
    """What a store held below a prefix at one time: each folder's subfolders, and its files' sizes and versions."""

    def __init__(self, origin: str, prefix: str) -> None:
        self.prefix = prefix
        self.files: dict[str, dict[str, tuple[int, str]]] = {}
        self.folders: dict[str, set[str]] = {}
        after = None
        while True:
            if (page := request(origin, "list", prefix, after, _KEYS_A_PAGE)) is None:
                raise RemoteError(f"{origin}/{prefix} is on a web server, which lists no folders. Name each file.")
            for key, size, version in page:
                self._add(key, size, version)
            if len(page) < _KEYS_A_PAGE:
                break
            after = page[-1][0]

    def _add(self, key: str, size: int, version: str) -> None:
        folder, _, name = key.rpartition("/")
        self.files.setdefault(folder, {})[name] = size, version
        while len(folder) > len(self.prefix):
            folder, _, name = folder.rpartition("/")
            self.folders.setdefault(folder, set()).add(name)

    def covers(self, folder: str) -> bool:
        return not self.prefix or f"{folder}/".startswith(f"{self.prefix}/")

    def names_in(self, folder: str) -> list[str]:
        """Returns the names of a folder's files, without the empty object that consoles make for each subfolder."""
        return sorted(self.files.get(folder, {}).keys() - self.folders.get(folder, set()))


class _Remote:
    """A place in a store. Those that come from a folder share its listing, and so know their size without a request."""

    is_remote = True

    def __init__(self, location: Location, listing: _Listing | None = None) -> None:
        scheme, _, rest = str(location).partition("://")
        host, _, key = rest.partition("/")
        scheme = scheme.lower()
        # Azure writes container@account.
        has_login = "@" in host and (":" in host.partition("@")[0] or not scheme.startswith("abfs"))
        if has_login or re.search(r"\?[^/]*=", rest):
            raise DataError(
                f"A {scheme}:// URL has a login or a query, which would show in logs. Give the bare URL, and put "
                "credentials in the provider's environment variables or files."
            )
        self._origin = f"{scheme}://{host}"
        self._key = "/".join(part for part in key.split("/") if part not in ("", "."))
        self._path, self._shared = Path(str(self)), listing

    def __str__(self) -> str:
        return f"{self._origin}/{self._key}" if self._key else self._origin

    def absolute(self) -> Self:
        return self

    @property
    def parent(self) -> "RemoteFolder":
        return RemoteFolder(f"{self._origin}/{self._key.rpartition('/')[0]}", self._shared)


class RemoteFile(_Remote, File):
    """An object in a store. It is pinned when its size is first needed, and reading it fails once it has changed."""

    # The claim on the cache's space, once the whole object has been fetched.
    _claim: object = None
    # Not a cached_property, whose lock all files would share, and a fork could inherit.
    _known_status: tuple[int, str] | None = None
    _made_up_version: str | None = None

    @property
    def _status(self) -> tuple[int, str]:
        self._known_status = self._known_status or self._look_up()
        return self._known_status

    def _look_up(self) -> tuple[int, str]:
        folder, _, name = self._key.rpartition("/")
        if self._shared is None or not self._shared.covers(folder):
            if not self._key:
                raise MissingShardError(f"{self} is no file. Check the URL.")
            return tuple(request(self._origin, "status", self._key)[1:])
        if (status := self._shared.files.get(folder, {}).get(name)) is None:
            raise MissingShardError(f"{self} does not exist. Check the URL, and that all the files were uploaded.")
        return status

    @property
    def size(self) -> int:
        return self._status[0]

    @property
    def version(self) -> str:
        """The object's tag or date. If the server gives neither it is random, so that no earlier copy is trusted."""
        if self._status[1] not in _NO_VERSIONS:
            return self._status[1]
        self._made_up_version = self._made_up_version or uuid.uuid4().hex
        return self._made_up_version

    @property
    def stamp(self) -> list[object]:
        return list(self.identity)

    @property
    def is_at_hand(self) -> bool:
        return self._claim is not None

    def pinned(self) -> "RemoteFile":
        _ = self._status
        return self

    def check_unchanged(self) -> None:
        """Does nothing: every request already checks the object's version."""

    def exists(self) -> bool:
        try:
            self.pinned()
        except MissingShardError:
            return False
        except DeniedError:
            # Without the right to list, S3 says this of any key that it lacks.
            if not has_granted(self._origin):
                raise
            warn(f"Access to {self} is denied, so it is taken not to exist.")
            return False
        # Consoles make an empty object for each folder.
        return self.size > 0 or not RemoteFolder(str(self), self._shared).exists()

    def is_same(self, other: File) -> bool:
        return self == other

    def _in_pieces(self, fetch: Callable[[int, int], _Piece], start: int, stop: int) -> Iterator[_Piece]:
        """Fetches a long range as several, side by side."""
        ranges = list(pairwise([*range(start, stop, _REQUEST_BYTES), stop]))
        if len(ranges) < 2:
            yield from starmap(fetch, ranges)
            return
        pieces = in_parallel(lambda bounds: fetch(*bounds), ranges, _REQUESTS_AT_ONCE)
        with progress_bar(self.name, total=stop - start, delay=5) as bar:
            for piece, (first, last) in zip(pieces, ranges):
                bar.update(last - first)
                yield piece

    def pieces(self) -> Iterator[bytes]:
        return self._uncached(0, self.size)

    def _uncached(self, start: int, stop: int) -> Iterator[bytes]:
        return self._in_pieces(
            lambda *bounds: request(self._origin, "get", self._key, *bounds, *self._status), start, stop
        )

    def open_uncached(self) -> io.BufferedReader:
        return io.BufferedReader(RangeReader(lambda *bounds: b"".join(self._uncached(*bounds)), self.size), 256 << 10)

    def download(self, start: int, stop: int, path: str, offset: int = 0) -> Request:
        """Returns the request that writes a range into a local file."""
        return Request(self._origin, "get", (self._key, start, stop, *self._status), (path, offset))

    def in_cache(self, start: int, stop: int) -> WantedBlock:
        return WantedBlock((self.identity, start, stop), self, stop - start)

    def takes_one_request(self, start: int, stop: int) -> bool:
        return not self.is_at_hand and 0 < stop - start <= _REQUEST_BYTES and stop <= self.size

    def _entry(self, start: int, stop: int) -> Entry:
        def write(paths: dict[int, str]) -> None:
            def save(first: int, last: int) -> None:
                carry_out([self.download(first, last, paths[0], first - start)])

            list(self._in_pieces(save, start, stop))

        [entry] = cached_together([self.in_cache(start, stop)], write)
        assert entry is not None
        return entry

    def fetched(self, start: int, stop: int) -> np.ndarray:
        self._check_range(start, stop)
        return self.mapped()[start:stop] if self.is_at_hand else self._entry(int(start), int(stop)).data

    def mapped(self, least_size: int = 0) -> np.ndarray:
        if least_size > self.size:
            raise self.truncated(self.size, least_size)
        return self._entry(0, self.size).data

    def mirror(self, claim: object) -> int:
        """Fetches the whole object into the cache, from where all later reads take it. Returns its size."""
        size, self._claim = len(self.mapped()), claim
        return size

    def read(self, most: int = -1) -> bytes:
        if 0 <= most < self.size or self.size <= _REQUEST_BYTES:
            return self.fetched(0, self.size if most < 0 else min(most, self.size)).tobytes()
        with self.open() as stream:
            return stream.read()

    def read_as_array(self) -> np.ndarray:
        return np.frombuffer(self.read(), np.uint8)

    def read_ranges(self, starts: Iterable[int], length: int) -> Iterator[bytes]:
        return in_parallel(lambda start: self.fetched(start, min(self.size, start + length)).tobytes(), starts)

    def open(self) -> io.BufferedReader:
        page = min(_REQUEST_BYTES, 1 << max(12, (cache_limit() // (4 * _REQUESTS_AT_ONCE)).bit_length() - 1))
        return io.BufferedReader(PagedReader(self.fetched, self.size, page, pages_ahead=_REQUESTS_AT_ONCE))

    def mirror_path(self) -> str:
        return self._entry(0, self.size).path

    def random_access(self, page: int, ranges: Sequence[tuple[int, int]] = ()) -> Any:
        if self.is_at_hand:
            return pyarrow.BufferReader(pyarrow.py_buffer(self.mapped()))
        return PagedReader(self.fetched, self.size, page, ranges)

    def local_path(self) -> str:
        return _copy_of([self], self.parent).file(self.name).local_path()

    @contextmanager
    def written_atomically(self, by_many_machines: bool = False) -> Iterator[File]:
        with temporary_folder() as folder, writing(folder):
            yield Folder(folder).file(self.name)
            self.upload(folder / self.name)

    def upload(self, source: Path) -> None:
        request(self._origin, "put", self._key, str(source))

    def remove(self) -> None:
        request(self._origin, "delete", self._key)


def _copy_of(files: Sequence[File], root: Folder) -> Folder:
    """Copies files into the cache under their own names, for a library that opens files itself."""

    def copy(file: File, folder: Folder) -> None:
        target = folder.file("/".join(("copy", *(file.parts_below(root) or ()))))
        with target.written_atomically() as temporary, temporary.create() as stream:
            stream.writelines(file.pieces())

    def build(folder: Folder) -> None:
        list(in_parallel(lambda file: copy(file, folder), files, _REQUESTS_AT_ONCE))

    return cached("copy", [file.identity for file in files], build, is_shared=False).folder("copy")


class RemoteFolder(_Remote, Folder):
    @property
    def _is_listed(self) -> bool:
        return self._shared is not None and self._shared.covers(self._key)

    @property
    def _contents(self) -> _Listing:
        if self._shared is None or not self._is_listed:
            self._shared = _Listing(self._origin, self._key)
        return self._shared

    @property
    def version(self) -> str:
        inner = sorted(self._contents.folders.get(self._key, ()))
        return hashlib.sha256(repr([self._contents.names_in(self._key), inner]).encode()).hexdigest()

    def exists(self) -> bool:
        if self._is_listed:
            return self._key in self._contents.files or self._key in self._contents.folders
        # What cannot be listed may still be a file that can be read.
        with suppress(DeniedError, MissingShardError):
            return bool(request(self._origin, "list", self._key, None, 1))
        return False

    def file(self, name: str) -> RemoteFile:
        return RemoteFile(f"{self}/{name}", self._shared)

    def folder(self, name: str) -> "RemoteFolder":
        return RemoteFolder(f"{self}/{name}", self._shared)

    def files(self, recursive: bool = False) -> list[File]:
        if recursive:
            return super().files(recursive)
        return [self.file(name) for name in self._contents.names_in(self._key)]

    def folders(self) -> list[Folder]:
        return [self.folder(name) for name in sorted(self._contents.folders.get(self._key, ()))]

    def walk(self, is_stray: Callable[[str], bool], follows_links: bool = True) -> Iterator[tuple[Folder, list[str]]]:
        yield self, self._contents.names_in(self._key)
        for inner in self.folders():
            yield from () if is_stray(inner.name) else inner.walk(is_stray)

    def glob(self, parts: Sequence[str]) -> list[File | Folder]:
        if not parts:
            return [self]
        first, *rest = parts
        if first == "**":
            folders = [folder for folder, _ in self.walk(lambda name: name.startswith("."))]
            return [match for folder in folders for match in folder.glob(rest or ["*"])]

        def fits(entry: File | Folder) -> bool:
            return fnmatchcase(entry.name, first) and (first.startswith(".") or not entry.name.startswith("."))

        inner = [match for folder in filter(fits, self.folders()) for match in folder.glob(rest)]
        return inner if rest else [*inner, *filter(fits, self.files())]

    def local_path(self) -> str:
        return _copy_of(self.files(recursive=True), self).local_path()

    def remove(self) -> None:
        list(in_parallel(lambda file: file.remove(), RemoteFolder(str(self)).files(recursive=True)))

    def scratch_file(self) -> IO[bytes]:
        return tempfile.TemporaryFile()


CLASSES_FOR_URLS.update({File: RemoteFile, Folder: RemoteFolder})
