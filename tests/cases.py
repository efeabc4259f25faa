"""A small spec of every kind, for the contract test. Each has rows that differ from one another."""

import h5py
import numpy as np
from support import Noisy, spec_of, write_h5

from loaderspec.datasets import hdf5, mixture, stream, synthetic, tokens

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


@case
def user_dataset(folder):
    return spec_of(Noisy(23))


@case
def tokens_corpus(folder):
    for part, values in enumerate(np.split(np.arange(23 * 4 + 3, dtype=np.uint16), [30, 32])):
        write_h5(folder / f"{part}.h5", data=values)
    return tokens.spec(folder, max_seq_len=4, drop_last=False)


@case
def tokens_samples(folder):
    data = np.arange(23 * 3 * 6, dtype=np.int32).reshape(23, 3, 6)
    data[:, 1] = 1
    with h5py.File(folder / "samples.h5", "w") as file:
        file.create_dataset("data", data=data, chunks=(1, 3, 6), compression="gzip")
    return tokens.spec(folder, features="cerebras", drop_last=False)


@case
def hdf5_arrays(folder):
    path = write_h5(folder / "a.h5", x=np.arange(46.0).reshape(23, 2), name=[f"row {i}" for i in range(23)])
    return hdf5.spec(path, keys=["x", "name"], drop_last=False)


@case
def synthetic_rows(folder):
    return synthetic.spec(23, (3,), drop_last=False)


@case
def mixture_of_built_ins(folder):
    sources = [synthetic.spec(size, (3,), seed=size) for size in (16, 8)]
    return mixture.spec(sources, weights=[2, 1], drop_last=False)


def noisy_rows():
    return iter(map(Noisy(23).__getitem__, range(23)))


@case
def stream_rows(folder):
    return stream.spec(noisy_rows, shuffle_buffer=8, drop_last=False)
