"""Data that cannot be what was meant is named, and ordinary files are read."""

import json

import h5py
import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from cases import SENTENCES, wordpiece_file, write_lines
from PIL import Image
from support import invoke, no_warnings, whole, write_h5
from training import classifier, trainer_for

from loaderspec import DataError
from loaderspec.datasets import bert, classification, hdf5, huggingface, imagefolder, tabular, tokens, translation


def columns_of(spec):
    return {name: value.tolist() for name, value in whole(spec)[0].items()}


@pytest.mark.parametrize("first", ["5.1,3.5,0", "7,3,1", "5.1,5.1,setosa"])
def test_a_first_row_of_data_is_not_taken_for_a_header(tmp_path, first):
    path = write_lines(tmp_path / "a.csv", [first, "4.9,3.0,1"])
    for make in tabular.spec, huggingface.spec:
        with pytest.raises(DataError, match="a.csv: the first row .* Set header"):
            make(path)
    with no_warnings():
        found = columns_of(tabular.spec(path, header=False, columns=["0", "1"]))
    assert found == pandas.read_csv(path, header=None, usecols=[0, 1]).rename(columns=str).to_dict("list")


@pytest.mark.parametrize("header", ["0,1,2", "2019,2020,2021", "39,city,77516"])
def test_numbers_that_may_be_names_warn_until_they_are_confirmed(tmp_path, header):
    path = write_lines(tmp_path / "a.csv", [header, "4,5,6"])
    with pytest.warns(UserWarning, match="may be data and no header"):
        assert len(tabular.spec(path).dataset) == 1
    with no_warnings():
        assert list(columns_of(tabular.spec(path, header=True))) == header.split(",")
        assert whole(tabular.spec(path, labels=header.split(",")[0]))[1].tolist() == [4]


@pytest.mark.parametrize("levels", [1, 2, 3])
def test_pandas_unnamed_indices_are_passed_over(tmp_path, levels):
    frame = pandas.DataFrame({"x": [1.5, 2.5], "y": [2, 3]}, index=pandas.MultiIndex.from_arrays([[5, 6]] * levels))
    frame.to_csv(tmp_path / "a.csv")
    with no_warnings():
        assert columns_of(tabular.spec(tmp_path / "a.csv")) == frame.to_dict("list")


def test_a_row_of_totals_is_named(tmp_path):
    with pytest.warns(UserWarning, match="line 4 begins with 'Total'"):
        tabular.spec(write_lines(tmp_path / "a.csv", ["city,x", "a,1", "b,2", "Total,3"]), columns="x")


READERS = {
    "tabular": lambda path, **options: tabular.spec(path, columns="label", **options),
    "translation": lambda path, **options: translation.spec(path, src_col="text", tgt_col="label", **options),
    "classification": lambda path, **options: classification.spec(
        path, tokenizer=wordpiece_file(path.parent), **options
    ),
    "huggingface": huggingface.spec,
}


@pytest.mark.parametrize("reader", READERS)
def test_ragged_rows_are_skipped_only_up_to_a_bound(tmp_path, reader):
    path = write_lines(tmp_path / "a.csv", ["text,label", "w1,0", "w2,1,1", "w3,1", "w4", "w5,0", "w6,1"])
    for bound, line in (0, 3), (1, 5):
        with pytest.raises(DataError, match=f"a.csv, line {line}: expected 2 cells.*max_ragged_rows, which is {bound}"):
            READERS[reader](path, max_ragged_rows=bound)
    with pytest.warns(UserWarning, match="2 rows with too many or too few cells were skipped, from a.csv, line 3"):
        assert len(READERS[reader](path, max_ragged_rows=2).dataset) == 4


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


def test_half_a_surrogate_pair_is_named_by_line(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", ['{"text": "w1", "label": "0"}', '{"text": "w1 \\ud83d", "label": "1"}'])
    for make in (
        READERS["classification"],
        READERS["translation"],
        lambda path: bert.spec(path, vocab_file=wordpiece_file(tmp_path)),
    ):
        with pytest.raises(DataError, match="a.jsonl, line 2: .*half of a surrogate pair"):
            make(path)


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


def pictures(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(folder / name)
    return folder


TRAINING = "train/cat/1.png", "train/dog/1.png"


def test_validation_images_are_numbered_as_the_training_set_is(tmp_path):
    (tmp_path / "train/ant").mkdir(parents=True)
    with pytest.warns(UserWarning, match="has no images of cat"):
        spec = imagefolder.spec(pictures(tmp_path, *TRAINING, "val/dog/1.png"), train=False)
    assert whole(spec)[1].tolist() == [1]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([*TRAINING, "val/images/1.png"], r"has classes that .*train lacks \(images\)"),
        ([*TRAINING, "val/1.png", "test/cat/1.png", "test/dog/1.png"], "val has no class folders, so .*test is read"),
        (["train/1.png", "val/1.png"], "several splits.*Each is taken for a class"),
        (["cat/1.png", "Cat/1.png"], "differ only in case"),
        (["cat/1.png", "2.png"], "1 images in .* itself"),
    ],
)
def test_image_folders_that_are_not_classes_warn(tmp_path, names, message):
    with pytest.warns(UserWarning, match=message):
        imagefolder.spec(pictures(tmp_path, *names), train=False)


