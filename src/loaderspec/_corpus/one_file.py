"""Packs a corpus into a single file, by way of a hidden folder of shards, from which a second attempt goes on."""

from collections.abc import Iterator, Sequence

import h5py
import numpy as np

from loaderspec._corpus.folder import MANIFEST, Listed, parsed_manifest
from loaderspec._corpus.hdf5 import (
    FILE_VERSION,
    ORIGINS,
    VOCABULARY,
    read_files,
    write_attributes,
    write_json,
    write_origins,
    write_tokens,
)
from loaderspec._corpus.packing import Packed, pack_folder
from loaderspec._corpus.shards import Packing
from loaderspec._errors import DataError, WriteError, cannot_write
from loaderspec._storage import File, Folder
from loaderspec._tasks import Workers

# After an error, the shards of less input than this are not worth keeping.
_KEPT_FROM_BYTES = 16 << 20
_COPIED_ROWS = 1 << 20


def pack_file(packing: Packing, output: File, workers: Workers) -> Packed:
    with output.written_atomically() as temporary:
        folder = temporary.parent.folder(f".{output.name}.shards")
        try:
            packed = pack_folder(packing, folder, workers, overwrite=True)
        except DataError as error:
            if sum(file.size for file in packing.files) < _KEPT_FROM_BYTES:
                folder.remove()
            if isinstance(error, WriteError) and error.errno:
                # The shards are hidden, so it names the file that was asked for.
                raise cannot_write(output, error) from error
            raise
        _join(packing, folder, list(parsed_manifest(folder.file(MANIFEST)).shards.values()), temporary)
    folder.remove()
    return packed


def _join(packing: Packing, folder: Folder, shards: Sequence[Listed], output: File) -> None:
    """Writes a local folder's shards as one file."""
    tokenizer = packing.tokenizer
    files: dict[tuple[str, ...], int] = {}

    def opened() -> Iterator[tuple[Listed, h5py.File]]:
        for shard in shards:
            with h5py.File(folder.file(shard.name).local_path()) as file:
                yield shard, file

    def pieces(array: h5py.Dataset) -> Iterator[np.ndarray]:
        return (array[start : start + _COPIED_ROWS] for start in range(0, len(array), _COPIED_ROWS))

    def origins() -> Iterator[np.ndarray]:
        tokens_before = 0
        for shard, file in opened():
            numbers = np.array([files[tuple(named)] for named in read_files(file)], np.int64)
            for rows in pieces(file[ORIGINS]["documents"]):
                yield np.stack(
                    [rows[:, 0] + tokens_before, numbers[rows[:, 1]], rows[:, 2] + shard.lines_before], axis=1
                )
            tokens_before += shard.tokens

    for named in (named for _, file in opened() for named in read_files(file)):
        files.setdefault(tuple(named), len(files))
    with h5py.File(output.local_path(), "w") as whole:
        tokens = (piece for _, file in opened() for piece in pieces(file["data"]))
        write_tokens(whole, sum(shard.tokens for shard in shards), tokenizer.dtype, tokens)
        write_attributes(whole, FILE_VERSION, tokenizer.attributes)
        if tokenizer.vocabulary:
            write_json(whole, VOCABULARY, tokenizer.vocabulary)
        write_origins(whole, list(files), origins())
