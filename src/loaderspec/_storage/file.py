"""`File` and `Folder`, through which formats and datasets reach bytes. This module has the local kind of each."""

import errno
import glob
import io
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, Self, TypeVar

import numpy as np
import pyarrow
import xxhash

from loaderspec._errors import (
    ChangedFileError,
    DataError,
    MissingFileError,
    NotTheRowsFaultError,
    ShortageError,
    replaced_in_use,
    shortage,
    warn,
    writing,
)
from loaderspec._storage.atomic import discard, written_atomically
from loaderspec._storage.cache_folder import is_derived
from loaderspec._storage.remote_reader import RangeReader
from loaderspec._threads import in_parallel

Location = str | os.PathLike[str]
_Result = TypeVar("_Result")

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+://")
_PIECE_BYTES = 4 << 20
COMPRESSED_SUFFIXES = (".gz", ".zst", ".bz2")
# By the bytes that each format opens with: browsers unpack a download and keep its name.
_CODECS = {"gzip": rb"\x1f\x8b", "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", "bz2": rb"BZh[1-9]1AY&SY"}
# What `File(url)` and `Folder(url)` make. `remote.py`, which builds on this module, enters its subclasses here.
CLASSES_FOR_URLS: dict[type, type] = {}


def is_url(location: object) -> bool:
    return isinstance(location, str) and _URL.match(location) is not None and not location.startswith("file://")


def codec_of(opening: bytes) -> str | None:
    """Returns the compression that a file's first bytes show, if any."""
    return next((name for name, mark in _CODECS.items() if re.match(mark, opening)), None)


def _read_between(stream: IO[bytes], base: int, start: int, stop: int) -> bytes:
    stream.seek(base + start)
    return stream.read(stop - start)


class _UnreadableFileError(DataError, OSError):
    """The system would not read a file."""


class _Stamp(NamedTuple):
    """What the system says of a file. Any program can set its date, but none can set `changed`, the inode's ctime."""

    size: int
    date: int
    inode: int
    changed: int
    # Its permissions, owner, group and number of links. A change to these moves `changed` too.
    access: tuple[int, int, int, int]

    @classmethod
    def of(cls, status: os.stat_result) -> "_Stamp":
        access = status.st_mode, status.st_uid, status.st_gid, status.st_nlink
        return cls(status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns, access)


class _Place:
    """What files and folders have in common. Two are equal if they are of one kind and have the same location."""

    is_remote = False

    def __new__(cls, location: Location = "", *_: Any) -> Any:
        return super().__new__(CLASSES_FOR_URLS.get(cls, cls) if is_url(location) else cls)

    def __init__(self, location: Location) -> None:
        self._path = Path(os.path.expanduser(os.fspath(location).removeprefix("file://")))

    def __str__(self) -> str:
        return str(self._path)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and str(other) == str(self)

    def __hash__(self) -> int:
        return hash(str(self))

    def absolute(self) -> Self:
        return type(self)(self._path.absolute())

    @property
    def name(self) -> str:
        return self._path.name

    @property
    def parent(self) -> "Folder":
        return Folder(self._path.parent)

    @property
    def version(self) -> str:
        """A text that changes with a file's bytes or a folder's names, even if the date is kept. A copy has another."""
        stamp = _Stamp.of(self._path.stat())
        return f"{stamp.date} {stamp.inode} {stamp.changed}"

    def parts_below(self, folder: "Folder | None") -> tuple[str, ...] | None:
        """Returns the names that lead here from `folder`, or from the top. Returns None if this lies elsewhere."""
        if folder is None:
            return self._path.parts
        return self._path.relative_to(str(folder)).parts if self._path.is_relative_to(str(folder)) else None


