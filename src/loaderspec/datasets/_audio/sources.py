"""Where clips lie: in files that a manifest or class folders give, or in a column of MDS, tars or Parquet."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from loaderspec import extend
from loaderspec.extend import DataError, DataloaderSpec

_SUFFIXES = (".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3")
_OTHER_SOUND = (".m4a", ".aac", ".wma", ".webm", ".mp4", ".sph", ".aiff", ".aif", ".au")
_TARS, _PARQUET = (".tar", ".tar.gz", ".tgz", ".tar.zst"), (".parquet", ".pq")
_MANIFESTS = ("metadata.csv", "metadata.jsonl", "metadata.tsv")
_USUAL_COLUMNS = ("audio", "audio_filepath", "path", "file_name", "wav_filename", "filename", "file", "wav")
_STARTS = ("offset", "start", "start_time")
_PARQUET_PAGE_BYTES = 1 << 20


class Columns(NamedTuple):
    """The columns that the user has named. `start` is False to confirm that there is none."""

    audio: str | int
    text: str | int | None
    label: str | int | None
    start: str | int | bool | None
    end: str | int | None
    duration: str | int | None


class Source(NamedTuple):
    """A spec whose samples are dicts that hold a clip's bytes.

    Attributes:
        audio, text: The fields that have those bytes, and the transcript.
        labels: Gives each row's label as text, if there are labels.
        segments: For each row, the seconds at which it starts and stops in its file, if it is only a part of that.
        first_without_text: Where a manifest has its first empty transcript, if it has one.
    """

    spec: DataloaderSpec
    audio: str
    text: str | None = None
    labels: Callable[[], Any] | None = None
    segments: np.ndarray | None = None
    first_without_text: str | None = None


def open_source(
    path: extend.Paths, columns: Columns, root: Any, suffix: str, reading: extend.TextOptions, order: Any
) -> Source:
    first = str(path if isinstance(path, (str, os.PathLike)) else next(iter(path), ""))
    name = _telling_name(extend.Folder(first)) if not first.lower().endswith(_TARS) else first
    if name in _MANIFESTS and extend.Folder(first).exists():
        path = str(extend.Folder(first).file(name))
    if name.lower().endswith(_SUFFIXES + _OTHER_SOUND):
        open_it = partial(_class_folders, path, columns)
    elif name == "index.json" or name.lower().endswith(_TARS):
        open_it = partial(_shards, path, columns, order, name == "index.json")
    elif name.lower().endswith(_PARQUET) and _holds_bytes(path, str(columns.audio)):
        open_it = partial(_parquet, path, columns, order)
    else:
        extend.refuse_idle_options("to a file for each clip", order=order)
        return _manifest(extend.Listing(path, reading), columns, root, suffix)
    of_a_manifest = {"root": root, "suffix": suffix, "start_col": columns.start, "end_col": columns.end}
    extend.refuse_idle_options("without a manifest", **of_a_manifest, duration_col=columns.duration)
    reading.refuse_unless_delimited(())
    return open_it()


def _telling_name(folder: extend.Folder) -> str:
    """Returns the name of a file that shows what a folder holds, or the path's own if it is no folder."""
    for _, names in folder.walk(lambda name: name.startswith((".", "_"))) if folder.exists() else ():
        for kind in _TARS, ("index.json",), _MANIFESTS, _PARQUET, _SUFFIXES + _OTHER_SOUND:
            if found := [name for name in sorted(names) if name.lower().endswith(kind) and not name.startswith(".")]:
                return found[0]
    return folder.name


class _Files(extend.Dataset):
    """The bytes of a file for each row, with its transcript."""

    stored_in: extend.ListedFiles
    is_random = False

    def __init__(self, files: extend.ListedFiles, listing: extend.Listing | None, texts: Any, are_long: bool) -> None:
        self.stored_in, self._listing, self._texts, self._are_long = files, listing, texts, are_long

    def __len__(self) -> int:
        return len(self.stored_in)

    def samples(self, rows: extend.Rows) -> Iterator[dict[str, Any]]:
        for row in rows.indices.tolist():
            file = self.stored_in[row]
            # What is mapped is read only where it is used. A scan in order needs only the headers.
            data = file.mapped() if self._are_long or rows.in_order else file.read_as_array()
            yield {"audio": data, "text": None if self._texts is None else self._texts[row].as_py()}

    @property
    def traits(self) -> extend.Traits:
        return extend.Traits(values_of=self._values_of)

    def _values_of(self, name: str) -> np.ndarray | None:
        if self._listing is None or self._listing.first_of([name]) is None:
            return None
        return self._listing.read([name])[0].to_numpy(zero_copy_only=False)

    def stored_files(self) -> Sequence[extend.File]:
        return () if self._listing is None else self._listing.files

    def fingerprint(self) -> dict[str, Any]:
        return {"content": extend.digest([extend.fingerprint_files(self.stored_files()), self.stored_in.fingerprint()])}


