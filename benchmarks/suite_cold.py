"""Tokens from a cold disk: rows of 1024, batches of 64, shuffled."""

import gc
import os
import statistics
import time
from itertools import islice

from harness import table, torch_loader, with_spread, workers
from suite_stores import write_mds
from suite_tokens import BATCH, FILES, LENGTH, H5pyRows, as_batch, file_tokens, our_loader

# Of a smaller corpus, the kernel's read-ahead would soon have cached nearly all.
ROWS_A_FILE, COLD_ROWS = 1 << 18, 1 << 15


def prepare(folder):
    import h5py
    import numpy as np

    write_mds(folder / "mds")
    (folder / "hdf5").mkdir()
    for index in range(FILES):
        with h5py.File(folder / f"hdf5/{index}.h5", "w") as file:
            file["data"] = np.resize(file_tokens(index), ROWS_A_FILE * LENGTH)


def disk_bytes():
    import psutil

    return sum(process.io_counters().read_bytes for process in [psutil.Process(), *psutil.Process().children()])


def cold_start(name, folder, make_batches):
    rates, sizes = [], []
    for _ in range(5):
        # Pages that are still mapped cannot be dropped.
        gc.collect()
        for path in folder.iterdir():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before, began = disk_bytes(), time.perf_counter()
        batches = make_batches()
        rows = sum(islice(batches, COLD_ROWS // BATCH))
        rates.append(rows / (time.perf_counter() - began))
        sizes.append((disk_bytes() - before) / (2 * LENGTH * rows))
        del batches
    return {
        "Loader": name,
        "Rows a second": with_spread(rates, ",.0f"),
        "Bytes read ÷ used": round(statistics.median(sizes), 1),
    }


COLD = f"A cold disk: opening 4 GiB of HDF5 or 1 GiB of MDS, and {COLD_ROWS:,} rows"


@table(COLD, settings=[{"name": name, "order": order} for name in ("hdf5", "mds") for order in ("full", "blocks")])
def ours_cold(folder, name, order):
    import loaderspec.datasets.tokens  # noqa: F401

    def batches():
        return (BATCH for _ in our_loader(folder / name, max_seq_len=LENGTH, order=order))

    return cold_start(f'loaderspec, {name.upper()}, order="{order}"', folder / name, batches)


@table(COLD, settings=workers(0, 2, 8))
def h5py_cold(folder, workers):
    import h5py  # noqa: F401
    import numpy as np
    import torch  # noqa: F401

    def batches():
        rows = H5pyRows(folder / "hdf5", ROWS_A_FILE, flat=True)
        return map(as_batch, torch_loader(rows, BATCH, workers, collate_fn=np.stack))

    return cold_start(f"h5py per row, workers={workers}", folder / "hdf5", batches)