class File(_Place):
    """A file on a disk, in a bucket or on a web server. Making one reads nothing.

    A read that fails raises a `DataError` with the file, the cause and the remedy. What is read from a URL goes through
    the cache. A file can be pickled, and used from several threads. `is_remote` tells whether it has a URL.

    Args:
        location: A path, or a URL such as `s3://bucket/key`, `https://host/name` or `hf://datasets/owner/name/file`.
    """

    # What the system said of it when it was pinned, and the checksum of its bytes if `note_bytes` has taken it.
    _stamp: _Stamp | None = None
    _checksum: int | None = None

    @property
    def is_at_hand(self) -> bool:
        """Whether the whole file can be mapped without a download."""
        return True

    @property
    def identity(self) -> tuple[str, int, str]:
        """Its absolute location, size and version: a key for caching what is made from its present bytes."""
        return str(self.absolute()), self.size, self.version

    @property
    def date(self) -> int:
        """When a local file was last written, in nanoseconds."""
        return self._path.stat().st_mtime_ns

    @property
    def stamp(self) -> list[object]:
        """Like `identity`, but the same on every machine that has this disk, which an inode's number may not be."""
        with self.reading():
            status = self._path.stat()
        return [str(self.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    def pinned(self) -> "File":
        """Returns a `File` for the bytes that are there now. Once they change, reading it raises a `DataError`."""
        pinned = File(self._path)
        with self.reading():
            pinned._stamp = _Stamp.of(self._path.stat())
        return pinned

    def note_bytes(self) -> None:
        """Takes a pinned file's checksum, so that writing the same bytes again does not count as a change."""
        with suppress(DataError, OSError):
            self._checksum = xxhash.xxh3_64_intdigest(self.read())

    def _has_noted_bytes(self) -> bool:
        with suppress(OSError):
            return xxhash.xxh3_64_intdigest(self._path.read_bytes()) == self._checksum
        return False

    def check_unchanged(self) -> None:
        """Raises if a pinned file has been changed or removed. Call it before using what `mapped` gave earlier."""
        if (pinned := self._stamp) is None:
            return
        try:
            status = os.stat(self._path)
        except OSError as error:
            self._check_not_cleared()
            raise ChangedFileError(
                f"{self} was deleted or moved while it was in use ({error.strerror}). Put it back, and run again."
            ) from None
        if (status.st_ctime_ns, status.st_mtime_ns, status.st_size) != (pinned.changed, pinned.date, pinned.size):
            self._check_same_bytes(pinned, now := _Stamp.of(status))
            self._stamp = now

    def _check_same_bytes(self, pinned: _Stamp, now: _Stamp) -> None:
        """Raises if a file whose status has changed since it was pinned may now hold other bytes."""
        if self._checksum is not None:
            if now.size != pinned.size or not self._has_noted_bytes():
                raise replaced_in_use(self)
        elif (now.size, now.date, now.inode) != (pinned.size, pinned.date, pinned.inode):
            raise replaced_in_use(self)
        elif now.access == pinned.access:
            # Clusters set the same owner or labels again whenever they mount a volume, which must not stop a run.
            warn(
                f"A file in {self.parent} was touched while it was in use, though its size and date are as they were. "
                "If more than its permissions were written, run again."
            )

    def _check_not_cleared(self) -> None:
        """Raises a more helpful error if this missing file was prepared data in the cache."""
        if is_derived(self._path):
            raise ChangedFileError(
                f"{self} was cleared from the cache while it was in use. Run again, which prepares it anew."
            ) from None

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Wraps a read, so that a missing, changed or unreadable file raises a `DataError` that says so."""
        self.check_unchanged()
        try:
            yield
        except OSError as error:
            self.check_unchanged()
            if remedy := shortage(error):
                raise ShortageError(f"{self} cannot be read. {remedy}.") from error
            if error.errno == errno.ENOENT and not isinstance(error, DataError):
                self._check_not_cleared()
                what = "is a link to nothing" if self._path.is_symlink() else "does not exist"
                raise MissingFileError(f"{self} {what}. Check the path.") from error
            if error.errno in (errno.EACCES, errno.EISDIR, errno.EIO, errno.ESTALE):
                raise _UnreadableFileError(f"{self} cannot be read: {os.strerror(error.errno)}. Check it.") from error
            raise

    @property
    def suffix(self) -> str:
        """The suffix of its format, in lower case and without its compression's: ".csv" for `Books.CSV.gz`."""
        name = Path(self.name.lower())
        return Path(name.stem).suffix if name.suffix in COMPRESSED_SUFFIXES else name.suffix

    @property
    def size(self) -> int:
        """The number of bytes that it takes as it is stored."""
        with self.reading():
            return self._path.stat().st_size

    def exists(self) -> bool:
        return self._path.is_file()

    def is_same(self, other: "File") -> bool:
        """Whether both are one file, even if links or different spellings lead to it."""
        return self.exists() and not other.is_remote and self._path.samefile(str(other))

    def sibling(self, name: str) -> "File":
        return self.parent.file(name)

    def local_path(self) -> str:
        """Returns a path on this machine, for a library that opens files itself. A remote file is copied there."""
        self.check_unchanged()
        return str(self._path)

    def mirror_path(self) -> str:
        """Like `local_path`, but for a remote file it is the cache's own block, which has extra bytes at its end."""
        return self.local_path()

    def open(self) -> io.BufferedReader:
        """Returns a seekable stream of its bytes as they are stored, which the caller closes."""
        with self.reading():
            return self._path.open("rb")

    def open_uncached(self) -> io.BufferedReader:
        """Like `open`, but leaves no copy of a remote file in the cache."""
        return self.open()

    def read(self, most: int = -1) -> bytes:
        """Returns its first `most` bytes as they are stored, or all of them by default."""
        with self.reading(), self._path.open("rb") as stream:
            return stream.read(most)

    def read_as_array(self) -> np.ndarray:
        """Returns all its stored bytes in Arrow's memory, whose pages are reused where those of `bytes` are new."""
        with self.reading(), pyarrow.OSFile(os.fspath(self._path)) as stream:
            return np.frombuffer(stream.read_buffer(), np.uint8)

    def read_ranges(self, starts: Iterable[int], length: int) -> Iterator[bytes]:
        """Yields `length` bytes from each offset in `starts`, or fewer where the file ends."""
        with self.reading(), self._path.open("rb", buffering=0) as stream:
            for start in starts:
                stream.seek(start)
                yield stream.read(length)

    def read_rows(self, starts: np.ndarray, length: int) -> np.ndarray:
        """Reads `length` bytes at each of a local file's `starts` into a matrix. For one read it beats a mapping."""
        rows = np.empty((len(starts), length), np.uint8)
        with self.reading(), self._path.open("rb", buffering=0) as stream:
            descriptor = stream.fileno()
            for row, start in zip(rows, starts.tolist()):
                if os.preadv(descriptor, [row.data], start) < length:
                    raise self.truncated(self.size, start + length)
        return rows

    def pieces(self) -> Iterator[bytes]:
        """Yields all its stored bytes, a few MiB at a time, and leaves no copy in the cache."""
        with self.open() as stream:
            yield from iter(lambda: stream.read(_PIECE_BYTES), b"")

    def fetched(self, start: int, stop: int) -> np.ndarray:
        """Returns a range of its stored bytes. Of a remote file, only that range is downloaded, and it is cached.

        Args:
            start: The offset of the first byte.
            stop: The offset after the last byte. A shorter file is refused as truncated.

        Returns:
            A read-only `uint8` array, mapped from the disk.
        """
        self._check_range(start, stop)
        return self.mapped(stop)[start:stop]

    def _check_range(self, start: int, stop: int) -> None:
        if start < 0 or stop > self.size:
            raise self.truncated(self.size, max(stop, self.size - start))

    def random_access(self, page: int, ranges: Sequence[tuple[int, int]] = ()) -> str | IO[bytes]:
        """Opens it for a library that seeks in files, such as h5py or Arrow.

        Args:
            page: How many bytes of a remote file are fetched at a time.
            ranges: The starts and stops of bytes that will be needed. Each range is fetched at once, as one piece.

        Returns:
            A local file's path, or a seekable stream of a remote one.
        """
        return self.local_path()

    def truncated(self, size: int, needed: int) -> NotTheRowsFaultError:
        return NotTheRowsFaultError(
            f"{self} is truncated: it has {size} bytes and needs {needed}. Copy or write it again."
        )

    def mapped(self, least_size: int = 0) -> np.ndarray:
        """Maps the whole file into memory. A remote one is first downloaded into the cache.

        Args:
            least_size: A file with fewer bytes is refused as truncated.

        Returns:
            A read-only `uint8` array, which is read from the disk as it is used and holds no file open.
        """
        with self.reading(), pyarrow.memory_map(str(self)) as mapping:
            if mapping.size() < least_size:
                raise self.truncated(mapping.size(), least_size)
            # Arrow has the disk read ahead in whatever it hands out, which would be megabytes of every file.
            first = mapping.read_buffer(min(1, mapping.size()))
            whole = pyarrow.foreign_buffer(first.address, mapping.size(), first) if first.size else first
            return np.frombuffer(whole, np.uint8)

    @contextmanager
    def stream(self, span: tuple[int, int] | None = None) -> Iterator[tuple[io.BufferedReader, Callable[[], int]]]:
        """Opens it for reading from start to end, and unpacks it if it is gzip, zstd or bzip2.

        Args:
            span: The start and the stop of the only bytes to give, which are then never unpacked.

        Yields:
            The stream of unpacked bytes, and a function that returns how many stored bytes have been read.
        """
        with self.open() as stored:
            start, stop = span or (0, 0)
            data = stored
            if span is not None:
                data = io.BufferedReader(RangeReader(partial(_read_between, stored, start), stop - start), 1 << 20)
                stored.seek(start)
            elif (codec := codec_of(stored.peek(16))) is not None:
                data = io.BufferedReader(pyarrow.CompressedInputStream(stored, codec))
            try:
                yield data, lambda: stored.tell() - start
            except OSError as error:
                raise DataError(f"{self} cannot be read: {error}. Check it, or copy it again.") from error
        self.check_unchanged()

    def create(self) -> IO[bytes]:
        """Opens a local file for writing. To write to any location, use the file that `written_atomically` gives."""
        return self._path.open("wb")

    def write_text(self, text: str) -> None:
        self._path.write_text(text, encoding="utf-8")

    def remove(self) -> None:
        self._path.unlink()

    @contextmanager
    def written_atomically(self, by_many_machines: bool = False) -> Iterator["File"]:
        """Gives a local `File` to write, which replaces this one only if the `with` block succeeds.

        Args:
            by_many_machines: Whether another machine may be writing the same file, on a disk that both have.
        """
        with writing(self), written_atomically(self._path, socket.gethostname() * by_many_machines) as unfinished:
            yield File(unfinished)

    def upload(self, source: Path) -> None:
        """Replaces it with a copy of a local file."""
        with self.written_atomically(by_many_machines=True) as temporary:
            shutil.copyfile(source, temporary.local_path())

    def replace_text(self, text: str) -> None:
        """Replaces it with this text, at once."""
        with self.written_atomically(by_many_machines=True) as temporary:
            temporary.write_text(text)


class Folder(_Place):
    """A folder on a disk, or a prefix in a store. It takes the same locations as `File`."""

    def exists(self) -> bool:
        return self._path.is_dir()

    def local_path(self) -> str:
        return str(self._path)

    def glob(self, parts: Sequence[str]) -> list["File | Folder"]:
        """Returns what lies below it and matches a pattern, which is given as its parts between slashes."""
        # Only `parts` are a pattern: this folder's name may have brackets.
        matches = glob.glob(os.path.join(glob.escape(str(self)), *parts), recursive=True)
        return [Folder(match) if os.path.isdir(match) else File(match) for match in matches]

    def file(self, name: str) -> File:
        return File(self._path / name)

    def folder(self, name: str) -> "Folder":
        return Folder(self._path / name)

    def files(self, recursive: bool = False) -> list[File]:
        if not recursive:
            with self._listing():
                return [File(path) for path in self._path.iterdir() if not path.is_dir()]
        return [
            folder.file(name) for folder, names in self.walk(lambda _: False, follows_links=False) for name in names
        ]

    def names_now(self) -> set[str]:
        """Lists it afresh, and returns its files' names. A folder that does not exist has none."""
        folder = Folder(str(self))
        return {file.name for file in folder.files()} if folder.exists() else set()

    def remove(self) -> None:
        """Removes it with all that it holds, if it exists."""
        discard(self._path)

    @contextmanager
    def _listing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = shortage(error) or "Check its permissions"
            raise _UnreadableFileError(f"{error.filename} cannot be listed: {error.strerror}. {remedy}.") from error

    def folders(self) -> list["Folder"]:
        with self._listing(), os.scandir(self._path) as entries:
            return [Folder(entry.path) for entry in entries if entry.is_dir()]

    def walk(self, is_stray: Callable[[str], bool], follows_links: bool = True) -> Iterator[tuple["Folder", list[str]]]:
        """Yields it and, in sorted order, its subfolders whose names are not stray, each with its files' names."""

        def refuse(error: OSError) -> None:
            # To pass over a folder that cannot be listed would lose its rows.
            if not os.path.basename(error.filename).startswith((".", "_", "lost+found")):
                with self._listing():
                    raise error

        visited = set()
        for folder, inner, names in os.walk(self._path, onerror=refuse, followlinks=follows_links):
            # A link back to a folder above would be walked for ever.
            visited.add(os.path.realpath(folder))
            wanted = (name for name in inner if not is_stray(name))
            inner[:] = sorted(name for name in wanted if os.path.realpath(f"{folder}/{name}") not in visited)
            yield Folder(folder), names

    def scratch_file(self) -> IO[bytes]:
        """Returns a nameless file on this folder's disk, which is gone once it is closed."""
        return tempfile.TemporaryFile(dir=self._path)


def for_each_file(function: Callable[[File], _Result], files: Sequence[File]) -> Iterator[_Result]:
    """Like `map`, but on threads if any of the files would have to be fetched."""
    return map(function, files) if all(file.is_at_hand for file in files) else in_parallel(function, files, 16)
