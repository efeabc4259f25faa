"""A Hugging Face dataset's labels: missing ones, their names, and the masks beside them."""

import unicodedata

import pytest
import torch
from datasets import ClassLabel, Dataset, Features, List
from support import global_batches, no_warnings, states_after_each_step, whole

from loaderspec import DataError, DataWarning, Loader
from loaderspec.datasets import huggingface, split

FORMS = {
    "arrow": lambda data: data,
    "selected": lambda data: data.select(range(len(data))[::-1]).select(range(len(data))[::-1]),
    "transform": lambda data: data.with_transform(dict),
    "stream": lambda data: data.to_iterable_dataset(),
}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def rows(labels, names=None):
    data = Dataset.from_dict({"x": range(len(labels)), "label": labels})
    return data if names is None else data.cast_column("label", ClassLabel(names=names))


def read(data, **options):
    return {name: values.tolist() for name, values in whole(huggingface.spec(data, **options)).items()}


@each_form
@pytest.mark.parametrize(
    ("data", "options", "labels"),
    [
        (rows([-1, 1, 0], ["a", "b"]), {}, [1, 0]),
        (rows([None, 1, 0]), {}, [1, 0]),
        (rows([-1, 1, 0]), {"unlabelled": -1}, [1, 0]),
        (rows([None, 1.5, 0.5]), {}, [1.5, 0.5]),
        (rows([float("nan"), 1.5, 0.5]), {}, [1.5, 0.5]),
        (rows([None, "b", "a"]), {"label_names": ["a", "b"]}, [1, 0]),
        (rows(["", "b", "a"]), {"label_names": ["a", "b"]}, [1, 0]),
    ],
)
def test_a_row_without_a_label_is_only_predicted(form, data, options, labels):
    with pytest.warns(DataWarning, match="no label"):
        assert read(form(data), **options) == {"x": [1, 2], "labels": labels}
    with no_warnings():
        kept = read(form(data), labelled=False, **options)
    assert (kept["x"], kept["labels"][1:]) == ([0, 1, 2], labels)
    assert not kept["labels"][0] >= 0


@each_form
def test_labels_that_may_be_missing_or_are_all_missing_are_refused(form):
    with pytest.raises(DataError, match="the label -1 .*unlabelled.*label_names"):
        read(form(rows([1, -1])))
    assert read(form(rows([1, -1])), label_names=[-1, 1])["labels"] == [1, 0]
    with pytest.raises(DataError, match="labelled=False"):
        read(form(rows([-1, -1], ["a", "b"])))
    with pytest.raises(DataError, match="list with NaN"):
        read(form(rows([[0.0, 1.0], [float("nan"), 1.0]])))


@pytest.mark.filterwarnings("ignore:.*no label")
def test_a_stream_that_skips_rows_resumes():
    spec = huggingface.spec(rows([0, -1, 1] * 4, ["a", "b"]).to_iterable_dataset(), shuffle=False)
    expected = global_batches(spec, 2)
    assert len(expected) == 4
    for step, state in enumerate(states_after_each_step(spec, 2, 1)[:-1]):
        assert global_batches(spec, 2, 2, state=state) == expected[step:]


@each_form
def test_label_names_match_by_name(form):
    names = ["bad", "café", "good"]
    assert read(form(rows([0, 1, 1], ["good", "bad"])), label_names=names)["labels"] == [2, 0, 0]
    assert read(form(rows([1], ["unused", unicodedata.normalize("NFD", "café")])), label_names=names)["labels"] == [1]
    assert read(form(rows([5, 1, 3])), label_names=[1, 3, 5])["labels"] == [2, 0, 1]
    for data in rows([0, 1], ["good", "new"]), rows(["good", "new"]), rows([0, 1]):
        with pytest.raises(DataError, match="is not one of the labels"):
            read(form(data), label_names=names)
    assert read(form(rows(["good", "new"])), label_names=names, labelled=False)["labels"] == [2, -1]
    assert huggingface.spec(form(rows([0], names))).dataset.learned == {"label_names": names}


