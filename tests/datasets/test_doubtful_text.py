"""Text and labels that cannot be what was meant are refused, and ordinary files are read."""

import json
from unicodedata import normalize

import pytest
from cases import SENTENCES, wordpiece_file, write_lines
from chatting import tiny_tokenizer
from support import no_warnings, whole

from loaderspec import DataError, DataWarning, Loader
from loaderspec.datasets import bert, chat, classification, finetuning, huggingface, preference, t5, translation


def labelled(folder, labels, **options):
    rows = [json.dumps({"text": f"w{at}", "label": label}) for at, label in enumerate(labels)]
    return classification.spec(write_lines(folder / "a.jsonl", rows), tokenizer=wordpiece_file(folder), **options)


@pytest.mark.parametrize("other", ["POS", "ｐos", "pos\u200b", "pos."])
def test_labels_that_differ_only_in_spelling_are_refused(tmp_path, other):
    with pytest.raises(DataError, match="line 3: the labels .* and 'pos' differ only"):
        labelled(tmp_path, ["pos", "neg", other])
    assert whole(labelled(tmp_path, ["pos", other], label_names=[other, "pos"]))["labels"].tolist() == [1, 0]


def test_a_label_is_the_same_in_either_unicode_form_and_as_a_float(tmp_path):
    labels = ["été", "hiver", normalize("NFD", "été")]
    first, second, third = whole(labelled(tmp_path, labels))["labels"].tolist()
    assert ({first, second}, third) == ({0, 1}, first)
    assert whole(labelled(tmp_path, labels, label_names=["hiver", "été"]))["labels"].tolist() == [1, 0, 1]
    assert whole(labelled(tmp_path, [5.0, 1.0], label_names=[1, 3, 5]))["labels"].tolist() == [2, 0]
    with pytest.raises(DataError, match="'a' twice"):
        labelled(tmp_path, ["a"], label_names=["a", "a"])


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        (["neutral", "-", "entailment"], {}, [1, 0]),
        (["1", "-", "0"], {}, [1, 0]),
        (["b", "-", "a"], {"label_names": ["a", "b"]}, [1, 0]),
        ([1, -1, 0], {"unlabelled": [-1]}, [1, 0]),
        ([1.0, -1.0, 0.0], {"unlabelled": [-1]}, [1, 0]),
        ([1, None, 0], {}, [1, 0]),
        ([1.5, float("nan"), 0.5], {}, [1.5, 0.5]),
        (["1", "NaN", "0"], {}, [1, 0]),
        (["b", "NA", "a"], {"unlabelled": "NA"}, [1, 0]),
    ],
)
def test_unlabelled_rows_are_skipped_and_counted(tmp_path, labels, options, expected):
    with pytest.warns(DataWarning, match="1 rows .* were skipped"):
        batch = whole(labelled(tmp_path, labels, **options))
    assert (batch["labels"].tolist(), batch["input_ids"][:, 1].tolist()) == (expected, [5, 7])


def test_a_dash_or_a_negative_number_may_be_a_class(tmp_path):
    assert labelled(tmp_path, ["+", "-"]).dataset.label_names == ["+", "-"]
    assert whole(labelled(tmp_path, [-2, -1, 2]))["labels"].tolist() == [-2, -1, 2]
    for labels in [1, -1], [1.0, -1.0], [1, -100], ["pos", "nan"], ["pos", "NULL"]:
        with pytest.raises(DataError, match="line 2: the label .* may or may not be a class.*unlabelled.*label_names"):
            labelled(tmp_path, labels)
        assert whole(labelled(tmp_path, labels, label_names=labels[::-1]))["labels"].tolist() == [1, 0]