def _spec_of(dataset: extend.Dataset) -> DataloaderSpec:
    return dataset.as_spec(shuffle=False, drop_last=False)


def _class_folders(path: extend.Paths, columns: Columns) -> Source:
    extend.refuse_idle_options(
        "to folders of clips, which have no columns", text_col=columns.text, label_col=columns.label
    )
    files = extend.find_files(path, _SUFFIXES, _OTHER_SOUND)
    root = files[0].parent
    if isinstance(path, (str, os.PathLike)) and extend.Folder(path).exists():
        root = extend.Folder(path).absolute()
    while any(file.parts_below(root) is None for file in files):
        root = root.parent
    parts = [file.parts_below(root) or () for file in files]
    loose = [file for file, own in zip(files, parts) if len(own) == 1]
    if 0 < len(loose) < len(files):
        raise DataError(f"{loose[0]} is in no class's folder, as other clips are. Move it, or list them in a manifest.")
    if not loose and len({own[0] for own in parts}) == 1:
        raise DataError(
            f"All clips lie in {root.folder(parts[0][0])}, which would be the only class. Give a manifest with their "
            "labels, or that folder's own path."
        )
    dataset = _Files(extend.ListedFiles(root, list(map("/".join, parts))), None, None, are_long=False)
    return Source(_spec_of(dataset), "audio", labels=(lambda: [own[0] for own in parts]) if len(parts[0]) > 1 else None)


def _manifest(listing: extend.Listing, columns: Columns, root: Any, suffix: str) -> Source:
    if columns.audio == "audio":
        columns = columns._replace(audio=listing.first_of(_USUAL_COLUMNS) or "audio")
    if columns.start is None and (start := listing.first_of(_STARTS)):
        raise DataError(
            f"{listing} has the column {start!r}, so a row may be only a part of its file. Set start_col={start!r} "
            "with end_col or duration_col, in seconds; or to read the files whole, start_col=False."
        )
    if columns.end is not None and columns.duration is not None:
        raise DataError("Give either end_col or duration_col.")
    named = {role: name for role, name in columns._asdict().items() if name is not None and name is not False}
    cells = dict(zip(named, listing.read(list(named.values()))))
    files = extend.ListedFiles(listing.folder if root is None else extend.Folder(root), cells["audio"], suffix)
    files.refuse_if_absent(listing, "Give root, the folder that the paths lead from, or a suffix such as '.wav'")
    segments = _segments(cells, listing)
    dataset = _Files(files, listing, cells.get("text"), are_long=segments is not None)
    labels = (lambda: cells["label"]) if "label" in cells else None
    if "text" not in cells:
        return Source(_spec_of(dataset), "audio", None, labels, segments)
    empty = cells["text"].index("").as_py()
    return Source(_spec_of(dataset), "audio", "text", labels, segments, listing.locate(empty) if empty >= 0 else None)


def _segments(cells: dict[str, Any], listing: extend.Listing) -> np.ndarray | None:
    def seconds(role: str) -> np.ndarray:
        found = np.empty(len(cells[role]))
        for row, text in enumerate(cells[role].to_pylist()):
            try:
                found[row] = float(text)
            except ValueError:
                found[row] = np.nan
        for row in np.flatnonzero(~(found >= 0) | np.isinf(found))[:1].tolist():
            raise DataError(f"{listing.locate(row)}: its {role} is {cells[role][row].as_py()!r}. Give it in seconds.")
        return found

    if not cells.keys() & {"start", "end", "duration"}:
        return None
    starts = seconds("start") if "start" in cells else np.zeros(len(cells["audio"]))
    stops = (
        starts + seconds("duration") if "duration" in cells else seconds("end") if "end" in cells else starts + np.inf
    )
    return np.stack([starts, stops], axis=1)


