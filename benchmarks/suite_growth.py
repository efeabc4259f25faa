"""Costs that could grow out of hand: opening CSV, a first epoch, many categories, a long line and many sources."""

import time
from statistics import median

from harness import memory, ratio_in_turns, reset_peak, table, use_empty_cache, with_spread

SOURCES = 20


def prepare(folder):
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet as pq
    import suite_tables

    suite_tables.prepare(folder)
    random, rows = np.random.default_rng(0), 900_000
    columns = {f"id{index}": random.integers(0, 10 ** (2 + index % 4), rows) for index in range(8)}
    columns |= {f"x{index}": random.normal(size=rows).round(6) for index in range(8)}
    columns["city"] = np.array(["Lima", "Oslo", "Washington, D.C.", "Rome"])[random.integers(0, 4, rows)]
    pyarrow.csv.write_csv(pa.table(columns), folder / "a.csv")
    for count in 100_000, 1_000_000:
        ids = pa.array(random.permutation(count)).cast(pa.string())
        pq.write_table(pa.table({"user": ids}), folder / f"{count}.parquet", row_group_size=20_000)
    (folder / "words.txt").write_text("[PAD] [UNK] [CLS] [SEP] [MASK] the film was good".replace(" ", "\n"))
    for size in 10, 30:
        (folder / f"{size}.txt").write_text("the film was good " * (size * 10**6 // 18))


def seconds(function, clock=time.perf_counter):
    began = clock()
    function()
    return clock() - began


def in_turns(label, ours, theirs, peer):
    own, other = zip(*((seconds(ours), seconds(theirs)) for _ in range(5)))
    return {
        "Work": label,
        "Seconds": with_spread(own, ".2f"),
        "Beside": peer,
        "Its seconds": with_spread(other, ".2f"),
        "Our rate ÷ its": ratio_in_turns(other, own),
    }


def epoch(spec, size):
    from loaderspec import Loader

    with Loader(spec, size) as loader:
        return sum(1 for _ in loader)


@table("Tables, from opening")
def csv(folder):
    import pyarrow.csv
    import pyarrow.parquet as pq

    from loaderspec import Loader
    from loaderspec.datasets import tabular

    def ours():
        use_empty_cache(folder)
        with Loader(tabular.spec(folder / "a.csv", transforms=[tabular.Categorify()]), 4096) as loader:
            loader.peek()

    def arrow():
        pq.write_table(pyarrow.csv.read_csv(folder / "a.csv"), folder / "arrow.parquet")

    label = f"{(folder / 'a.csv').stat().st_size >> 20} MiB of CSV, to the first batch"
    return in_turns(label, ours, arrow, "Arrow's read and Parquet write")


@table("Tables, from opening")
def lists(folder):
    import suite_tables

    from loaderspec.datasets import tabular

    return in_turns(
        "Parquet with a list column, a whole epoch",
        lambda: epoch(tabular.spec(folder / "lists"), suite_tables.BATCH),
        lambda: sum(suite_tables.decoding(folder / "lists")()),
        "Arrow's bare decode, on all cores",
    )


@table("Categorify on ids that all differ", settings=[{"count": 100_000}, {"count": 1_000_000}], is_repeated=True)
def categories(folder, count):
    from loaderspec.datasets import tabular

    specs = (tabular.spec(folder / f"{count}.parquet", transforms=[tabular.Categorify()]) for _ in range(3))
    spent = median(seconds(lambda spec=spec: epoch(spec, 8192), time.process_time) for spec in specs)
    return {"Ids": f"{count:,}", "CPU seconds of a first epoch": round(spent, 3)}


@table("bert on one long line", settings=[{"size": 10}, {"size": 30}])
def long_line(folder, size):
    from loaderspec.datasets import bert

    before = reset_peak()
    bert.spec(folder / f"{size}.txt", vocab_file=folder / "words.txt", max_seq_len=128)
    return {"The line, MB": size, "Peak memory added, MiB": round(memory("VmHWM") - before)}


@table(
    f"A mixture of {SOURCES} Parquet files, each 120 MiB when decoded",
    settings=[{"shared": False}, {"shared": True}],
    is_repeated=True,
)
def many_sources(folder, shared):
    from itertools import islice

    from loaderspec import Loader
    from loaderspec._formats import budget
    from loaderspec.datasets import mixture, tabular

    budget.BUDGET_BYTES = budget.BUDGET_BYTES if shared else 1 << 40
    before = reset_peak()
    sources = [tabular.spec(folder / f"large/{index}.parquet") for index in range(SOURCES)]
    batches = iter(Loader(mixture.spec(sources, weights=[1] * SOURCES), 16_384))
    opening = seconds(lambda: next(batches))
    rate = 60 * 16_384 / seconds(lambda: sum(1 for _ in islice(batches, 60)))
    return {
        "Budget": "shared" if shared else "none",
        "Peak memory added, MiB": round(memory("VmHWM") - before),
        "First batch, s": round(opening, 1),
        "Rows a second": round(rate),
    }