def test_a_test_file_needs_no_labels(tmp_path):
    vocabulary = wordpiece_file(tmp_path)
    path = write_lines(tmp_path / "test.tsv", ["index\tsentence", "0\tw0", "1\t", "2\tw2"])
    with pytest.warns(DataWarning, match="has no labels"):
        batch = whole(classification.spec(path, tokenizer=vocabulary))
    assert ("labels" in batch, batch["input_ids"][:, 1].tolist()) == (False, [5, 3, 7])
    with pytest.raises(DataError, match="Set label_col .* or to false"):
        classification.spec(write_lines(tmp_path / "b.tsv", ["text\ttarget", "w0\t1"]), tokenizer=vocabulary)
    with pytest.raises(DataError, match="label_col=False"):
        labelled(tmp_path, [None])
    with no_warnings():
        assert len(labelled(tmp_path, [None], label_col=False).dataset) == 1


def test_text_that_is_mostly_unknown_is_refused(real_data, tmp_path):
    english, german, chinese = (
        real_data / f"ntrex/newstest2019-{name}.txt" for name in ("src.eng", "ref.deu", "ref.zho-CN")
    )
    with pytest.raises(DataError, match="tgt side: about 88% of the tokens are <unk>.*SentencePiece"):
        translation.spec(english, tgt_path=chinese)
    with pytest.raises(DataError, match="are <unk>.*vocab.txt"):
        bert.spec(chinese, vocab_file=wordpiece_file(tmp_path))
    with no_warnings():
        Loader(translation.spec(english, tgt_path=german), 2).peek()
        bert.spec(write_lines(tmp_path / "a.txt", ["", *SENTENCES]), vocab_file=wordpiece_file(tmp_path))


def test_a_small_corpus_of_rare_words_may_be_held_out_but_not_trained_on(tmp_path):
    path = write_lines(tmp_path / "a.tsv", ["src\ttgt", *(f"the a{at} b{at}\tder" for at in range(50))])
    spec = translation.spec(path)
    with pytest.raises(DataError, match="src side: about 67% .* min_freq=1"):
        Loader(spec, 2).peek()
    assert 1 not in whole(translation.spec(path, min_freq=1))[0]
    with pytest.warns(DataWarning, match="100% .* Unless this is held-out data"):
        assert whole(translation.spec(path, src_vocab=translation.SimpleVocab()))[0][0].tolist() == [2, 1, 1, 1, 3]


@pytest.mark.parametrize("forms", [("NFC", "NFC"), ("NFD", "NFD"), ("NFC", "NFD")])
@pytest.mark.parametrize("written", ["NFC", "NFD"])
def test_a_vocabulary_file_spells_either_unicode_form(tmp_path, forms, written):
    words = list(map(normalize, forms, ["Été", "Hà"]))
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<pad>", "<unk>", "</s>"]
    vocabulary = write_lines(tmp_path / "vocab.txt", [*specials, *words])
    path = write_lines(tmp_path / "a.csv", ["text,label", normalize(written, "Été Hà,0")])
    assert whole(classification.spec(path, tokenizer=vocabulary))["input_ids"].tolist() == [[2, 8, 9, 3]]
    for make in bert.spec, t5.spec:
        spec = make(path, vocab_file=vocabulary)
        batch = whole(spec)
        assert {8, 9} <= {*batch["input_ids"][0].tolist(), *batch["labels"][0].tolist()}
        assert ("unicode" in spec.dataset.fingerprint()) == (forms != (written, written))


