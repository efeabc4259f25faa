"""Files and folders: all that the formats and datasets know of where bytes are."""

import io
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Self

import numpy as np
import pyarrow

from loaderspec._errors import DataError, writing

Location = str | os.PathLike[str]

COMPRESSED_SUFFIXES = (".gz", ".zst", ".bz2")
# By the bytes that each format opens with: browsers unpack a download and keep its name.
_CODECS = {"gzip": rb"\x1f\x8b", "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", "bz2": rb"BZh[1-9]1AY&SY"}


class _Entry:
    def __init__(self, location: Location) -> None:
        self._path = Path(os.path.expanduser(location))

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
    def version(self) -> int:
        """Changes with a file's bytes, or with a folder's names. For caches: a copy of the same data has another."""
        return self._path.stat().st_mtime_ns

    def parts_below(self, folder: "Folder | None") -> tuple[str, ...] | None:
        """The names that lead here from `folder`, or else from the top. None if it lies elsewhere."""
        if folder is None:
            return self._path.parts
        return self._path.relative_to(str(folder)).parts if self._path.is_relative_to(str(folder)) else None


class File(_Entry):
    @property
    def suffix(self) -> str:
        """Its format's, in lower case: ".csv" for `Books.CSV.gz`."""
        name = Path(self.name.lower())
        return Path(name.stem).suffix if name.suffix in COMPRESSED_SUFFIXES else name.suffix

    @property
    def size(self) -> int:
        return self._path.stat().st_size

    def exists(self) -> bool:
        return self._path.is_file()

    def is_same(self, other: "File") -> bool:
        """Also through links."""
        return self.exists() and self._path.samefile(str(other))

    def sibling(self, name: str) -> "File":
        return self.parent.file(name)

    def local_path(self) -> str:
        """For a library that opens files itself."""
        return str(self._path)

    def open(self) -> IO[bytes]:
        """Its bytes as they are stored."""
        return self._path.open("rb")

    def read(self, most: int = -1) -> bytes:
        with self.open() as stream:
            return stream.read(most)

    def read_ranges(self, starts: Iterable[int], length: int) -> Iterator[bytes]:
        with self._path.open("rb", buffering=0) as stream:
            for start in starts:
                stream.seek(start)
                yield stream.read(length)

    def mapped(self, least_size: int = 0) -> np.ndarray:
        """All its bytes, read as they are used. Arrow's mappings, unlike `mmap`'s, hold no file descriptor open."""
        with pyarrow.memory_map(str(self)) as mapping:
            if mapping.size() < least_size:
                found = f"it has {mapping.size()} bytes and needs {least_size}"
                raise DataError(f"{self} is truncated: {found}. Copy or write it again.")
            return np.frombuffer(mapping.read_buffer(), np.uint8)

    @contextmanager
    def stream(self) -> Iterator[tuple[io.BufferedReader, Callable[[], int]]]:
        """Its bytes, decompressed, and a function that tells how many stored ones have been read."""
        try:
            with self._path.open("rb") as stored:
                opening = stored.peek(16)
                codec = next((name for name, mark in _CODECS.items() if re.match(mark, opening)), None)
                data = stored if codec is None else io.BufferedReader(pyarrow.CompressedInputStream(stored, codec))
                yield data, stored.tell
        except OSError as error:
            raise DataError(f"{self} cannot be read: {error}. Check it, or copy it again.") from error

    def create(self) -> IO[bytes]:
        return self._path.open("wb")

    def write_text(self, text: str) -> None:
        self._path.write_text(text, encoding="utf-8")

    def remove(self) -> None:
        self._path.unlink()

    @contextmanager
    def written_atomically(self) -> Iterator["File"]:
        """A temporary file that replaces this one only if the block succeeds."""
        temporary = self._path.with_name(f".{self.name}.{os.getpid()}.unfinished")
        with writing(self):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            try:
                yield File(temporary)
                with temporary.open("rb") as written:
                    os.fsync(written.fileno())
                temporary.replace(self._path)
            finally:
                temporary.unlink(missing_ok=True)


class Folder(_Entry):
    def exists(self) -> bool:
        return self._path.is_dir()

    def file(self, name: str) -> File:
        return File(self._path / name)

    def folder(self, name: str) -> "Folder":
        return Folder(self._path / name)

    def files(self, recursive: bool = False) -> list[File]:
        paths = self._path.rglob("*") if recursive else self._path.iterdir()
        return [File(path) for path in paths if not path.is_dir()]

    def folders(self) -> list["Folder"]:
        with os.scandir(self._path) as entries:
            return [Folder(entry.path) for entry in entries if entry.is_dir()]

    def walk(self, is_stray: Callable[[str], bool]) -> Iterator[tuple["Folder", list[str]]]:
        """This folder and, in sorted order, those within it that are not stray, each with the names of its files."""
        visited = set()
        for folder, inner, names in os.walk(self._path, followlinks=True):
            # A link back to a folder above would be walked for ever.
            visited.add(os.path.realpath(folder))
            wanted = (name for name in inner if not is_stray(name))
            inner[:] = sorted(name for name in wanted if os.path.realpath(f"{folder}/{name}") not in visited)
            yield Folder(folder), names

    def scratch_file(self) -> IO[bytes]:
        """A nameless file on this folder's disk, which is gone once it is closed."""
        return tempfile.TemporaryFile(dir=self._path)
