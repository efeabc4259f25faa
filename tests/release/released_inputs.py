"""The data that the release is pinned on. All of it comes from hashing and arithmetic, so no library can change it."""

import hashlib
import pickle
import random
import zlib
from pathlib import Path

import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
import torch
from torch.utils.data import default_collate

HERE = Path(__file__).parent
DATA = HERE / "data"

WORDS = [f"w{index}" for index in range(200)]


def numbers(name, count, limit):
    """`count` evenly spread whole numbers below `limit`, which depend on `name` alone."""
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(4 * count), "<u4").astype(np.int64) % limit


def pixels(name, *shape):
    return numbers(name, int(np.prod(shape)), 256).astype(np.uint8).reshape(shape)


def lengths(count, longest=30):
    return 1 + numbers("lengths", count, longest)


def ragged_rows(count):
    return [np.arange(1, 1 + length) + index for index, length in enumerate(lengths(count).tolist())]


def sentences(name, count, longest=30):
    """One word in four ends in "s", which makes it two WordPieces."""
    sizes = 1 + numbers(f"{name} sizes", count, longest)
    choices = np.array(WORDS * 3 + [f"{word}s" for word in WORDS], dtype=object)
    words = choices[numbers(name, int(sizes.sum()), len(choices))]
    return [" ".join(row) for row in np.split(words, np.cumsum(sizes)[:-1])]


def write_lines(path, lines):
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())
    return path


def text_file(folder, count=5000, longest=30):
    return write_lines(folder / "text.txt", sentences("text", count, longest))


def wordpiece_file(folder):
    return write_lines(folder / "vocab.txt", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, "##s"])


def pieces_file(folder):
    return write_lines(folder / "pieces.vocab", ["<pad>", "<unk>", "<s>", "</s>", *WORDS, *(f"{w}s" for w in WORDS)])


def pairs_file(folder, count=5000, name="pairs"):
    pairs = zip(sentences(f"{name} src", count), sentences(f"{name} tgt", count))
    return write_lines(folder / f"{name}.tsv", ["src\ttgt", *map("\t".join, pairs)])


def labelled_file(folder, count=5000):
    pairs = zip(sentences("first", count, 12), sentences("second", count, 8))
    rows = [f"{first}\t{second}\tkind{index % 3}" for index, (first, second) in enumerate(pairs)]
    return write_lines(folder / "labelled.tsv", ["sentence1\tsentence2\tlabel", *rows])


def token_file(folder, count):
    # The period is prime, so that no two rows of a short file are alike.
    np.resize(numbers("tokens", 65521, 50000).astype("<u2"), count).tofile(folder / "tokens.bin")
    return folder / "tokens.bin"


def table(count, first=0):
    ids = np.arange(first, first + count)
    seen = pyarrow.ListArray.from_arrays(np.append(0, np.cumsum(ids % 3)).astype(np.int32), ids.repeat(ids % 3))
    return pyarrow.table({"id": ids, "seen": seen, "city": np.array(WORDS)[ids * 7 % 31], "y": ids % 4 / 4})


def write_parquet(path, group_sizes, first=0):
    rows = table(sum(group_sizes), first)
    with pyarrow.parquet.ParquetWriter(path, rows.schema, write_statistics=False, use_dictionary=False) as writer:
        for stop, size in zip(np.cumsum(group_sizes).tolist(), group_sizes):
            writer.write_table(rows.slice(stop - size, size))
    return path


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def write_hollow_hdf5(path, shape, chunk_rows, compression="gzip"):
    """`labels` numbers the rows. `images` is never written, so it counts as large but takes no room."""
    with h5py.File(path, "w") as file:
        file["labels"] = np.arange(shape[0], dtype=np.int32)
        file.create_dataset("images", shape, np.uint8, chunks=(chunk_rows, *shape[1:]), compression=compression)
    return path


def write_repeating_corpus(path, chunks, chunk_tokens):
    """One gzipped chunk many times over, which is quick to write at any size."""
    chunk = zlib.compress((np.arange(chunk_tokens) % 509).astype("<u2").tobytes())
    with h5py.File(path, "w") as file:
        data = file.create_dataset("data", (chunks * chunk_tokens,), "<u2", chunks=(chunk_tokens,), compression="gzip")
        for index in range(chunks):
            data.id.write_direct_chunk((index * chunk_tokens,), chunk)
    return path


def mnist_folder(folder, count=4200):
    labels = numbers("digits", count, 10).astype(np.uint8)
    for name, array in ("images-idx3", pixels("mnist", count, 28, 28)), ("labels-idx1", labels):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        (folder / f"train-{name}-ubyte").write_bytes(header + array.tobytes())
    return folder


def cifar_folder(folder, count=120):
    for name in (f"data_batch_{number}" for number in range(1, 6)):
        batch = {"data": pixels(name, count, 3072), "labels": numbers(name, count, 10).tolist()}
        (folder / name).write_bytes(pickle.dumps(batch, protocol=4))
    return folder


def picture_folder(folder, count=260):
    """PPM files, whose bytes no codec decides. Some are so narrow that no random crop fits."""
    for index in range(count):
        width, height = [(40, 30), (31, 47), (120, 6), (5, 90), (64, 20)][index % 5]
        path = folder / f"class{index % 3}/{index:03}.ppm"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(f"P6 {width} {height} 255\n".encode() + pixels(path.name, height, width, 3).tobytes())
    return folder


def draws():
    """A number from each global generator, which shows how it was seeded."""
    return torch.tensor([random.getrandbits(30), np.random.randint(2**30), int(torch.randint(2**30, ()))])


class Drawing:
    """A user's dataset with random rows. Of every three, `broken` cannot be read."""

    def __init__(self, count, first=0, broken=0):
        self.count, self.first, self.broken = count, first, broken

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index % 3 < self.broken:
            raise OSError("unreadable")
        return self.first + index, draws()


class Counting:
    """A stream of random rows that can save its place."""

    def __init__(self, count):
        self.count, self.place = count, 0

    def __iter__(self):
        # Drawn as the iterator is made, which has a seed of its own.
        return self.rows(draws())

    def rows(self, opening):
        while self.place < self.count:
            self.place += 1
            yield self.place, opening + draws()

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def add_draws(batch):
    indices, values = batch
    return indices, values + draws()


def random_collate(samples):
    return add_draws(default_collate(samples))


def other_random_collate(samples):
    return add_draws(random_collate(samples))
