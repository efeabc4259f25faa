"""Shards from the formats' real writers."""

import numpy as np
from PIL import Image


def write_mds(folder, columns, rows, **options):
    from streaming import MDSWriter

    with MDSWriter(out=str(folder), columns=columns, **options) as writer:
        for row in rows:
            writer.write(row)
    return folder


def write_mds_tokens(folder, ids, **options):
    return write_mds(folder, {"tokens": f"ndarray:{ids.dtype}"}, ({"tokens": row} for row in ids), **options)


def write_tars(folder, rows, a_tar, suffix=".tar"):
    """As 00.tar, 01.tar and so on."""
    from webdataset import ShardWriter

    folder.mkdir(exist_ok=True)
    with ShardWriter(f"{folder}/%02d{suffix}", maxcount=a_tar, verbose=0, mtime=0) as writer:
        for number, row in enumerate(rows):
            writer.write({"__key__": f"{number:05}", **row})
    return folder


def numbered_ids(rows, length, first=0):
    """Each row begins with its number."""
    ids = np.random.default_rng(first).integers(0, 50_000, (rows, length), dtype=np.int32)
    ids[:, 0] = first + np.arange(rows)
    return ids


def plain(value):
    """A decoded value in a form that can be compared."""
    if isinstance(value, list):
        return list(map(plain, value))
    is_array = isinstance(value, (np.ndarray, np.generic, Image.Image))
    return (np.asarray(value).dtype, np.asarray(value).tolist()) if is_array else value
