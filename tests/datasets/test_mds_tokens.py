"""Tokens from MDS: no token of a long row is lost, and what is stored beside the tokens is honoured."""

import numpy as np
import pytest
from chatting import tiny_tokenizer
from support import global_batches, no_warnings, whole
from training import train
from writers import write_mds, write_mds_tokens

from loaderspec import DataError, DataWarning, Loader
from loaderspec.datasets import concat, tokens
from loaderspec.datasets._text import mds_windows
from loaderspec.models.tiny_gpt import tiny_gpt

NO = -100
# Ways to store a row of ids: the encoding, any other column, and the writer's options.
STORED = {
    "array": ("ndarray:int32", {}, {}),
    "narrow": ("ndarray:uint16", {"n": "int"}, {}),
    "any array": ("ndarray", {}, {}),
    "bytes": ("bytes", {}, {}),
    "beside text": ("ndarray:int32", {"id": "str"}, {}),
    "compressed": ("ndarray:int32", {}, {"compression": "zstd"}),
}


def write_rows(folder, lengths, how="array"):
    """The ids count up through all the rows."""
    encoding, others, options = STORED[how]
    rows = np.split(np.arange(1, sum(lengths) + 1, dtype=[*encoding.split(":"), "int64"][1]), np.cumsum(lengths)[:-1])
    samples = (
        {"tokens": ids.tobytes() if how == "bytes" else ids, "n": at, "id": "x" * at} for at, ids in enumerate(rows)
    )
    write_mds(folder, {"tokens": encoding, **others}, samples, size_limit=3000, **options)
    return [ids.tolist() for ids in rows]


def windows_of(rows, width):
    return [row[start : start + width] for row in rows for start in range(0, len(row), width)]


