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
from loaderspec._storage import cold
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

    [warm], [(from_disk, size)] = on_ranks(1, read), on_ranks(1, read_cold)
    assert from_disk == warm == ids[[row[0] for row in warm]].tolist()
    if not size:
        pytest.skip("The temporary folder is in memory")
    assert size <= 3 * len(from_disk) * ids[0].nbytes


@pytest.mark.parametrize("call", [cold._PROCESS_MADVISE, 1000], ids=["at once", "where that is refused"])
def test_just_the_ranges_that_are_asked_for_are_read(tmp_path, call):
    def read():
        cold._PROCESS_MADVISE, cold._FEWEST_RANGES_ASKED = call, 1
        with open(tmp_path / "a", "wb") as file:
            file.write(bytes(8 << 20))
            file.flush()
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        cold.ask_for(str(tmp_path / "a"), [0], [0])
        before = bytes_read()
        cold.ask_for(str(tmp_path / "a"), [7 << 20, 5000, 1 << 20], [9 << 20, 5001, 3 << 20])
        return bytes_read() - before

    [size] = on_ranks(1, read)
    if not size:
        pytest.skip("The temporary folder is in memory")
    assert size == pytest.approx(3 << 20, abs=32 << 10)
