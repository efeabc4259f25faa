"""Token loading: 8 files, windows of 1024, batches of 64, shuffled."""

import time

from harness import contender, memory, passes, table, torch_loader, workers

FILES, ROWS_A_FILE, LENGTH, BATCH = 8, 8192, 1024, 64
CORPUS, SAMPLES = "uint16 corpus, 1024 × 64", "gzip samples, 3 × 1024 × 64"


def file_tokens(index):
    import numpy as np

    return (np.random.default_rng(index).zipf(1.2, ROWS_A_FILE * LENGTH) % 50_000).astype(np.uint16)


def prepare(folder):
    import h5py
    import numpy as np

    for name in "corpus", "corpus10", "samples":
        (folder / name).mkdir()
    for index in range(FILES):
        tokens = file_tokens(index)
        for name, times in ("corpus", 1), ("corpus10", 10):
            with h5py.File(folder / name / f"{index}.h5", "w") as file:
                file["data"] = np.tile(tokens, times)
        np.save(folder / f"{index}.npy", tokens.reshape(-1, LENGTH))
        rows = tokens.reshape(-1, LENGTH)[:2048].astype(np.int32)
        with h5py.File(folder / "samples" / f"{index}.h5", "w") as file:
            data = np.stack([rows, np.ones_like(rows), np.roll(rows, -1, 1)], axis=1)
            file.create_dataset("data", data=data, chunks=(1, 3, LENGTH), compression="gzip")


def our_loader(path, **options):
    from loaderspec import Loader
    from loaderspec.datasets import tokens

    return Loader(tokens.spec(path, **options), BATCH)


def as_batch(ids):
    """Every contender on the corpus ends with the three int64 tensors that a Hugging Face model takes."""
    import numpy as np
    import torch

    wide = np.asarray(ids).astype(np.int64)
    fields = {"input_ids": wide, "labels": wide.copy(), "attention_mask": np.ones_like(wide)}
    return len({name: torch.from_numpy(field) for name, field in fields.items()}["labels"])


class H5pyRows:
    def __init__(self, folder, rows_a_file, flat):
        self.folder, self.rows_a_file, self.flat, self.arrays = folder, rows_a_file, flat, None

    def __len__(self):
        return FILES * self.rows_a_file

    def __getitem__(self, index):
        if self.arrays is None:
            import h5py

            self.arrays = [h5py.File(self.folder / f"{part}.h5")["data"] for part in range(FILES)]
        part, row = divmod(index, self.rows_a_file)
        return self.arrays[part][row * LENGTH : (row + 1) * LENGTH] if self.flat else self.arrays[part][row]


@contender(CORPUS, "loaderspec")
def ours(folder):
    return passes(our_loader(folder / "corpus", max_seq_len=LENGTH), BATCH)


@contender(CORPUS, "h5py per row", settings=workers(0, 2))
def h5py_rows(folder, workers):
    import numpy as np

    return passes(
        torch_loader(H5pyRows(folder / "corpus", ROWS_A_FILE, True), BATCH, workers, collate_fn=np.stack), as_batch
    )


def litdata_tokens(path):
    import numpy as np

    yield np.load(path).ravel()


@contender(CORPUS, "LitData", "tokens", workers(0, 2))
def litdata_rows(folder, workers):
    import litdata
    import numpy as np
    from litdata.streaming.item_loader import TokensLoader

    if not (folder / "litdata/index.json").exists():
        inputs = [str(folder / f"{index}.npy") for index in range(FILES)]
        options = {"chunk_size": ROWS_A_FILE * LENGTH, "item_loader": TokensLoader(), "num_workers": 1}
        litdata.optimize(litdata_tokens, inputs, str(folder / "litdata"), **options)
    dataset = litdata.StreamingDataset(str(folder / "litdata"), item_loader=TokensLoader(LENGTH), shuffle=True)
    return passes(torch_loader(dataset, BATCH, workers, shuffle=False, collate_fn=np.stack), as_batch)


class MappedRows:
    def __init__(self, folder):
        import numpy as np

        self.arrays = [np.asarray(np.load(folder / f"{index}.npy", mmap_mode="r")) for index in range(FILES)]

    def __len__(self):
        return FILES * ROWS_A_FILE

    def __getitem__(self, index):
        return self.arrays[index // ROWS_A_FILE][index % ROWS_A_FILE]


@contender(CORPUS, "Grain on memory maps", "tokens", [{"threads": 0}, {"threads": 2}])
def grain_rows(folder, threads):
    import grain

    batches = grain.MapDataset.source(MappedRows(folder)).shuffle(0).batch(BATCH)
    return passes(
        batches.to_iter_dataset(grain.ReadOptions(num_threads=threads, prefetch_buffer_size=4 * threads)), as_batch
    )


def gather(folder, finish):
    import numpy as np

    rows = np.concatenate(MappedRows(folder).arrays)
    order = np.random.default_rng(0).permutation(len(rows)).reshape(-1, BATCH)
    return passes(order, lambda indices: finish(rows[indices]))


@contender(CORPUS, "Limit: one bare gather, same three tensors")
def bare_gather(folder):
    return gather(folder, as_batch)


@contender(CORPUS, "Limit: one bare gather, one int64 array")
def bare_gather_of_one(folder):
    return gather(folder, lambda rows: len(rows.astype("int64")))


@contender(SAMPLES, "loaderspec")
def ours_on_samples(folder):
    return passes(our_loader(folder / "samples", features="cerebras"), BATCH)


@contender(SAMPLES, "h5py per row", settings=workers(0, 2))
def h5py_samples(folder, workers):
    return passes(torch_loader(H5pyRows(folder / "samples", 2048, False), BATCH, workers), BATCH)


@table("Tokens: a corpus ten times the size", settings=[{"name": "corpus"}, {"name": "corpus10"}], is_repeated=True)
def scaling(folder, name):
    import loaderspec.datasets.tokens  # noqa: F401

    before, times = memory(), []
    for _ in range(5):
        loader = batches = None
        began = time.perf_counter()
        loader = our_loader(folder / name, max_seq_len=LENGTH)
        batches = iter(loader)
        next(batches)
        times.append(time.perf_counter() - began)
    first = sorted(times)[2]
    most = max(memory() for step, _ in enumerate(batches) if step % 100 == 0)
    return {
        "Rows": f"{len(loader.dataset):,}",
        "Open and first batch, ms (median of 5)": round(first * 1e3, 1),
        "Private memory added, MiB": round(most - before),
    }


@table("Seeking in 10¹⁰ rows", settings=[{"step": 0}, {"step": 10**8}], is_repeated=True)
def seeking(folder, step):
    from loaderspec import DataloaderSpec, Loader

    began = time.perf_counter()
    loader = Loader(DataloaderSpec(range(10**10), drop_last=True, shuffle=True), BATCH)
    loader.seek(3, step)
    loader.peek()
    return {"Step": f"{step:,}", "First batch, ms": round((time.perf_counter() - began) * 1e3, 1)}
