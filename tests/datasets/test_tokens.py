import gzip
import json

import h5py
import numpy as np
import pytest
import torch
from support import invoke, write_h5

from loaderspec import DataError, Loader
from loaderspec.datasets import tokens
from loaderspec.datasets._text import token_rows


def everything(path, **options):
    [batch] = Loader(tokens.spec(path, shuffle=False, drop_last=False, **options), 10_000)
    return batch


@pytest.mark.parametrize("kind", ["h5", "gzip", "npy", "bin"])
def test_windows_cross_files_and_overlap_by_one_token(tmp_path, kind):
    corpus = np.arange(1000, 1103, dtype=np.uint16)
    # Plain sorting puts 10 before 2.
    for name, part in zip(["1", "10", "2"], np.split(corpus, [41, 44])):
        if kind in ("h5", "gzip"):
            with h5py.File(tmp_path / f"{name}.h5", "w") as file:
                file.create_dataset(
                    "data", data=part, **{"compression": "gzip", "chunks": (3,)} if kind == "gzip" else {}
                )
        else:
            np.save(tmp_path / name, part) if kind == "npy" else part.tofile(tmp_path / f"{name}.bin")
    batch = everything(tmp_path, max_seq_len=10, features="cerebras")
    assert batch["input_ids"].tolist() == corpus[:100].reshape(10, 10).tolist()
    assert batch["labels"].tolist() == corpus[1:101].reshape(10, 10).tolist()
    assert {value.dtype for value in batch.values()} == {torch.int32}
    batch = everything(str(tmp_path / "*"), max_seq_len=10)
    assert batch["labels"].tolist() == batch["input_ids"].tolist() == corpus[:100].reshape(10, 10).tolist()
    assert {value.dtype for value in batch.values()} == {torch.int64}


def test_changing_one_field_in_place_changes_no_other(tmp_path):
    first, second = Loader(tokens.spec(write_h5(tmp_path / "a.h5", data=np.arange(9)), max_seq_len=4, shuffle=False), 1)
    first["labels"][0, 0] = -100
    first["attention_mask"].numpy()[:] = 0
    assert (first["input_ids"].tolist(), second["attention_mask"].tolist()) == ([[0, 1, 2, 3]], [[1, 1, 1, 1]])


def test_the_mask_that_threads_share_is_copy_on_write_before_any_gets_it():
    # Two first lazy copies at once free the tensor's memory, but too rarely for a test to wait for it.
    assert torch._C._is_cow_tensor(token_rows._ones(torch.Size([3, 977]), torch.int64))


def test_batches_that_are_kept_are_never_overwritten(tmp_path):
    corpus = np.random.default_rng(0).integers(0, 60_000, 2**20 + 1).astype(np.uint16)
    loader = Loader(tokens.spec(write_h5(tmp_path / "a.h5", data=corpus), max_seq_len=512), 64)
    expected = corpus[:-1].reshape(-1, 512)[list(loader.sampler)][::128]
    kept = [batch["labels"][0] for step, batch in enumerate(loader) if step % 2 == 0]
    assert np.array_equal(torch.stack(kept), expected)


SAMPLE = [[5, 6, 7, 8, 0, 0], [0, 1, 1, 1, 0, 0], [6, 7, 8, 9, 0, 0], [3, 2, 1, 0, 0, 0], [0, 1, 2, 3, 0, 0]]


