"""Text and labels that cannot be what was meant are refused, and ordinary files are read."""

import json

import pytest
from cases import SENTENCES, wordpiece_file, write_lines
from support import no_warnings, whole

from loaderspec import DataError
from loaderspec.datasets import bert, classification, huggingface, translation


def labelled(folder, labels, **options):
    rows = [json.dumps({"text": f"w{at}", "label": label}) for at, label in enumerate(labels)]
    return classification.spec(write_lines(folder / "a.jsonl", rows), tokenizer=wordpiece_file(folder), **options)


@pytest.mark.parametrize("other", ["POS", "ｐos"])
def test_labels_that_differ_only_in_spelling_warn(tmp_path, other):
    with pytest.warns(UserWarning, match=f"line 3: the labels {other!r} and 'pos'"):
        labelled(tmp_path, ["pos", "neg", other])
    with no_warnings():
        labelled(tmp_path, ["pos", "neg", other], label_names=["pos", "neg", other])


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        (["neutral", "-", "entailment"], {}, [1, 0]),
        (["1", "-", "0"], {}, [1, 0]),
        (["b", "-", "a"], {"label_names": ["a", "b"]}, [1, 0]),
        ([1, -1, 0], {"unlabelled": [-1]}, [1, 0]),
        ([1, None, 0], {}, [1, 0]),
    ],
)
def test_unlabelled_rows_are_skipped_and_counted(tmp_path, labels, options, expected):
    with pytest.warns(UserWarning, match="1 rows .* were skipped"):
        batch = whole(labelled(tmp_path, labels, **options))
    assert (batch["labels"].tolist(), batch["input_ids"][:, 1].tolist()) == (expected, [5, 7])


def test_a_dash_or_a_negative_number_may_be_a_class(tmp_path):
    assert labelled(tmp_path, ["+", "-"]).dataset.label_names == ["+", "-"]
    with pytest.warns(UserWarning, match="the label -1.*unlabelled"):
        assert whole(labelled(tmp_path, [1, -1]))["labels"].tolist() == [1, -1]


def test_a_test_file_needs_no_labels(tmp_path):
    vocabulary = wordpiece_file(tmp_path)
    path = write_lines(tmp_path / "test.tsv", ["index\tsentence", "0\tw0", "1\t", "2\tw2"])
    with pytest.warns(UserWarning, match="has no labels"):
        batch = whole(classification.spec(path, tokenizer=vocabulary))
    assert ("labels" in batch, batch["input_ids"][:, 1].tolist()) == (False, [5, 3, 7])
    with pytest.raises(DataError, match="Set label_col .* or to false"):
        classification.spec(write_lines(tmp_path / "b.tsv", ["text\ttarget", "w0\t1"]), tokenizer=vocabulary)
    with pytest.raises(DataError, match="label_col=False"):
        labelled(tmp_path, [None])
    with no_warnings():
        assert len(labelled(tmp_path, [None], label_col=False).dataset) == 1


def test_text_that_is_mostly_unknown_warns(real_data, tmp_path):
    english, german, chinese = (
        real_data / f"ntrex/newstest2019-{name}.txt" for name in ("src.eng", "ref.deu", "ref.zho-CN")
    )
    with pytest.warns(UserWarning, match="tgt side: about 88% of the tokens are <unk>.*SentencePiece"):
        translation.spec(english, tgt_path=chinese)
    with pytest.warns(UserWarning, match="are <unk>.*vocab.txt"):
        bert.spec(chinese, vocab_file=wordpiece_file(tmp_path))
    with no_warnings():
        translation.spec(english, tgt_path=german)
        bert.spec(write_lines(tmp_path / "a.txt", SENTENCES), vocab_file=wordpiece_file(tmp_path))


def test_a_split_of_a_folder_is_that_split_alone(tmp_path):
    for number, name in enumerate(["train_test_split/train", "train_test_split/test"]):
        (tmp_path / "a/train_test_split").mkdir(parents=True, exist_ok=True)
        write_lines(tmp_path / f"a/{name}.csv", ["x", str(number)])
    assert [whole(huggingface.spec(tmp_path / "a", split=name))["x"].tolist() for name in ("train", "test")] == [
        [0],
        [1],
    ]
    (tmp_path / "b").mkdir()
    for name in "data", "holdout":
        write_lines(tmp_path / f"b/{name}.jsonl", ['{"x": 1}'])
    with pytest.warns(UserWarning, match="holdout.jsonl beside data.jsonl"):
        huggingface.spec(tmp_path / "b", split="train")
    with pytest.raises(DataError, match="is read whole, so split='test' cannot apply"):
        huggingface.spec(tmp_path / "b/holdout.jsonl", split="test")


def test_a_vocabulary_beside_the_text_is_not_trained_on(tmp_path):
    vocabulary, text = wordpiece_file(tmp_path), write_lines(tmp_path / "a.txt", SENTENCES)
    rows = [len(bert.spec(path, vocab_file=vocabulary, max_seq_len=4).dataset) for path in (tmp_path, text)]
    assert rows[0] == rows[1]


def test_parallel_folders_whose_names_do_not_match_are_noticed(tmp_path):
    for name in "en/books.en", "en/news.en", "de/books.de", "de/news.de", "fr/actualites", "fr/livres":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_lines(tmp_path / f"{name}.txt", ["a a"])
    with no_warnings():
        translation.spec(tmp_path / "en", tgt_path=tmp_path / "de")
    with pytest.warns(UserWarning, match="books.en.txt is paired with .*actualites"):
        translation.spec(tmp_path / "en", tgt_path=tmp_path / "fr")