def test_a_validation_folder_without_classes_is_refused_and_a_class_may_be_called_train(tmp_path):
    with pytest.raises(DataError, match="val has no class folders"):
        imagefolder.spec(pictures(tmp_path / "a", *TRAINING, "val/1.png"), train=False)
    with no_warnings():
        assert imagefolder.spec(pictures(tmp_path / "b", "train/1.png", "tram/1.png")).dataset.label_names == [
            "train",
            "tram",
        ]


def test_the_trainer_warns_of_evaluation_data_that_is_numbered_otherwise():
    def table(cities, **options):
        spec = tabular.spec(pa.table({"city": cities}), transforms=[tabular.Categorify()], drop_last=False, **options)
        return spec._replace(
            prefetch_fn=lambda batch: [batch[0]["city"][:, None].expand(-1, 6).float(), batch[0]["city"] % 3]
        )

    training = table(["Lima", "Oslo"])
    trainer = trainer_for(classifier(), train_dataloader=training, global_train_batch_size=2)
    with pytest.warns(UserWarning, match="differs from the training data in categories"):
        trainer.eval(table(["Oslo"]))
    with no_warnings():
        trainer.eval({"same": table(["Oslo"], **training.dataset.learned)})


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


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda folder: tabular.spec(pa.table({"x": [1]}), decimal=","), "decimal"),
        (lambda folder: tabular.spec(folder / "a.parquet", header=False), "header"),
        (lambda folder: tabular.spec(folder / "a.parquet", categories={"x": ["1"]}), "categories"),
        (
            lambda folder: tabular.spec(folder / "a.parquet", transforms=[tabular.Categorify()]),
            "Categorify suits no .* it",
        ),
        (lambda folder: tabular.Loader(folder / "a.parquet", 1, seed_fn=int), "seed_fn"),
        (lambda folder: tokens.spec(folder / "a.h5", max_seq_len=2, dtype="uint32"), "dtype"),
        (lambda folder: translation.spec(folder / "a.txt", tgt_path=folder / "vocab.txt", src_col="en"), "src_col"),
        (lambda folder: bert.spec(folder / "a.txt", vocab_file=folder / "vocab.txt", text_col="body"), "text_col"),
        (
            lambda folder: imagefolder.spec(pictures(folder / "p", "a/1.png"), transform=np.array, crop_size=4),
            "crop_size",
        ),
    ],
)
def test_an_option_that_cannot_apply_says_so(tmp_path, make, named):
    pq.write_table(pa.table({"x": [1]}), tmp_path / "a.parquet")
    write_h5(tmp_path / "a.h5", data=np.arange(9))
    write_lines(tmp_path / "a.txt", wordpiece_file(tmp_path).read_text().split())
    with pytest.warns(UserWarning, match=f"{named} does nothing"):
        make(tmp_path)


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


@pytest.mark.parametrize(
    ("folders", "doubt"),
    [(["cat/train", "cat/test", "dog/train"], "several splits"), (["all/a", "all/b"], "one class")],
)
def test_folders_within_a_class_are_noticed(tmp_path, folders, doubt):
    for folder in folders:
        (tmp_path / folder).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(tmp_path / folder / "a.png")
    with pytest.warns(UserWarning, match=doubt):
        imagefolder.spec(tmp_path)


def test_one_value_may_stand_for_a_list_of_them(tmp_path):
    path = write_lines(tmp_path / "a.csv", ["text,label", "a,1", "b,-1"])
    for unlabelled in -1, "-1":
        spec = classification.spec(path, tokenizer=wordpiece_file(tmp_path), unlabelled=unlabelled)
        assert whole(spec)["labels"].tolist() == [1]
    path = write_lines(tmp_path / "b.csv", ["a,1"])
    features, labels = whole(tabular.spec(path, header=False, labels=1, transforms=tabular.Categorify(0)))
    assert (features["0"].tolist(), labels.tolist()) == ([3], [1])
    with pytest.raises(DataError, match="Give true or false, not 0"):
        tabular.spec(path, header=0)
