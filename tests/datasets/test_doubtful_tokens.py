"""Tokens and arrays that cannot be what was meant are refused, and ordinary files are read."""

import h5py
import numpy as np
import pytest
import torch
from cases import write_lines
from support import invoke, whole, write_h5

from loaderspec import DataError
from loaderspec.datasets import hdf5, tokens


def test_a_virtual_dataset_needs_its_sources(tmp_path):
    write_h5(tmp_path / "part.h5", data=np.arange(1, 10, dtype="u2"))
    layout = h5py.VirtualLayout((9,), "u2")
    layout[:] = h5py.VirtualSource("part.h5", "data", (9,))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
        file["link"] = h5py.ExternalLink("part.h5", "data")
    opened = tokens.spec(tmp_path / "all.h5", max_seq_len=4)
    assert whole(opened)["input_ids"][0].tolist() == [1, 2, 3, 4]
    (tmp_path / "part.h5").rename(tmp_path / "moved.h5")
    for read in (
        lambda: whole(opened),
        *(lambda key=key: hdf5.spec(tmp_path / "all.h5", keys=key) for key in ("data", "link")),
    ):
        with pytest.raises(DataError, match="part.h5"):
            read()


def test_pack_counts_what_it_passes_over(tmp_path):
    (tmp_path / "books/more").mkdir(parents=True)
    for name in "a.txt", "b.rst", "more/c.txt":
        write_lines(tmp_path / "books" / name, ["text"])
    with pytest.warns(UserWarning, match="passed over b.rst, more/c.txt"):
        assert "1 documents" in invoke("pack", tmp_path / "books", tmp_path / "a.h5").output
    assert "2 documents" in invoke("pack", tmp_path / "books/**/*.txt", tmp_path / "b.h5").output


def test_a_bin_file_that_holds_something_else_is_named(tmp_path):
    path = tmp_path / "a.bin"
    writers = {
        "torch.save": lambda file: torch.save(torch.arange(99), file),
        "NumPy array": lambda file: np.save(file, np.arange(99)),
        "Git LFS": lambda file: file.write(b"version https://git-lfs.example/v1"),
        "64-bit.*int64": np.arange(99).tofile,
    }
    for cause, write in writers.items():
        with path.open("wb") as file:
            write(file)
        with pytest.raises(DataError, match=cause):
            tokens.spec(path, max_seq_len=4)
    assert whole(tokens.spec(path, max_seq_len=4, dtype="int64"))["input_ids"][0].tolist() == [0, 1, 2, 3]
    path.write_text("some words" * 20)
    np.save(tmp_path / "b.npy", np.arange(32760, 32780).astype(np.int16))
    for name, cause in ("a.bin", "looks like text"), ("b.npy", "may not fit int16"):
        with pytest.warns(UserWarning, match=cause):
            tokens.spec(tmp_path / name, max_seq_len=4)
