"""Data that release 0.1 read wrongly. To record its states, run this on that release's source:

PYTHONPATH=<the release's checkout>/src:tests python tests/release/corrected_cases.py
"""

import gzip
import json
import tempfile
import warnings
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pyarrow
import released_inputs as inputs
from chatting import tiny_tokenizer, turns, write_chats
from released_digests import digest
from released_inputs import DATA, HERE
from writers import write_mds

from loaderspec import DataloaderSpec, Loader
from loaderspec.datasets import chat, filtered, hdf5, huggingface, imagefolder, split, tabular, tokens, translation

BATCH, STEPS = 4, 2


class Case(NamedTuple):
    """`make` takes a folder and options. A case that is refused goes on `as_before` with the changelog's `line`."""

    make: Callable
    says: str
    as_before: Callable | None = None
    line: str = ""
    is_strict: bool = True


def rows_of_tokens(folder, **options):
    rows = [{"tokens": row} for row in inputs.numbers("tokens", 20 * 16, 500).astype("i4").reshape(20, 16)]
    if not (folder / "mds").exists():
        write_mds(folder / "mds", {"tokens": "ndarray:int32"}, rows)
    return tokens.spec(folder / "mds", max_seq_len=8, **options)


def masked_tokens(folder):
    ids = inputs.numbers("tokens", 20 * 8, 500).astype("i4").reshape(20, 8)
    rows = [{"tokens": row, "loss_mask": row % 2} for row in ids]
    return tokens.spec(write_mds(folder, dict.fromkeys(rows[0], "ndarray:int32"), rows))


def sales(folder, **options):
    rows = [f"shop{row},{10 + row}" for row in range(30)]
    path = inputs.write_lines(folder / "sales.csv", ["shop,sold", *rows, f"Total,{sum(range(10, 40))}"])
    return tabular.spec(path, columns=["sold"], **options)


def parts_of_table(folder, files=None):
    (folder / "later").mkdir(exist_ok=True)
    lines = ["src\ttgt", *(f"w{row} w1\tw2 w{row}" for row in range(20))]
    inputs.write_lines(folder / "a.tsv", lines)
    (folder / "later/b.tsv.gz").write_bytes(gzip.compress("\n".join(lines).encode(), mtime=0))
    return translation.spec(files or folder, min_freq=1)


def numbered_arrays(_, path=DATA / "part-*.h5"):
    return hdf5.spec(path, keys="t")


def part_of(source, **options):
    return split.spec(source, fractions=[0.8, 0.2], part=0, **options)


def table(*transforms, **options):
    columns = {"x": np.arange(40.0), "city": [f"c{row}" for row in range(40)], "y": ["no", "yes"] * 20}
    return tabular.spec(pyarrow.table(columns), transforms=list(transforms), **options)


def cities(folder, **options):
    return part_of(table(tabular.Categorify("city"), columns=["city"]), **options)


def classes(folder, *columns):
    return table(tabular.Categorify(*columns), columns=["x"], labels="y")


def times(folder):
    moments = pyarrow.array(np.arange(30).astype("datetime64[s]"))
    return tabular.spec(pyarrow.table({"at": moments}), transforms=[tabular.Cast("int64", "at")])


def pictures(folder, extra=None, **options):
    inputs.picture_folder(folder, 30)
    if extra:
        (folder / "class0" / extra).write_bytes((folder / "class0/000.ppm").read_bytes())
    return imagefolder.spec(folder, crop_size=4, **options)


def partly_labelled(folder, **options):
    from datasets import ClassLabel, Dataset

    data = Dataset.from_dict({"x": range(30), "label": [-1, 0, 1] * 10})
    return huggingface.spec(data.cast_column("label", ClassLabel(names=["no", "yes"])), **options)


def chats(folder, **options):
    """Each answer's reasoning is taught now, and the first answer is not."""
    flagged = {"role": "assistant", "content": "no", "train": False}
    rows = [[*turns(f"q{n}"), flagged, *turns("r", "a")] for n in range(60)]
    rows = [[*row[:-1], row[-1] | {"reasoning_content": "so"}] for row in rows]
    return chat.spec(write_chats(folder / "chats.jsonl", rows), tokenizer=tiny_tokenizer(), max_seq_len=128, **options)


class OwnNoise:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 30

    def __getitem__(self, index):
        return index, self.generator.random()


CASES = {
    "packed arrays": Case(lambda _: hdf5.spec(DATA / "packed.nc", keys="t"), "decoded by their scale"),
    "loss mask": Case(masked_tokens, "masks that are stored beside tokens are honoured"),
    "own generator": Case(lambda _: DataloaderSpec(OwnNoise(), True, True), "seeded by row"),
    "statistics": Case(lambda _: part_of(table(tabular.Normalize("x"), columns=["x"])), "from the training part"),
    "times": Case(times, "counted in one unit"),
    "pixels": Case(pictures, "transparent"),
    "chats": Case(chats, "chats keep all of a row"),
    "long rows": Case(
        rows_of_tokens, "several windows", lambda folder: rows_of_tokens(folder, truncate=True), "truncate=True"
    ),
    "totals": Case(sales, "totals are no data", lambda folder: sales(folder, totals="keep"), 'totals="keep"'),
    "subfolders": Case(
        parts_of_table, "all of its data files", lambda folder: parts_of_table(folder, [folder / "a.tsv"]), "path"
    ),
    "categories": Case(cities, "training part alone", lambda folder: cities(folder, learn_from=[0, 1]), "learn_from"),
    "classes": Case(classes, "numbered from 0", lambda folder: classes(folder, "y"), "Categorify", is_strict=False),
    "other formats": Case(
        lambda folder: pictures(folder, "a.pnm"),
        "every format",
        lambda folder: pictures(folder, "a.pnm", exclude="*.pnm"),
        "exclude",
    ),
    "subset": Case(
        lambda folder: pictures(folder, data_subset="0-0.5"),
        "share of each class",
        lambda folder: filtered.spec(pictures(folder), keep=range(15)),
        "filtered.spec",
        is_strict=False,
    ),
    "numbered files": Case(
        lambda folder: part_of(numbered_arrays(folder)),
        "order of their numbers",
        lambda folder: part_of(numbered_arrays(folder, sorted(map(str, DATA.glob("part-*.h5"))))),
        "sorted as text",
    ),
    "no label": Case(
        partly_labelled, "without a label", lambda folder: partly_labelled(folder, labelled=False), "labelled=False"
    ),
}
# No option gives these the rows that they had.
WITH_OTHER_ROWS = {"packed chats": Case(lambda folder: chats(folder, pack=True), "chats keep all of a row")}

# These go on as they were.
UNCHANGED = {"all numbered files": Case(numbered_arrays, "")}


def record():
    for number in 1, 2, 10:
        if not (path := DATA / f"part-{number}.h5").exists():
            with h5py.File(path, "w") as file:
                file["t"] = 100 * number + np.arange(10 + number)
    with h5py.File(DATA / "packed.nc", "w") as file:
        file["t"] = np.arange(30, dtype="i2")
        file["t"].attrs["scale_factor"] = 0.5
    lines = []
    for name, case in (CASES | WITH_OTHER_ROWS | UNCHANGED).items():
        with tempfile.TemporaryDirectory() as folder, Loader(case.make(Path(folder)), BATCH, seed=5) as loader:
            batches = iter(loader)
            state = [loader.state_dict() for _ in islice(batches, STEPS)][-1]
            lines.append(f" {json.dumps(name)}: {json.dumps({'state': state, 'next': digest(next(batches))})}")
    (HERE / "corrected_runs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    record()
