"""Classification tables and Hugging Face datasets, against the tokenizer's and the library's own results."""

import pytest
import torch
from cases import write_lines
from datasets import Dataset, DatasetDict
from support import global_batches, states_after_each_step
from transformers import AutoTokenizer, DataCollatorWithPadding

from loaderspec import DataError, DataWarning, Loader
from loaderspec.datasets import bucketed, classification, huggingface, stream

NAME = "google-bert/bert-base-cased"
FIRST = ['"Stop," he said', "NA", "A longer sentence, with many more words than will fit in it"] * 12
SECOND = ["Yes", 'It is 5" long', "None"] * 12


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(NAME)


def first_batch(spec, size=32):
    return Loader(spec._replace(shuffle=False, drop_last=False), size).peek()


def assert_same(batch, expected):
    assert {name: value.tolist() for name, value in batch.items()} == {
        name: value.tolist() for name, value in expected.items()
    }


@pytest.mark.parametrize(
    ("header", "row", "labels"),
    [
        ("\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String", "{2}\t1\t2\t{0}\t{1}", ["1", "0", "2"]),
        (
            "index\tsentence1\tsentence2\tlabel1\tgold_label",
            "0\t{0}\t{1}\tx\t{2}",
            ["neutral", "entailment", "contradiction"],
        ),
        ("sentence\tlabel", "{0}\t{2}", ["1", "0", "2"]),
    ],
    ids=["mrpc", "mnli", "sst2"],
)
@pytest.mark.parametrize("by_file", [False, True])
def test_glue_layouts_match_the_tokenizer(tmp_path, tokenizer, header, row, labels, by_file):
    path = write_lines(tmp_path / "dev.tsv", [header, *map(row.format, FIRST, SECOND, labels)])
    vocabulary = write_lines(tmp_path / "vocab.txt", tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    with pytest.warns(DataWarning, match="1 rows were truncated"):
        batch = first_batch(classification.spec(path, tokenizer=vocabulary if by_file else tokenizer, max_seq_len=14))
    texts = [FIRST[:3], SECOND[:3]][: 1 + ("{1}" in row)]
    expected = tokenizer(*texts, truncation=True, max_length=14, padding=True, return_tensors="pt")
    assert_same(batch, {**expected, "labels": torch.tensor([1, 0, 2])})


def test_validation_takes_the_training_labels(tmp_path, tokenizer):
    def spec(labels, **options):
        return classification.spec(
            write_lines(tmp_path / "a.csv", ["text,label", *(f"a,{x}" for x in labels)]), tokenizer=tokenizer, **options
        )

    names = spec(["spam", "ham"]).dataset.label_names
    assert first_batch(spec(["spam"], label_names=names))["labels"].tolist() == [1]
    with pytest.raises(DataError, match="line 3: 'Ham' is not one of the labels"):
        spec(["spam", "Ham"], label_names=names)


@pytest.fixture(scope="module")
def raw():
    return Dataset.from_dict({"sentence1": FIRST, "sentence2": SECOND, "label": [0, 1, 1] * 12, "idx": range(36)})


def test_the_tutorials_flow(raw, tokenizer):
    data = raw.map(lambda rows: tokenizer(rows["sentence1"], truncation=True, padding="max_length"), batched=True)
    data.set_format(type="torch", columns=["input_ids", "token_type_ids", "attention_mask", "label"])
    expected = next(iter(torch.utils.data.DataLoader(data, batch_size=32)))
    expected["labels"] = expected.pop("label")
    spec = huggingface.spec(data)
    assert_same(first_batch(spec), expected)
    assert spec.split_fn(first_batch(spec), 16)[0]["input_ids"].shape == (2, 8)


@pytest.mark.parametrize(
    "form", ["plain", "selected", "transform", "collator", "text", "saved", "csv", "stream", "left"]
)
@pytest.mark.slow_except("plain", "text", "left")
def test_every_form_matches_the_transformers_collator(tmp_path, raw, form):
    tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left" if form == "left" else "right")
    source = raw.shuffle(seed=1).select(range(3, 30)) if form in ("selected", "text") else raw

    def encode(rows):
        return {**tokenizer(rows["sentence1"], rows["sentence2"]), "label": rows["label"]}

    data = source.map(encode, batched=True, batch_size=5, writer_batch_size=5, remove_columns=raw.column_names)
    expected = DataCollatorWithPadding(tokenizer)(list(data)[:20])
    given, options = data, {"tokenizer": tokenizer}
    if form == "selected":
        given = raw.map(encode, batched=True, remove_columns=raw.column_names).shuffle(seed=1).select(range(3, 30))
    elif form == "transform":
        given = raw.with_transform(encode)
    elif form == "collator":
        options = {"collate_fn": DataCollatorWithPadding(tokenizer)}
    elif form == "saved":
        DatasetDict(train=data, test=data.select([0])).save_to_disk(given := tmp_path / "saved")
    elif form in ("text", "csv", "stream"):
        raw.to_csv(tmp_path / "a.csv")
        given = {"text": source, "csv": tmp_path / "a.csv", "stream": raw.to_iterable_dataset()}[form]
        options["text_cols"] = ["sentence1", "sentence2"]
    assert_same(first_batch(huggingface.spec(given, **options), 20), expected)


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.slow
def test_an_iterable_dataset_resumes_from_its_own_state(bare):
    data = Dataset.from_dict({"x": range(20)}).to_iterable_dataset(num_shards=2)
    next(iter(data))
    spec = stream.spec(data, shuffle_buffer=8) if bare else huggingface.spec(data, shuffle=False)
    expected = global_batches(spec, 4, epochs=2)
    assert len(expected) == 10
    for step, state in enumerate(states_after_each_step(spec, 4, 2)[:-1]):
        assert global_batches(spec, 4, 2, epochs=2, state=state) == expected[step:]


def test_a_null_never_becomes_a_number():
    with pytest.raises(DataError, match="Row 1 could not be read: its 'count' is null"):
        first_batch(huggingface.spec(Dataset.from_dict({"count": [1, None]})))


def test_trimming_keeps_long_targets_and_unknown_fields_aligned():
    row = {"input_ids": [[5, 0, 0, 0]], "attention_mask": [[1, 0, 0, 0]], "labels": [[7, 8, 9, -100]]}
    for extra, width in ({}, 3), ({"loss_mask": [[1, 0, 0, 0]]}, 4):
        spec = huggingface.spec(Dataset.from_dict(row | extra))
        assert {field.shape[1] for field in spec.split_fn(first_batch(spec), 1)[0].values()} == {width}
    rows = [{"input_ids": [5] * size, "labels": [1] + [-100] * (size - 1)} for size in (2, 3)]
    spec = bucketed.spec(rows, lengths=[2, 3], pad_values={"labels": -100, "input_ids": 0})
    assert [piece["labels"].shape[1] for piece in spec.split_fn(first_batch(spec), 2)] == [2, 3]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_folders_split_goes_through_our_reader_and_gets_label_ids(tmp_path, streaming):
    write_lines(tmp_path / "train.tsv", ["text\tlabel", "other\tneg"])
    write_lines(tmp_path / "dev.tsv", ["text\tlabel", '"open\tpos', "NA\tneg"])
    batch = first_batch(huggingface.spec(tmp_path, split="validation", streaming=streaming, label_names=["pos", "neg"]))
    assert (batch["text"], batch["labels"].tolist()) == (['"open', "NA"], [0, 1])
