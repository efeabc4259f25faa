"""Text that has been tokenised once, kept in the cache as flat arrays with offsets."""

import json
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from tqdm import tqdm

from loaderspec._errors import DataError
from loaderspec._formats.arrays import map_file
from loaderspec._formats.records import TableReader
from loaderspec._storage.cache import cached
from loaderspec._storage.finding import cache_key, fingerprint_files, name_files
from loaderspec.specs._batch.joining import ragged_places

_STORE_VERSION = 1


class Flat(NamedTuple):
    """Rows of different lengths, end to end."""

    values: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[Sequence[Any]], dtype: Any = np.int32) -> "Flat":
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return cls(np.fromiter(chain.from_iterable(rows), dtype, int(lengths.sum())), lengths)

    def padded(self, pad: Any, width: int | None = None, dtype: Any = np.int64, left: bool = False) -> np.ndarray:
        width = int(self.lengths.max()) if width is None else width
        used = np.arange(width) < self.lengths[:, None]
        out = np.full(used.shape, pad, dtype)
        out[used[:, ::-1] if left else used] = self.values
        return out

    def padded_batches(
        self, sizes: Sequence[int], pad: Any, dtype: Any = np.int64, left: bool = False
    ) -> list[np.ndarray]:
        """Batches of `sizes` rows, each padded to its own longest, for the NumPy calls of one."""
        firsts = np.cumsum(sizes) - sizes
        widths = np.maximum.reduceat(self.lengths, firsts)
        row_widths = np.repeat(widths, sizes)
        ends = np.cumsum(row_widths)
        starts = ends - row_widths
        out = np.full(ends[-1], pad, dtype)
        out[ragged_places(ends - self.lengths if left else starts, self.lengths)[0]] = self.values
        shapes = zip(starts[firsts].tolist(), sizes, widths.tolist())
        return [out[start : start + rows * width].reshape(rows, width) for start, rows, width in shapes]


class Ragged:
    """One column of a store. It is mapped in each process on first use."""

    def __init__(self, stem: Path, dtype: str) -> None:
        self.stem, self.dtype = stem, dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return Ragged, (self.stem, self.dtype)

    @cached_property
    def offsets(self) -> np.ndarray:
        return map_file(Path(f"{self.stem}.offsets")).view(np.int64)

    @cached_property
    def values(self) -> np.ndarray:
        size = int(self.offsets[-1]) * np.dtype(self.dtype).itemsize
        return map_file(Path(f"{self.stem}.values"), size).view(self.dtype)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def bounds(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows' starts and lengths."""
        starts = self.offsets[rows]
        return starts, self.offsets[rows + 1] - starts

    def _around(self, starts: np.ndarray, width: int) -> np.ndarray:
        """`width` values from each start, running on into the next rows. The caller pads over those."""
        if not len(self.values):
            return np.zeros((len(starts), width), self.dtype)
        if starts.min() >= 0 and starts.max() + width <= len(self.values):
            return sliding_window_view(self.values, width)[starts]
        return self.values.take(starts[:, None] + np.arange(width), mode="clip")

    def padded(
        self, rows: np.ndarray, pad: Any, width: int | None = None, dtype: Any = np.int64, left: bool = False
    ) -> np.ndarray:
        starts, lengths = self.bounds(rows)
        width = int(lengths.max()) if width is None else width
        out = self._around(starts + lengths - width if left else starts, width).astype(dtype)
        if lengths.min() < width:
            beyond = np.arange(width) >= lengths[:, None]
            out[beyond[:, ::-1] if left else beyond] = pad
        return out


Blocks = Callable[[TableReader, dict[str, Any]], Iterable[Mapping[str, Flat]]]


class Store:
    """The columns that `blocks(reader, facts)` yields for these files and options, and the facts that it adds."""

    def __init__(self, files: Sequence[Path], options: Any, blocks: Blocks, encoding: str = "utf-8") -> None:
        self.files = list(files)
        key = [_STORE_VERSION, cache_key(files), options, encoding]
        folder = cached("text", key, lambda unfinished: self._build(unfinished, blocks, encoding))
        record = json.loads((folder / "store.json").read_text())
        self.facts = record["facts"]
        self.columns = {
            name: Ragged(folder / str(at), dtype) for at, (name, dtype) in enumerate(record["dtypes"].items())
        }
        self.report(record["notes"])

    def __getitem__(self, name: str) -> Ragged:
        return self.columns[name]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    @property
    def place(self) -> str:
        return name_files(self.files)

    @cached_property
    def content(self) -> str:
        return fingerprint_files(self.files)

    def report(self, notes: Mapping[str, int]) -> None:
        if counted := [f"{count} {what}" for what, count in notes.items() if count]:
            warnings.warn(f"{self.place}: {'; '.join(counted)}.", stacklevel=4)

    def _build(self, folder: Path, blocks: Blocks, encoding: str) -> None:
        facts: dict[str, Any] = {}
        dtypes: dict[str, str] = {}
        total = sum(file.stat().st_size for file in self.files)
        with ExitStack() as stack:
            bar = stack.enter_context(tqdm(total=total, unit="B", unit_scale=True, desc="Tokenising", delay=1))
            reader, ends = TableReader(encoding, bar.update), {}
            outputs: dict[str, list[Any]] = {}
            for block in blocks(reader, facts):
                for name, (values, lengths) in block.items():
                    if name not in outputs:
                        stem, dtypes[name], ends[name] = folder / str(len(outputs)), values.dtype.name, 0
                        outputs[name] = [
                            stack.enter_context(open(f"{stem}.{kind}", "wb")) for kind in ("values", "offsets")
                        ]
                        outputs[name][1].write(bytes(8))
                    outputs[name][0].write(np.ascontiguousarray(values, dtypes[name]).data)
                    outputs[name][1].write((ends[name] + np.cumsum(lengths, dtype=np.int64)).data)
                    ends[name] += len(values)
        if not any(ends.values()):
            raise DataError(f"{self.place} holds no rows of text. Check the path and the columns.")
        (folder / "store.json").write_text(json.dumps({"dtypes": dtypes, "facts": facts, "notes": reader.notes}))