def test_every_reader_takes_a_separator_quoting_and_no_header(tmp_path):
    path, tokenizer = write_lines(tmp_path / "a.csv", ['"one~a,b~yes']), tiny_tokenizer()
    options = {"separator": "~", "quoting": False, "header": False}
    tokenised = {"tokenizer": tokenizer, "max_seq_len": 99, **options}

    def text(spec, field="input_ids"):
        return tokenizer.decode(whole(spec)[field][0])

    pairs = translation.spec(path, src_col=0, tgt_col=1, min_freq=1, **options).dataset
    assert pairs.decode(pairs[0]) == '"one → a,b'
    assert text(classification.spec(path, text_cols=0, label_col=2, **tokenised)) == '"one'
    assert text(chat.spec(path, prompt_col=0, response_col=1, **tokenised)) == '"onea,b</s>'
    columns = {"prompt": "0", "response": "1"}
    assert text(finetuning.spec(path, preprocessing_fn=columns, **tokenised)) == '"onea,b</s>'
    assert whole(huggingface.spec(path, **options))["0"] == ['"one']
    path = write_lines(tmp_path / "b.csv", ["prompt~chosen~rejected", '"one~a,b~no'])
    assert text(preference.spec(path, **tokenised | {"header": True}), "chosen_input_ids") == '"onea,b</s>'
    path = write_lines(tmp_path / "c.csv", ["w0,w0~w1"])
    vocabulary = write_lines(tmp_path / "v.txt", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "w1"])
    assert whole(bert.spec(path, vocab_file=vocabulary, text_col=1, **options))["labels"].tolist() == [[-100, 5, -100]]
    vocabulary = write_lines(tmp_path / "v.vocab", ["<pad>", "<unk>", "</s>", "w1"])
    assert whole(t5.spec(path, vocab_file=vocabulary, text_col=1, **options))["labels"].tolist() == [[103, 3, 2]]


def test_a_vocabulary_beside_the_text_is_not_trained_on(tmp_path):
    vocabulary, text = wordpiece_file(tmp_path), write_lines(tmp_path / "a.txt", SENTENCES)
    rows = [len(bert.spec(path, vocab_file=vocabulary, max_seq_len=4).dataset) for path in (tmp_path, text)]
    assert rows[0] == rows[1]


def test_parallel_files_are_paired_only_if_their_names_match(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = "en/books.en en/news.en de/books.de de/news.de fr/actualites fr/livres zh/法律 zh/新闻 ja/報道 ja/法律"
    for name in [*names.split(), "train.en", "train.de", "test.de"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_lines(tmp_path / f"{name}.txt", [f"{name} {name}"])

    def pairs(path, tgt_path):
        dataset = translation.spec(path, tgt_path=tgt_path).dataset
        return [dataset.decode(row).split()[::3] for row in dataset]

    english, french = ["en/books.en.txt", "en/news.en.txt"], ["fr/livres.txt", "fr/actualites.txt"]
    with no_warnings():
        assert pairs("en", "de") == [["en/books.en", "de/books.de"], ["en/news.en", "de/news.de"]]
        assert pairs(english, french) == [["en/books.en", "fr/livres"], ["en/news.en", "fr/actualites"]]
        both = ["train.en.txt", "train.de.txt"]
        assert pairs(both, both[::-1]) == [["train.en", "train.de"], ["train.de", "train.en"]]
    for sides in ("en", "fr"), (english, "fr"), (["en"], ["fr/*"]), ("zh", "ja"):
        with pytest.raises(DataError, match="whose name does not match.*as lists"):
            pairs(*sides)
    with pytest.raises(DataError, match="does not match. List both sides in the same order"):
        pairs(english, ["de/news.de.txt", "de/books.de.txt"])
    with pytest.raises(DataError, match="named as both sides"):
        pairs("train.en.txt", tmp_path / "train.en.txt")
    with pytest.raises(DataError, match="test.de.txt beside train.en.txt"):
        pairs("train.en.txt", "test.de.txt")


def test_a_header_in_capitals_keeps_its_labels_and_a_file_without_rows_is_named(tmp_path):
    path, options = write_lines(tmp_path / "a.csv", ["TEXT,LABEL", "w1,b", "w2,a"]), {"tokenizer": tiny_tokenizer()}
    assert whole(huggingface.spec(path, text_cols="text", **options))["labels"].tolist() == [1, 0]
    with pytest.raises(DataError, match="b.csv has 0 rows"):
        huggingface.spec(write_lines(tmp_path / "b.csv", ["text,label"]), text_cols="text", **options)
    with pytest.raises(DataError, match="c.jsonl is empty"):
        classification.spec(write_lines(tmp_path / "c.jsonl", []), **options)