def test_samples_give_a_hugging_face_model_the_loss_that_cerebras_defines(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    path = write_h5(tmp_path / "a.h5", data=np.array([SAMPLE], np.int32))
    ours, theirs = everything(path), everything(path, features="cerebras")
    assert [theirs[name][0].tolist() for name in ("input_ids", "attention_mask", "labels")] == SAMPLE[:3]
    assert ours["attention_mask"].tolist() == [[1, 1, 1, 1, 0, 0]]
    model = GPT2LMHeadModel(GPT2Config(vocab_size=10, n_embd=8, n_layer=1, n_head=1)).eval()
    losses = torch.nn.functional.cross_entropy(
        model(ours["input_ids"]).logits[0], theirs["labels"][0].long(), reduction="none"
    )
    assert model(**ours).loss.item() == pytest.approx(losses[1:4].mean().item())
    assert tokens.spec(path).dataset.count_loss_tokens(ours) == 3


def test_vsl_and_data_params(tmp_path):
    path = write_h5(tmp_path / "a.h5", data=np.array([SAMPLE], np.int32))
    assert everything(path, use_vsl=True)["position_ids"].tolist() == [SAMPLE[4]]
    params = {"features": ["labels", "attention_mask", "input_ids", "a", "b"], "processing": {"inverted_mask": True}}
    (tmp_path / "data_params.json").write_text(json.dumps(params), encoding="utf-8-sig")
    with pytest.raises(DataError, match="has the feature 'a'.*fields={'a': None}"):
        everything(path)
    batch = everything(path, features="cerebras", fields={"a": None, "b": None})
    assert (batch["labels"].tolist(), batch["attention_mask"].tolist()) == ([SAMPLE[0]], [[1, 0, 0, 0, 1, 1]])


def test_of_samples_with_two_masks_the_loss_mask_decides(tmp_path):
    path = write_h5(tmp_path / "a.h5", data=np.array([[SAMPLE[0], [1, 1, 1, 1, 0, 0], *SAMPLE[1:3]]], np.int32))
    features = ["input_ids", "attention_mask", "loss_mask", "labels"]
    (tmp_path / "data_params.json").write_text(json.dumps({"features": features}))
    assert everything(path)["labels"].tolist() == [[-100, -100, 7, 8, 9, -100]]


@pytest.mark.parametrize("order", ["full", "blocks"])
@pytest.mark.parametrize("name", ["loss_mask", "labels"])
def test_a_corpus_takes_its_loss_from_the_array_beside_it(tmp_path, name, order):
    ids = np.arange(10, 19)
    stored = ids % 3 > 0 if name == "loss_mask" else np.where(ids % 3 > 0, ids, -100)
    for file, part in ("a.h5", slice(3)), ("b.h5", slice(3, None)):
        write_h5(tmp_path / file, data=ids[part], **{name: stored[part]})
    options = {"max_seq_len": 4, "order": order}
    assert everything(tmp_path, **options)["labels"].tolist() == [[10, 11, -100, 13], [14, -100, 16, 17]]
    shifted = everything(tmp_path, features="cerebras", **options)
    assert shifted["labels"].tolist() == [[11, 12, 13, 14], [15, 16, 17, 18]]
    assert shifted["attention_mask"].tolist() == [[1, 0, 1, 1], [0, 1, 1, 0]]
    assert everything(tmp_path, fields={name: None}, **options)["labels"].min() == 10
    write_h5(tmp_path / "c.h5", data=ids)
    with pytest.raises(DataError, match="c.h5 has the fields {}, but other files have"):
        everything(tmp_path, **options)


@pytest.mark.parametrize("attribute", ["_FillValue", "pad_token_id"])
def test_what_a_corpus_declares_as_padding_is_not_trained_on(tmp_path, attribute):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data"] = np.array([5, 6, 65535, 65535, 7], np.uint16)
        file["data"].attrs[attribute] = np.uint16(65535)
    batch = {name: values.tolist() for name, values in everything(tmp_path, max_seq_len=4).items()}
    assert batch == {"input_ids": [[5, 6, 0, 0]], "attention_mask": [[1, 1, 0, 0]], "labels": [[5, 6, -100, -100]]}


def test_subsets_and_epoch_lengths(tmp_path):
    path = write_h5(tmp_path / "a.h5", data=np.arange(11))
    assert everything(path, max_seq_len=1, data_subset="0.0-0.2,0.5-0.7")["labels"].ravel().tolist() == [0, 1, 5, 6]
    assert everything(path, max_seq_len=1, num_samples=13)["labels"].ravel().tolist() == [*range(10), 0, 1, 2]
    part = tokens.spec(path, max_seq_len=1, data_subset="0.0-0.2,0.5-0.7").dataset
    assert part.stored_rows(np.arange(4)).tolist() == [0, 1, 5, 6]
    [batch] = Loader(tokens.spec(path, max_seq_len=1, num_samples=25), 25)
    assert sorted(np.bincount(batch["labels"].ravel())) == [2] * 5 + [3] * 5


def test_bad_tokens_are_named(tmp_path):
    corpus, samples = (
        write_h5(tmp_path / "a.h5", data=np.arange(8)),
        write_h5(tmp_path / "b.h5", data=np.ones((2, 3, 4), int)),
    )
    np.arange(1, 100, dtype=np.uint32).tofile(tmp_path / "wide.bin")
    (tmp_path / "odd.bin").write_bytes(b"abc")
    (tmp_path / "cut.npy").write_bytes(b"\x93NUMPY")
    for path, options, message in [
        (corpus, {"max_seq_len": 8}, "a.h5: the corpus has 8 tokens.*needs 9"),
        (corpus, {}, "Set max_seq_len"),
        (corpus, {"max_seq_len": 2, "use_vsl": True}, "needs packed samples"),
        (corpus, {"max_seq_len": 2, "data_subset": "0.5-0.7,0.6-1"}, "'0.6-1' is not a range"),
        (samples, {"max_seq_len": 3}, "length 4, not 3"),
        (samples, {"use_vsl": True}, "holds 3 features"),
        ([corpus, samples], {}, "Files disagree"),
        (tmp_path / "wide.bin", {"max_seq_len": 2}, "looks like 32-bit"),
        (tmp_path / "odd.bin", {"max_seq_len": 2}, "odd.bin has 3 bytes"),
        (tmp_path / "cut.npy", {"max_seq_len": 2}, "cut.npy is truncated"),
    ]:
        with pytest.raises(DataError, match=message):
            tokens.spec(path, **options)


def packed(tmp_path, name, content, *options):
    (tmp_path / name).write_bytes(content)
    result = invoke("pack", tmp_path / name, tmp_path / "out.h5", "--overwrite", *options)
    assert result.exit_code == 0, result.output
    with h5py.File(tmp_path / "out.h5") as file:
        assert (file["data"].chunks, file.attrs["loaderspec_corpus_version"]) == (None, 1)
        return file["data"][:]


def test_pack_reads_text_and_json_lines_as_people_save_them(tmp_path):
    for content in "é\nb\n".encode(), "é\r\nb\r\n".encode("utf-8-sig"), "é\nb\n".encode("utf-16"), "é\rb\r".encode():
        assert packed(tmp_path, "a.txt", content).tobytes() == "é\nb\n\0".encode()
    lines = b'{"text": "one"}\r\n\r\n{"text": "two"}'
    assert packed(tmp_path, "a.JSONL.gz", gzip.compress(lines)).tobytes() == b"one\0two\0"


def test_pack_streams_a_long_document_to_the_tokenizers_own_ids(tmp_path, real_data):
    from transformers import AutoTokenizer

    text = (real_data / "tinyshakespeare/input.txt").read_text()
    ids = packed(tmp_path, "a.txt", text.encode(), "--tokenizer", "openai-community/gpt2")
    assert ids.dtype == np.uint16
    assert ids.tolist() == [*AutoTokenizer.from_pretrained("openai-community/gpt2")(text)["input_ids"], 50256]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n{oops', "line 2"),
        (b'{"texts": "a"}', "Did you mean 'texts'"),
        (b"\n\xff", "line 2: this is not utf-8"),
    ],
)
def test_a_failed_pack_leaves_the_old_corpus(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    (tmp_path / "out.h5").write_text("old")
    result = invoke("pack", tmp_path / "a.jsonl", "-o", tmp_path / "out.h5", "--overwrite")
    assert result.exit_code == 1
    assert message in result.output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.jsonl", "out.h5"]
    assert (tmp_path / "out.h5").read_text() == "old"