def real_ids(spec):
    batch = whole(spec)
    assert (batch["labels"] == batch["input_ids"].where(batch["attention_mask"] == 1, NO)).all()
    return [ids[mask == 1].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"])]


@pytest.mark.parametrize("how", STORED)
@pytest.mark.parametrize("lengths", [[16] * 5, [20] * 5, [8, 4, 12], [3, 255, 256, 257, 1, 9, 600, 8]])
def test_a_long_row_gives_more_windows(tmp_path, how, lengths):
    rows = write_rows(tmp_path, lengths, how)
    with no_warnings():
        assert real_ids(tokens.spec(tmp_path, max_seq_len=8)) == windows_of(rows, 8)
        assert real_ids(tokens.spec(tmp_path, max_seq_len=8, truncate=True)) == [row[:8] for row in rows]


def test_rows_of_a_fixed_shape_and_very_long_rows(tmp_path):
    ids = np.arange(24, dtype=np.int32).reshape(2, 12)
    write_mds(tmp_path / "fixed", {"tokens": "ndarray:int32:12"}, [{"tokens": row} for row in ids])
    assert real_ids(tokens.spec(tmp_path / "fixed", max_seq_len=4)) == ids.reshape(6, 4).tolist()
    rows = [{"tokens": np.ones(length, np.uint8)} for length in (255, 256, 65535, 65536)]
    write_mds(tmp_path / "long", {"tokens": "ndarray:uint8"}, rows)
    assert len(tokens.spec(tmp_path / "long", max_seq_len=1).dataset) == 255 + 256 + 65535 + 65536


def test_a_bucket_gives_each_window_once_in_the_same_order_for_little_more_than_its_offsets(tmp_path, bucket):
    rows = write_rows(tmp_path, [100 + 7 * (at % 50) for at in range(200)])
    options = {"max_seq_len": 64, "order": "blocks", "window": 4, "drop_last": False}
    remote = tokens.spec(bucket.upload(tmp_path), **options)
    assert bucket.relay.bytes_sent() < sum(path.stat().st_size for path in tmp_path.iterdir()) / 2
    batches = global_batches(remote, 16)
    assert batches == global_batches(tokens.spec(tmp_path, **options), 16)
    assert sorted(ids[: sum(mask)] for batch in batches for mask, ids, _ in batch) == windows_of(rows, 64)


def test_a_large_datasets_index_is_believed_and_each_read_checks_it(tmp_path, bucket, monkeypatch):
    monkeypatch.setattr(mds_windows, "_ALWAYS_MEASURED_BYTES", 0)
    rows = write_rows(tmp_path / "alike", [128] * 20)
    spec = tokens.spec(bucket.upload(tmp_path / "alike"), max_seq_len=32)
    assert not [request for request in bucket.relay.requests() if request["path"].endswith(".mds")]
    assert real_ids(spec) == windows_of(rows, 32)
    rows = write_rows(tmp_path / "unlike", [8, 4, 13])
    assert real_ids(tokens.spec(tmp_path / "unlike", max_seq_len=8)) == windows_of(rows, 8)
    write_rows(tmp_path / "alike on average", [8, 4, 12])
    with pytest.raises(DataError, match="row 2 is longer than other rows"):
        whole(tokens.spec(tmp_path / "alike on average", max_seq_len=8))


def test_a_subset_takes_whole_rows_and_a_window_knows_its_place(tmp_path):
    rows = write_rows(tmp_path, [9, 3, 5, 10])
    spec = tokens.spec(tmp_path, max_seq_len=4, data_subset="0.25-0.5,0.75-1")
    assert real_ids(spec) == windows_of(rows[1::2], 4)
    assert spec.dataset.stored_rows(np.arange(4)).tolist() == [3, 6, 7, 8]
    assert spec.dataset.locate(3).endswith("shard.00000.mds, row 3, from token 8")


def test_only_data_that_gives_more_windows_says_so_in_its_fingerprint(tmp_path):
    write_rows(tmp_path, [8, 3])
    asked = [{"max_seq_len": 8}, {"max_seq_len": 4, "truncate": True}, {"max_seq_len": 4}]
    assert [tokens.spec(tmp_path, **each).dataset.fingerprint().get("windows") for each in asked] == [None, None, 3]
    with pytest.raises(DataError, match="differ in length.*Set max_seq_len"):
        whole(tokens.spec(tmp_path))


def test_a_dtype_may_repeat_the_stored_one_but_not_contradict_it(tmp_path):
    rows = write_rows(tmp_path, [4, 4])
    assert real_ids(tokens.spec(tmp_path, dtype="int32")) == rows
    with pytest.raises(DataError, match="its tokens are ndarray:int32, not uint16"):
        tokens.spec(tmp_path, dtype="uint16")


def test_windows_without_loss_leave_the_weights_finite(tmp_path):
    write_marked(tmp_path, (5, 6, 7, 8, 9), loss_mask=("json", [0, 0, 1, 1, 1]))
    spec, model = tokens.spec(tmp_path, max_seq_len=2), tiny_gpt(vocab_size=10, max_seq_len=2, d_model=8)
    weights = train(model, spec, global_train_batch_size=1, device_train_microbatch_size=1, max_duration="1ep")
    assert all(values.isfinite().all() for values in weights.values())


def test_rows_that_are_one_token_too_long_are_pointed_out(tmp_path):
    write_rows(tmp_path, [9, 9])
    with pytest.warns(DataWarning, match="second window holds one token"):
        assert len(tokens.spec(tmp_path, max_seq_len=8).dataset) == 4


def test_text_gives_all_its_tokens_and_its_end_token_carries_loss_though_it_also_pads(tmp_path):
    tokenizer, texts = tiny_tokenizer(starts=True), ["é</s>", "one two three four</s>", ""]
    tokenizer.pad_token = "</s>"
    write_mds(tmp_path, {"text": "str"}, [{"text": text} for text in texts])
    rows, options = tokenizer(texts)["input_ids"], {"tokenizer": tokenizer, "max_seq_len": 6}
    assert real_ids(tokens.spec(tmp_path, **options)) == windows_of(rows, 6)
    assert real_ids(tokens.spec(tmp_path, truncate=True, **options)) == [row[:6] for row in rows]


@pytest.mark.parametrize(("pad", "labels"), [("</s>", [5, 1, 6, 1, NO, NO]), ("<|im_end|>", [5, 1, 6, NO, NO, NO])])
def test_stored_padding_carries_no_loss(tmp_path, pad, labels):
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = pad
    write_mds_tokens(tmp_path, np.array([[5, 1, 6, *[tokenizer.pad_token_id] * 3]]))
    assert whole(tokens.spec(tmp_path, tokenizer=tokenizer))["labels"].tolist() == [labels]


def test_ids_that_the_tokenizer_lacks_are_refused(tmp_path):
    write_mds_tokens(tmp_path, np.array([[5, 6], [7, 999]]))
    with pytest.raises(DataError, match="row 1.*the id 999, past the vocabulary of 268"):
        whole(tokens.spec(tmp_path, tokenizer=tiny_tokenizer()))


def test_rows_with_a_tokenizer_are_not_mixed_with_shifted_labels(tmp_path):
    write_mds_tokens(tmp_path / "rows", np.array([[5, 6], [7, 8]]))
    np.save(tmp_path / "corpus.npy", np.arange(9))
    shifted = tokens.spec(tmp_path / "corpus.npy", max_seq_len=2, features="cerebras")
    with pytest.raises(DataError, match="differ in features"):
        concat.spec([tokens.spec(tmp_path / "rows", tokenizer=tiny_tokenizer()), shifted])


def write_marked(folder, ids=(5, 6, 7, 8), **marks):
    """Each mark is its encoding and its value."""
    columns = {"input_ids": "ndarray:int64", **{name: encoding for name, (encoding, _) in marks.items()}}
    row = {"input_ids": np.array(ids), **{name: value for name, (_, value) in marks.items()}}
    return write_mds(folder, columns, [row] * 2)


@pytest.mark.parametrize(
    "marks",
    [
        {"labels": ("ndarray:int64", np.array([NO, NO, 7, 8]))},
        {"labels": ("ndarray:uint16", np.array([NO, NO, 7, 8]).astype(np.uint16))},
        {"labels": ("bytes", np.array([NO, NO, 7, 8], np.int32).tobytes())},
        {"labels": ("json", [-1, -1, 7, 8])},
        {"targets": ("json", [NO, 7, 8, NO])},
        {"labels": ("json", [6, 7, 8, 0]), "loss_mask": ("json", [0, 1, 1, 0])},
        {"loss_mask": ("ndarray:float32", np.array([0, 0, 1, 1], np.float32))},
        {"loss_mask": ("bytes", np.array([0, 0, 1, 1], bool).tobytes()), "text": ("str", "unused")},
        {"assistant_masks": ("json", [0, 1, 1, 1]), "completion_mask": ("json", [1, 0, 1, 1])},
    ],
)
def test_stored_labels_and_masks_decide_the_loss(tmp_path, marks):
    write_marked(tmp_path, **marks)
    with no_warnings():
        spec = tokens.spec(tmp_path, tokenizer=tiny_tokenizer())
        assert whole(spec)["labels"].tolist() == [[NO, NO, 7, 8]] * 2
        assert whole(tokens.spec(tmp_path, max_seq_len=2))["labels"].tolist() == [[NO, NO], [7, 8]] * 2
    assert spec.dataset.count_loss_tokens(Loader(spec, 2).peek()) == 4
    assert "fields" in spec.dataset.fingerprint()


def test_parts_may_differ_in_other_columns_but_not_in_a_mask(tmp_path):
    write_marked(tmp_path / "a")
    write_marked(tmp_path / "b", loss_mask=("json", [0, 0, 1, 1]), source=("str", "web"))
    with pytest.raises(DataError, match="has the column 'loss_mask', which .* lacks"):
        tokens.spec(tmp_path / "*")
    assert real_ids(tokens.spec(tmp_path / "*", max_seq_len=2, fields={"loss_mask": None})) == [[5, 6], [7, 8]] * 4


def test_lengths_do_not_outlive_their_shards(tmp_path):
    for name, lengths in ("a", [4, 12]), ("b", [12, 4]):
        rows = write_rows(tmp_path / name, lengths)
        (tmp_path / "a/shard.00000.mds").write_bytes((tmp_path / name / "shard.00000.mds").read_bytes())
        assert real_ids(tokens.spec(tmp_path / "a", max_seq_len=4)) == windows_of(rows, 4)


def test_the_last_of_shifted_labels_is_kept_where_there_is_room(tmp_path):
    batch = whole(tokens.spec(write_marked(tmp_path, labels=("json", [6, 7, 8, 1])), max_seq_len=6))
    assert (batch["labels"][0].tolist(), batch["attention_mask"].sum()) == ([NO, 6, 7, 8, 1, NO], 8)


def test_stored_padding_gives_no_windows_of_its_own(tmp_path):
    write_marked(tmp_path, (4, 5, 6, 7, 8, 9, 9), attention_mask=("json", [1, 1, 1, 1, 1, 0, 0]))
    assert whole(tokens.spec(tmp_path))["input_ids"][0].tolist() == [4, 5, 6, 7, 8, 9, 9]
    assert real_ids(tokens.spec(tmp_path, max_seq_len=3)) == [[4, 5, 6], [7, 8]] * 2


def test_stored_positions_give_the_packed_form(tmp_path):
    spec = tokens.spec(write_marked(tmp_path, position_ids=("json", [0, 1, 0, 1])), max_seq_len=5)
    assert spec.dataset.traits.is_packed
    expected = {"input_ids": [5, 6, 7, 8, 0], "labels": [NO, 6, NO, 8, NO], "position_ids": [0, 1, 0, 1, 0]}
    assert {name: values[0].tolist() for name, values in whole(spec).items()} == expected


@pytest.mark.parametrize(
    ("name", "mark", "message"),
    [
        ("mask", ("json", [0, 0, 1, 1]), "'mask' holds a number for each token"),
        ("labels", ("int", 3), "'labels' does not hold one number for each token"),
        ("labels", ("json", [9, 9, 9, 9]), "neither the tokens themselves nor the next"),
        ("attention_mask", ("json", [1, 1, 2, 2]), "holds 2, where a mask holds 0 or 1"),
        ("position_ids", ("json", [0, 1, 5, 6]), "do not count up"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_until_it_is_left_out(tmp_path, name, mark, message):
    write_marked(tmp_path, **{name: mark})
    with pytest.raises(DataError, match=message):
        whole(tokens.spec(tmp_path))
    spec = tokens.spec(tmp_path, fields={name: None})
    assert real_ids(spec) == [[5, 6, 7, 8]] * 2
    assert "fields" not in spec.dataset.fingerprint()


def test_fields_names_a_mask_and_what_says_nothing_of_tokens_needs_no_word(tmp_path):
    others = {"token_type_ids": ("json", [0] * 4), "meta": ("json", {"a": 1}), "label": ("int", 3)}
    write_marked(tmp_path, mask=("json", [0, 0, 1, 1]), **others)
    with no_warnings():
        assert whole(tokens.spec(tmp_path, fields={"mask": "loss_mask"}))["labels"][0].tolist() == [NO, NO, 7, 8]
    for fields, message in ({"masks": None}, "Did you mean 'mask'"), ({"mask": "loss"}, "cannot be 'loss'"):
        with pytest.raises(DataError, match=message):
            tokens.spec(tmp_path, fields=fields)


def test_a_mask_beside_text_is_not_passed_over(tmp_path):
    write_mds(tmp_path, {"text": "str", "loss_mask": "json"}, [{"text": "a b", "loss_mask": [0, 1]}])
    options = {"tokenizer": tiny_tokenizer(), "max_seq_len": 8}
    with pytest.raises(DataError, match="'loss_mask' beside text"):
        tokens.spec(tmp_path, **options)
    assert len(tokens.spec(tmp_path, fields={"loss_mask": None}, **options).dataset) == 1
