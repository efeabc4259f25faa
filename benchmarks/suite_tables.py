"""Parquet: 40 columns in row groups of 100,000, batches of 16,384, shuffled."""

import os

from harness import contender, memory, passes, table, with_spread

BATCH, GROUP, FILE_ROWS = 16_384, 100_000, 500_000
PLAIN, LISTS = "Parquet, 40 columns, batch 16,384", "Parquet, 40 columns, one a list"


def prepare(folder):
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    random = np.random.default_rng(0)
    columns = {f"id{index}": random.zipf(1.3, FILE_ROWS) % 10 ** (2 + index % 4) for index in range(26)}
    columns |= {f"x{index}": random.random(FILE_ROWS, np.float32) for index in range(13)}
    offsets = np.cumsum(np.append(0, random.integers(0, 9, FILE_ROWS)))
    history = pa.ListArray.from_arrays(offsets, random.integers(0, 10_000, offsets[-1]))
    for name, last, files in ("plain", random.integers(0, 2, FILE_ROWS), 8), ("lists", history, 8):
        (folder / name).mkdir()
        pq.write_table(pa.table({**columns, "last": last}), folder / name / "0.parquet", row_group_size=GROUP)
        for index in range(1, files):
            os.link(folder / name / "0.parquet", folder / name / f"{index}.parquet")
    (folder / "large").mkdir()
    for index in range(80):
        os.link(folder / "plain/0.parquet", folder / "large" / f"{index}.parquet")
    pq.write_table(
        pa.table({"x": np.arange(4 * 10**6), "y": np.arange(4 * 10**6) >= 1_300_000}),
        folder / "sorted.parquet",
        row_group_size=50_000,
    )


def our_loader(path, **options):
    from loaderspec import Loader
    from loaderspec.datasets import tabular

    return Loader(tabular.spec(path), BATCH, **options)


def merlin_loader(path, parts):
    from merlin.dataloader.torch import Loader
    from merlin.io import Dataset

    loader = Loader(Dataset(str(path), engine="parquet", cpu=True), BATCH, shuffle=True, parts_per_chunk=parts)
    return passes(loader, lambda batch: len(batch[0]["x0"]))


def decoding(path):
    import pyarrow.parquet as pq

    files = [pq.ParquetFile(file) for file in sorted(path.iterdir())]
    return lambda: (len(file.read_row_group(group)) for file in files for group in range(file.num_row_groups))


@contender(PLAIN, "loaderspec")
def ours(folder):
    return passes(our_loader(folder / "plain"), BATCH)


@contender(PLAIN, "Merlin on CPU", "merlin", [{"parts": 1}, {"parts": 2}])
def merlin(folder, parts):
    return merlin_loader(folder / "plain", parts)


@contender(LISTS, "loaderspec")
def ours_with_lists(folder):
    return passes(our_loader(folder / "lists"), BATCH)


@contender(LISTS, "Limit: Arrow's bare decode, on all cores")
def arrow(folder):
    return decoding(folder / "lists")


@table(
    "Parquet: memory and decoding",
    settings=[
        {"name": "plain", "world": 1},
        {"name": "large", "world": 1},
        {"name": "plain", "world": 8},
        {"name": "large", "world": 8},
    ],
)
def scaling(folder, name, world):
    from loaderspec.datasets._tables.sources import ParquetTable

    decoded, read = [], ParquetTable.read
    ParquetTable.read = lambda self, block, columns: decoded.append(block) or read(self, block, columns)
    loader = our_loader(folder / name, rank=world // 2, world_size=world)
    for _ in loader:
        pass
    rows = len(loader.dataset)
    return {
        "Rows": f"{rows:,}",
        "Ranks": world,
        "Peak memory of one, MiB": round(memory("VmHWM")),
        "Bytes it decodes": f"{len(decoded) * GROUP / rows:.0%}",
    }


@table(
    "Parquet: operations on 4 million rows",
    settings=[{"name": name} for name in ("bare", "split", "balanced", "concat", "mapped")],
)
def operations(folder, name):
    import time

    from loaderspec import Loader
    from loaderspec.datasets import concat, mapped, split, tabular, weighted

    def table_of(files="*"):
        return tabular.spec(folder / f"plain/{files}.parquet", labels="last")

    def training_part():
        return split.spec(table_of(), fractions=[0.9, 0.1], part=0, stratify="last")

    label, make = {
        "bare": ("the bare table", table_of),
        "split": ("a stratified 90 % split", training_part),
        "balanced": ("that, balanced over 100 classes", lambda: weighted.spec(training_part(), balance_by="id0")),
        "concat": ("a concat of its halves", lambda: concat.spec([table_of("[0-3]"), table_of("[4-7]")])),
        "mapped": ("mapped, by batch", lambda: mapped.spec(table_of(), function=tuple, batched=True)),
    }[name]

    def rate(loader):
        began = time.perf_counter()
        return BATCH * sum(1 for _ in loader) / (time.perf_counter() - began)

    began = time.perf_counter()
    loader = Loader(make(), BATCH)
    opening = time.perf_counter() - began
    rate(loader)
    peak, bare = memory("VmHWM"), Loader(table_of(), BATCH)
    return {
        "Spec": label,
        "Opening, s": round(opening, 2),
        "Rate ÷ the bare table's": with_spread([rate(loader) / rate(bare) for _ in range(5)], ".2f"),
        "Peak memory, MiB": round(peak),
    }


@table("Mixing on a file sorted by label", settings=[{"window": window} for window in (1, 4, 16, 64)])
def mixing(folder, window):
    import numpy as np

    from loaderspec import Loader
    from loaderspec.datasets import tabular

    loader = Loader(tabular.spec(folder / "sorted.parquet", labels="y", window=window), BATCH)
    errors = np.abs([float(labels.float().mean()) - 0.675 for _, labels in loader.epochs(3)])
    return {
        "Window": window,
        "A batch's positive share, less the file's: mean": f"{errors.mean():.3f}",
        "Worst": f"{errors.max():.3f}",
    }
