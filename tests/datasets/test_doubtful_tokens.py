"""Tokens and arrays that cannot be what was meant are refused, and ordinary files are read."""

import json

import h5py
import numpy as np
import pytest
import torch
from cases import write_lines
from support import invoke, whole, write_h5

from loaderspec import DataError
from loaderspec.datasets import hdf5, tokens
from loaderspec.models.huggingface import hf_causal_lm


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


def test_pack_passes_over_no_text(tmp_path):
    (tmp_path / "books/more").mkdir(parents=True)
    for name in "a.txt", "b.rst", "more/c.txt":
        write_lines(tmp_path / "books" / name, ["text"])
    refused = invoke("pack", tmp_path / "books", tmp_path / "a.h5")
    assert refused.exit_code == 1 and "b.rst" in refused.output
    (tmp_path / "books/b.rst").unlink()
    assert "2 documents" in invoke("pack", tmp_path / "books", tmp_path / "a.h5").output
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
    with pytest.raises(DataError, match="64-bit"):
        tokens.spec(path, max_seq_len=4, dtype="uint32")
    np.arange(1000, 1100, dtype=np.uint16).tofile(path)
    with pytest.raises(DataError, match="does not hold tokens of uint32"):
        tokens.spec(path, max_seq_len=4, dtype="uint32")


@pytest.mark.parametrize(("text", "encoding"), [("words", "ascii"), ("今天天气很好", "utf-8"), ("words", "utf-16")])
def test_text_is_not_read_as_ids_unless_its_bytes_are_asked_for(tmp_path, text, encoding):
    (path := tmp_path / "a.bin").write_text(text * 20, encoding)
    with pytest.raises(DataError, match="is text, not tokens.*set dtype to uint8"):
        tokens.spec(path, max_seq_len=4)
    assert whole(tokens.spec(path, max_seq_len=4, dtype="uint8"))["input_ids"][0].tolist() == [*path.read_bytes()[:4]]


def test_a_file_of_masks_is_not_read_as_more_tokens(tmp_path):
    for name in "ids.npy", "loss_mask.npy":
        np.save(tmp_path / name, np.ones(9, np.int32))
    with pytest.raises(DataError, match="loss_mask.npy is named as labels or a mask"):
        tokens.spec(tmp_path, max_seq_len=4)
    assert len(tokens.spec(sorted(tmp_path.iterdir()), max_seq_len=4).dataset) == 4


def test_ids_that_have_overflowed_are_refused_wherever_they_lie(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(32760, 32780).astype(np.int16))
    with pytest.raises(DataError, match="do not fit int16"):
        tokens.spec(tmp_path / "a.npy", max_seq_len=4)
    np.save(tmp_path / "a.npy", np.arange(40_001).astype(np.int16))
    with pytest.raises(DataError, match=r"a.npy, token 32000\) could not be read: it has the id -32768"):
        whole(tokens.spec(tmp_path / "a.npy", max_seq_len=1000))


def test_ids_are_held_against_the_vocabulary_that_is_stated(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(21, dtype=np.uint16))
    for size, message in (19, "the id 19, past the vocabulary of 19"), (128_000, "uint16, too narrow"):
        (tmp_path / "data_params.json").write_text(json.dumps({"processing": {"vocab_size": size}}))
        with pytest.raises(DataError, match=message):
            whole(tokens.spec(tmp_path, max_seq_len=4))


def test_a_model_names_an_id_that_it_has_no_embedding_for():
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": 10}
    model = hf_causal_lm("gpt2", pretrained=False, config_overrides=sizes)
    assert model({"input_ids": torch.tensor([[1, 9]])}).logits.shape == (1, 2, 10)
    with pytest.raises(DataError, match="the id 10, but the model has embeddings for only 10"):
        model({"input_ids": torch.tensor([[1, 10]])})


def test_bare_tokens_that_are_named_npy_are_read_once_their_type_is_given(tmp_path):
    np.arange(1000, 1009, dtype="u2").tofile(tmp_path / "a.npy")
    with pytest.raises(DataError, match="If it holds bare tokens.*set dtype"):
        tokens.spec(tmp_path / "a.npy", max_seq_len=4)
    assert whole(tokens.spec(tmp_path / "a.npy", max_seq_len=4, dtype="uint16"))["input_ids"][1, 0] == 1004
