"""Padding users' rows in `bucketed` and `huggingface`."""

import pytest
import torch
from datasets import Dataset
from support import global_batches, states_after_each_step, whole
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, DataCollatorForTokenClassification

from loaderspec import DataError, Loader
from loaderspec.datasets import bucketed, huggingface

LENGTHS = [3, 1, 4]


def test_tuples_are_padded_and_their_lengths_come_last():
    # Silence at a wave's end is no padding.
    rows = [(torch.arange(length - 1.0, -1, -1), length % 2) for length in LENGTHS]
    spec = bucketed.spec(rows, lengths=LENGTHS, pad_values={0: 0}, return_lengths=True)
    waves, labels, lengths = batch = whole(spec)
    assert torch.equal(waves, pad_sequence([wave for wave, _ in rows], batch_first=True))
    assert (labels.tolist(), lengths.tolist()) == ([1, 1, 0], LENGTHS)
    assert [piece[0][0].tolist() for piece in spec.split_fn(batch, 3)] == [wave.tolist() for wave, _ in rows]


@pytest.mark.parametrize("shape_of", [lambda size: (2, size), lambda size: (size, 2), lambda size: (3, size, 5 - size)])
def test_any_axis_is_padded_and_trimmed_again(shape_of):
    rows = [{"x": 1 + torch.rand(shape_of(length))} for length in LENGTHS]
    spec = bucketed.spec(rows, lengths=LENGTHS, pad_values={"x": -1})
    batch = whole(spec)
    assert torch.equal(batch["x"], torch.nested.nested_tensor([row["x"] for row in rows]).to_padded_tensor(-1))
    assert all(torch.equal(piece["x"][0], row["x"]) for piece, row in zip(spec.split_fn(batch, 3), rows, strict=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "shape of field '0'.*pad_values"),
        ({"pad_values": 0}, "must name some of: 0, 1"),
        ({"pad_values": {1: 0}}, "Name a sequence"),
        ({"pad_values": {"wave": 0}}, "which the samples lack"),
        ({"return_lengths": True}, "Give pad_values"),
    ],
)
def test_padding_that_cannot_work_names_the_option(options, message):
    with pytest.raises(DataError, match=message):
        whole(bucketed.spec([(torch.ones(length), 0) for length in LENGTHS], lengths=LENGTHS, **options))


@pytest.fixture(params=["arrow", "transformed", "stream"])
def of_form(request):
    def make(**columns):
        data = Dataset.from_dict(columns)
        return {"arrow": data, "transformed": data.with_transform(dict), "stream": data.to_iterable_dataset()}[
            request.param
        ]

    return make


def test_a_given_collator_needs_no_tokenizer(of_form):
    def join(rows):
        return [int(token) for row in rows for token in row["input_ids"]]

    assert whole(huggingface.spec(of_form(input_ids=[[1, 2, 3], [4]]), collate_fn=join)) == [1, 2, 3, 4]


def test_other_columns_of_tokens_are_padded_or_named(of_form):
    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-cased")
    ids, tags = [[5, 6, 7], [8]], [[1, 0, 2], [1]]
    expected = DataCollatorForTokenClassification(tokenizer)([{"input_ids": a, "labels": b} for a, b in zip(ids, tags)])
    data = of_form(input_ids=ids, ner_tags=tags)
    spec = huggingface.spec(data, tokenizer=tokenizer, pad_values={"ner_tags": -100})
    assert torch.equal(whole(spec)["ner_tags"], expected["labels"])
    assert spec.split_fn(whole(spec), 2)[1]["ner_tags"].tolist() == [[1]]
    with pytest.raises(DataError, match="'ner_tags'.*pad_values"):
        whole(huggingface.spec(data, tokenizer=tokenizer))


@pytest.mark.parametrize("kind", ["torch", "numpy"])
@pytest.mark.parametrize("row_by_row", [{}, {"nested": [[[1.0]], [[2.0]]]}])
def test_an_asked_dtype_is_kept(kind, row_by_row):
    times = [1700000001.5, 1700000002.5]
    data = Dataset.from_dict({"time": times, **row_by_row})
    found = whole(huggingface.spec(data.with_format(kind, dtype=torch.float64 if kind == "torch" else "float64")))
    assert (found["time"].dtype, found["time"].tolist()) == (torch.float64, times)


@pytest.mark.filterwarnings("ignore:Replaying")
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_stream_with_its_own_shuffle_resumes_exactly(shuffle):
    def spec():
        rows = Dataset.from_dict({"x": range(60)}).to_iterable_dataset(4).shuffle(seed=0, buffer_size=16)
        return huggingface.spec(rows.map(dict), shuffle=shuffle, drop_last=False)

    expected = global_batches(spec(), 7, epochs=2)
    assert sorted(row for batch in expected[:9] for (row,) in batch) == list(range(60))
    for step, state in list(enumerate(states_after_each_step(spec(), 7, 2)))[::4]:
        assert global_batches(spec(), 7, 2, epochs=2, state=state) == expected[step:]


def test_options_that_cannot_apply_say_so(tmp_path):
    data = Dataset.from_dict({"x": [1]})
    data.save_to_disk(tmp_path)
    for source in data, tmp_path:
        with pytest.warns(UserWarning, match="streaming does nothing"):
            assert len(Loader(huggingface.spec(source, streaming=True), 1)) == 1


def test_padding_changes_no_value():
    def padded(*cells, pad=0):
        rows = [{"x": cell} for cell in cells]
        return whole(bucketed.spec(rows, lengths=[1] * len(rows), pad_values={"x": pad}))["x"]

    assert padded([1], [0.5, 2.5]).tolist() == [[1, 0], [0.5, 2.5]]
    assert padded([], [2**24 + 1]).tolist() == [[0], [2**24 + 1]]
    for cell, pad in ([True], -100), ([1], 0.5), (torch.ones(1, dtype=torch.uint8), -100):
        with pytest.raises(DataError, match=f"Field 'x' holds torch.* cannot be padded with {pad}"):
            padded(cell, cell, pad=pad)
    with pytest.raises(DataError, match="cannot be padded with 0.5"):
        huggingface.spec(Dataset.from_dict({"x": [[1], [1, 2]]}), pad_values={"x": 0.5})


def shuffled_stream(seed):
    return Dataset.from_dict({"x": list(range(60))}).to_iterable_dataset(3).shuffle(seed=seed, buffer_size=20)


def test_rows_held_out_of_a_shuffled_stream_stay_out_in_every_epoch():
    held_out = {row["x"] for row in shuffled_stream(1).take(10)}
    loader = Loader(huggingface.spec(shuffled_stream(1).skip(10)), 10)
    for _ in range(3):
        assert {row for batch in loader for row in batch["x"].tolist()} == set(range(60)) - held_out


def test_a_stream_that_is_shuffled_with_another_seed_does_not_resume():
    state = states_after_each_step(huggingface.spec(shuffled_stream(1)), 10, 1)[1]
    with pytest.raises(DataError, match=r"the seed in its own shuffle\(\)"):
        Loader(huggingface.spec(shuffled_stream(None)), 10).load_state_dict(state)
