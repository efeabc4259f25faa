"""Reads from a disk, counted by the kernel."""

import os
import re
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from support import on_ranks, write_h5
from writers import numbered_ids, write_mds_tokens

from loaderspec import Loader
from loaderspec.datasets import tokens

WRITERS = {
    "npy": lambda folder, ids: np.save(folder / "a.npy", ids.ravel()),
    "hdf5": lambda folder, ids: write_h5(folder / "a.h5", data=ids.ravel()),
    "mds": write_mds_tokens,
}


def bytes_read():
    return int(re.search(r"\nread_bytes: (\d+)", Path("/proc/self/io").read_text())[1])


@pytest.mark.parametrize("name", WRITERS)
def test_a_cold_read_takes_little_more_than_its_rows(tmp_path, name):
    ids = numbered_ids(4096, 2048)
    WRITERS[name](tmp_path, ids)

    def read():
        loader = Loader(tokens.spec(tmp_path, max_seq_len=2048), 16, prefetch_factor=0)
        return [row for batch in islice(loader, 8) for row in batch["input_ids"].tolist()]

    def read_cold():
        loader = Loader(tokens.spec(tmp_path, max_seq_len=2048), 16, prefetch_factor=0)
        loader.state_dict()
        for path in tmp_path.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before = bytes_read()
        return [row for batch in islice(loader, 8) for row in batch["input_ids"].tolist()], bytes_read() - before

    [warm], [(cold, size)] = on_ranks(1, read), on_ranks(1, read_cold)
    assert cold == warm == ids[[row[0] for row in warm]].tolist()
    if not size:
        pytest.skip("The temporary folder is in memory")
    assert size <= 3 * len(cold) * ids[0].nbytes