def _shards(path: extend.Paths, columns: Columns, order: Any, is_mds: bool) -> Source:
    from loaderspec.datasets import mds, webdataset

    audio, text = str(columns.audio), None if columns.text is None else str(columns.text)
    audio = ";".join(suffix[1:] for suffix in _SUFFIXES) if audio == "audio" and not is_mds else audio

    def opened(*names: str | None) -> DataloaderSpec:
        # `json.text` is a key of the field `json`.
        fields = [name.partition(".")[0] if name.startswith("json.") else name for name in names if name is not None]
        return (mds if is_mds else webdataset).spec(path, columns=list(dict.fromkeys(fields)), order=order)

    def labels() -> list[str]:
        return _texts(opened(str(columns.label)).dataset, str(columns.label))

    return Source(opened(audio, text), audio, text, None if columns.label is None else labels)


def field_of(sample: dict[str, Any], name: str) -> Any:
    outer, _, key = name.partition(".")
    if name not in sample and not (isinstance(sample.get(outer), dict) and key in sample[outer]):
        raise DataError(f"it has no {name!r}")
    return sample[name] if name in sample else sample[outer][key]


def _texts(dataset: extend.Dataset, name: str) -> list[str]:
    def text(sample: dict[str, Any]) -> str:
        value = field_of(sample, name)
        return "" if value is None else str(value.item() if hasattr(value, "item") else value)

    return extend.row_values(dataset, text, "label_col").tolist()


def _holds_bytes(path: extend.Paths, column: str) -> bool:
    with pq.ParquetFile(extend.find_files(path, _PARQUET)[0].random_access(_PARQUET_PAGE_BYTES)) as opened:
        if column not in opened.schema_arrow.names or pa.types.is_string(opened.schema_arrow.field(column).type):
            return False
        first = next(opened.iter_batches(1, columns=[column]))[column][0].as_py()
    return isinstance(first.get("bytes") if isinstance(first, dict) else first, bytes)


class _ParquetColumns(extend.BlockFormat):
    """Some columns of each row group, as Python's values. Hugging Face's audio is a pair of bytes and a path."""

    suffixes = _PARQUET

    def __init__(self, names: Sequence[str]) -> None:
        self._names = list(dict.fromkeys(names))

    def blocks(self, file: extend.File) -> Iterable[extend.Block]:
        with pq.ParquetFile(file.random_access(_PARQUET_PAGE_BYTES)) as opened:
            footer, has = opened.metadata, opened.schema_arrow.names
        if lacking := [name for name in self._names if name not in has]:
            raise DataError(f"it has no column {lacking[0]!r}, but {', '.join(has)}")
        for number in range(footer.num_row_groups):
            group = footer.row_group(number)
            chunks = [group.column(at) for at in range(group.num_columns)]
            chunks = [chunk for chunk in chunks if chunk.path_in_schema.partition(".")[0] in self._names]
            starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
            stop = max(start + chunk.total_compressed_size for start, chunk in zip(starts, chunks))
            yield extend.Block(group.num_rows, min(starts), stop, (file, footer, number))

    def decode(self, data: bytes, block: extend.Block) -> dict[str, list[Any]]:
        file, footer, number = block.header
        with pq.ParquetFile(file.random_access(_PARQUET_PAGE_BYTES, [block[1:3]]), metadata=footer) as opened:
            columns = opened.read_row_group(number, self._names, use_threads=False).to_pydict()
        return {
            name: [cell.get("bytes") if isinstance(cell, dict) else cell for cell in cells]
            for name, cells in columns.items()
        }


def _parquet(path: extend.Paths, columns: Columns, order: Any) -> Source:
    audio, text, label = (None if name is None else str(name) for name in columns[:3])
    clips = extend.BlockDataset(path, _ParquetColumns(list(filter(None, [audio, text]))), order=order)

    def labels() -> list[str]:
        return _texts(extend.BlockDataset(path, _ParquetColumns([str(label)])), str(label))

    return Source(_spec_of(clips), str(audio), text, None if label is None else labels)
