"""Padding users' rows in `bucketed` and `huggingface`."""

import io
import math
from functools import partial

import pytest
import torch
from cases import pairs_file
from datasets import Dataset
from support import global_batches, spec_of, states_after_each_step, whole
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, DataCollatorForTokenClassification

from loaderspec import DataError, Loader
from loaderspec.datasets import bucketed, concat, huggingface, mapped, mixture, translation
from loaderspec.specs._contract import traits_of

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
@pytest.mark.slow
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
        with pytest.raises(DataError, match="streaming does nothing"):
            huggingface.spec(source, streaming=True)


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


# Each row ends in values that equal the pad value.
DAYS = [[3.0, 1, 0, 0, 0, 0], [2.0, 0, 0, 0, 0], [0.0, 0, 0, 0], [5.0, 5, 0]]


def sales(pad=0.0, **options):
    rows = [{"x": torch.tensor([day or pad for day in days])} for days in DAYS]
    return bucketed.spec(rows, lengths=list(map(len, DAYS)), pad_values={"x": pad}, shuffle=False, **options)


def widths(spec, pieces=4, name="x", **options):
    with Loader(spec._replace(shuffle=False), 4, **options) as loader:
        return [piece[name].shape[1] for piece in spec.split_fn(loader.peek(), pieces)]


def doubled(batch):
    return {**batch, "x": batch["x"] * 2}


WRAPPERS = {
    "bare": lambda spec: spec,
    "mapped": partial(mapped.spec, function=doubled),
    "batched": partial(mapped.spec, function=doubled, batched=True),
    "mapped twice": lambda spec: mapped.spec(mapped.spec(spec, function=doubled, batched=True), function=dict),
    "prefetch_fn": lambda spec: spec._replace(prefetch_fn=doubled),
    "concat": lambda spec: concat.spec([spec, spec]),
}


@pytest.mark.parametrize("pad", [0.0, math.nan, -100.0])
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_real_values_that_equal_the_pad_value_are_kept(wrap, pad):
    found = widths(wrap(sales(pad)))
    # Doubling turns -100 into another value, and so leaves no proof of where the rows end.
    is_lost = pad == -100 and wrap in (WRAPPERS["batched"], WRAPPERS["prefetch_fn"])
    assert found == ([6] * 4 if is_lost else [6, 5, 4, 3])


@pytest.mark.parametrize("pad", [0, "nan"])
def test_a_mixture_keeps_the_lengths_of_each_sources_rows(pad):
    spec = mixture.spec([sales(float(pad)), sales(float(pad))], weights=[1, 1])
    assert widths(spec) == [6, 6, 5, 5]
    assert traits_of(spec.dataset).count_padding(whole(spec)) == (2 * (24 - 18), 2 * 24)


def add_one_in_place(batch):
    batch["x"] += 1
    return batch


@pytest.mark.parametrize(
    "function",
    [
        lambda batch: {"x": batch["x"].flip(0)},
        lambda batch: {"x": batch["x"].flip(1)},
        lambda batch: {**batch, "weights": torch.ones(len(batch["x"]), 1, 6)},
        add_one_in_place,
    ],
)
def test_a_batch_is_not_trimmed_once_a_function_may_have_moved_its_values(function):
    assert widths(sales()._replace(prefetch_fn=function)) == [6] * 4


def test_a_field_of_lengths_outlives_any_function_that_keeps_the_axes():
    spec = sales(return_lengths=True)
    assert widths(spec._replace(prefetch_fn=add_one_in_place)) == [6, 5, 4, 3]
    assert widths(spec._replace(prefetch_fn=lambda batch: {**batch, "x": batch["x"].repeat(1, 2)})) == [12] * 4


@pytest.mark.parametrize("move", [lambda x: x.flip(1), lambda x: (x + 1).cumsum(1)])
def test_a_field_of_lengths_never_cuts_values_that_have_moved_into_the_padding(move):
    spec = sales(return_lengths=True)._replace(prefetch_fn=lambda batch: {**batch, "x": move(batch["x"])})
    assert widths(spec) == [6] * 4


def test_a_source_that_keeps_its_last_batch_keeps_it_when_bucketed():
    assert sum(map(len, Loader(bucketed.spec(spec_of(range(10)), lengths=[1] * 10), 4))) == 10


def test_a_padded_batch_is_saved_as_plain_tensors():
    batch, file = whole(sales()), io.BytesIO()
    torch.save(batch, file)
    file.seek(0)
    assert type(batch["x"]) is torch.Tensor
    assert torch.equal(torch.load(file, weights_only=True)["x"], batch["x"])


def test_translation_keeps_tokens_that_a_function_makes_of_the_pad_id(tmp_path):
    source = translation.spec(pairs_file(tmp_path), bucket=False)
    expected = [len(source.dataset[row][0]) for row in range(4)]
    assert len(set(expected)) > 1
    for spec in source, mapped.spec(source, function=lambda pair: (pair[0] * 0, pair[1])):
        assert widths(spec, name=0) == expected
        assert spec.dataset.traits.count_tokens(whole(spec)) == sum(len(src) + len(tgt) for src, tgt in source.dataset)