@each_form
def test_each_tokens_class_is_matched_by_name(form):
    features = Features({"labels": List(ClassLabel(names=["O", "PER"]))})
    data = Dataset.from_dict({"labels": [[0, 1, -1]]}, features)
    assert read(form(data), label_names=["PER", "LOC", "O"])["labels"] == [[2, 0, -1]]


def test_another_numbering_is_other_data():
    data = rows([0, 1], ["a", "b"])
    state = Loader(huggingface.spec(data), 2).state_dict()
    Loader(huggingface.spec(data, label_names=["a", "b"]), 2).load_state_dict(state)
    with pytest.raises(DataError, match="classes numbered by name"):
        Loader(huggingface.spec(data, label_names=["b", "a"]), 2).load_state_dict(state)


@pytest.mark.parametrize("form", [FORMS["arrow"], FORMS["transform"]])
def test_text_labels_that_are_spelt_alike_are_refused(form):
    assert read(form(rows(["b", "a"])))["labels"] == [1, 0]
    with pytest.raises(DataError, match="differ only in case"):
        read(form(rows(["pos", "neg", "Pos "])))


def test_a_transform_may_number_the_labels_itself():
    def positive(batch):
        return {"x": batch["x"], "labels": [int(label > 0) for label in batch["label"]]}

    assert read(rows([1] * 9 + [-1]).with_transform(positive))["labels"] == [1] * 9 + [0]
    with pytest.warns(DataWarning, match="1 of .* no label"):
        assert read(rows([-1, 2, 0], ["a", "b", "c"]).with_transform(positive)) == {"x": [1, 2], "labels": [1, 0]}
    with pytest.raises(DataError, match="align_labels_with_mapping"):
        read(rows([2, 0], ["a", "b", "c"]).with_transform(positive), label_names=["c", "b", "a"])
    unused = rows([-1, -1], ["a"]).with_transform(lambda batch: {"y": batch["x"]})
    assert read(unused, columns=["y"]) == {"y": [0, 1]}


@pytest.mark.parametrize(
    "transform",
    [
        lambda batch: {"x": [1 / (9 - x) for x in batch["x"]]},
        lambda batch: {"label": [None if x == 9 else 0 for x in batch["x"]]},
    ],
)
def test_a_transforms_fault_is_not_put_on_the_data(transform):
    with pytest.raises(DataError, match="Row 9 .*The dataset's transform .* Mend that function"):
        read(rows([0] * 10).with_transform(transform))


@each_form
@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks", "loss_mask", "response_mask", "label_mask"])
def test_a_stored_mask_takes_the_loss_off_its_labels(form, mask):
    ids = [[5, 6, 7], [8, 9, 4]]
    data = Dataset.from_dict({"input_ids": ids, "labels": ids, mask: [[0, 1, 1], [0, 0, 1]]})
    assert read(form(data))["labels"] == [[-100, 6, 7], [-100, -100, 4]]


def test_labels_in_torchs_format_keep_their_type():
    data = rows([0, 1], ["b", "a"]).to_iterable_dataset().with_format("torch")
    labels = whole(huggingface.spec(data, label_names=["a", "b"]))["labels"]
    assert (labels.tolist(), labels.dtype) == ([1, 0], torch.int64)


@pytest.mark.filterwarnings("ignore:.*have no label")
@pytest.mark.parametrize("options", [{}, {"stratify": "labels"}, {"groups": lambda row: int(row["x"]) // 3}])
def test_a_rows_part_does_not_depend_on_which_others_have_a_label(options):
    def held_out(**asked):
        source = huggingface.spec(rows([0, 1, -1, 1] * 15, ["no", "yes"]), **asked)
        return whole(split.spec(source, fractions=[0.7, 0.3], part=1, **options))["x"].tolist()

    assert held_out() == [row for row in held_out(labelled=False) if row % 4 != 2]