@pytest.mark.parametrize("side", ["left", "right"])
def test_fields_of_tokens_stay_aligned_and_others_are_trimmed_on_their_own(of_form, side):
    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-cased", padding_side=side)
    columns = {
        "input_ids": [[0, 6, 0], [0], [5, 0], [0, 7]],
        "labels": [[-100, 1, -100], [-100], [1, -100], [-100, 1]],
        "weights": [[0.0, 1.0, 0.0], [0.0], [1.0, 0.0], [0.0, 1.0]],
        "spans": [[0], [4, 0, 0], [0, 0], [1]],
    }
    spec = huggingface.spec(of_form(**columns), tokenizer=tokenizer, pad_values={"weights": 0, "spans": 0})
    pieces = spec.split_fn(batch := whole(spec), 4)
    assert {name: [piece[name][0].tolist() for piece in pieces] for name in columns} == columns
    assert [piece["attention_mask"].shape[1] for piece in pieces] == [3, 1, 2, 2]
    assert traits_of(spec.dataset).count_tokens(batch) == 8 + 7


def test_a_decoders_labels_keep_their_ignored_ends(of_form):
    labels = [[7, -100, -100], [7, -100], [7], [-100, -100]]
    spec = huggingface.spec(of_form(input_ids=[[5] * 3] * 4, attention_mask=[[1] * 3] * 4, labels=labels))
    assert widths(spec, name="labels") == [3, 2, 1, 2]


def test_bucketed_pads_a_new_field_on_the_side_of_its_source():
    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-cased", padding_side="left")
    source = huggingface.spec(Dataset.from_dict({"input_ids": [[5, 6, 7], [8]]}), tokenizer=tokenizer)
    weighed = mapped.spec(source, function=lambda row: {**row, "weights": row["input_ids"] / 2})
    batch = whole(bucketed.spec(weighed, pad_values={"weights": 0}))
    assert batch["input_ids"].tolist() == [[5, 6, 7], [0, 0, 8]]
    assert torch.equal(batch["weights"], batch["input_ids"] / 2)


def test_bucketed_counts_tokens_by_their_lengths():
    rows = [{"input_ids": torch.zeros(length, dtype=torch.long)} for length in LENGTHS]
    spec = bucketed.spec(rows, lengths=LENGTHS, pad_values={"input_ids": 0})
    assert spec.dataset.traits.count_tokens(whole(spec)) == 8
    assert spec.dataset.traits.count_padding(whole(spec)) == (4, 12)


class Clips:
    """Row 1 alone is unlike the others, and is not among those that are measured."""

    def __init__(self, usual, odd, size=2000):
        self.usual, self.odd, self.size = usual, odd, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        shapes = self.odd if index == 1 else self.usual(index)
        return {name: torch.zeros(shape) for name, shape in zip("ab", shapes)}


def first_clips(clips, return_lengths=True):
    options = {"pad_values": dict.fromkeys(clips[0], 0), "return_lengths": return_lengths, "shuffle": False}
    return Loader(bucketed.spec(clips, lengths=[7] * len(clips), **options), 3).peek()


def test_lengths_are_right_however_rare_the_short_rows_are():
    clips = Clips(lambda _: [(2, 5)], [(2, 3)])
    assert first_clips(clips)["a_lengths"].tolist() == [[2, 5], [2, 3], [2, 5]]
    assert first_clips([clips[row] for row in range(len(clips))])["a_lengths"].tolist() == [5, 3, 5]
    assert first_clips(Clips(lambda _: [(2, 7)], [(2, 3)]))["a_lengths"].tolist() == [7, 3, 7]


@pytest.mark.parametrize(
    ("clips", "message", "expected"),
    [
        (Clips(lambda row: [(1 + row % 3, 4)], [(2, 3)]), "axis of field 'a'", {"a": [[1, 4], [2, 3], [3, 4]]}),
        (Clips(lambda _: [4, 4], [4, 2]), "'a' and 'b' share their lengths", {"a": [4, 4, 4], "b": [4, 2, 4]}),
    ],
)
def test_lengths_that_would_mislead_are_refused(clips, message, expected):
    with pytest.raises(DataError, match=f"{message}.*return_lengths='shapes'"):
        first_clips(clips)
    batch = first_clips(clips, "shapes")
    assert {name: batch[f"{name}_lengths"].tolist() for name in expected} == expected


def test_padding_drops_no_field():
    rows = [{"x": [1]}, {"x": [1, 2], "y": 3}]
    with pytest.raises(DataError, match="Some rows have field 'y'"):
        whole(bucketed.spec(spec_of(rows), lengths=[1, 2], pad_values={"x": 0}))
