"""What a resume takes for a change of data, and what it does not."""

import inspect
import json
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
from cases import SENTENCES, WORDS, pairs_file, pixels, wordpiece_file, write_cifar, write_lines, write_pictures
from support import spec_of, states_after_each_step, write_h5
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms

from loaderspec import DataError, Loader
from loaderspec.datasets import (
    bert,
    bucketed,
    cifar10,
    classification,
    concat,
    filtered,
    hdf5_images,
    imagefolder,
    mapped,
    mixture,
    split,
    stream,
    t5,
    tabular,
    tokens,
    translation,
    weighted,
)
from loaderspec.specs._contract import compared_on_resume


def augmented(picture, names):
    return picture


def resume(before, after, step=1, size=2):
    loader = Loader(before, size)
    for _ in zip(range(step), loader):
        pass
    Loader(after, size).load_state_dict(json.loads(json.dumps(loader.state_dict())))


@pytest.fixture(scope="module")
def makers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    text, vocabulary = write_lines(folder / "text.txt", SENTENCES), wordpiece_file(folder)
    pieces = write_lines(folder / "pieces.vocab", ["<pad>", "<unk>", "<s>", "</s>", *WORDS])
    labelled = write_lines(folder / "a.csv", ["text,label,other", *["w1,0,1", "w2,1,0"] * 4])
    pictures = write_h5(folder / "a.h5", images=pixels(9, 5, 6), more=pixels(9, 6, 5), labels=np.arange(9))
    np.arange(99, dtype=np.int16).tofile(folder / "a.bin")
    table, rows = pa.table({"x": [1.0, None, 3, 4], "y": [0, 1, 0, 1], "z": [[1]] * 4}), spec_of(range(20))
    return {
        "bert": partial(bert.spec, text, vocab_file=vocabulary, max_seq_len=16),
        "t5": partial(t5.spec, text, vocab_file=pieces, max_seq_len=16),
        "classification": partial(classification.spec, labelled, tokenizer=vocabulary),
        "translation": partial(translation.spec, pairs_file(folder)),
        "tokens": partial(tokens.spec, folder / "a.bin", max_seq_len=4),
        "tabular": partial(tabular.spec, table, columns=["x", "y", "z"]),
        "cifar10": partial(cifar10.spec, write_cifar(folder)),
        "imagefolder": partial(imagefolder.spec, write_pictures(folder), crop_size=7, train=False),
        "hdf5_images": partial(hdf5_images.spec, pictures),
        "bucketed": partial(bucketed.spec, [np.ones(3)] * 9, lengths=[3] * 9),
        "stream": stream.spec,
        "split": partial(split.spec, rows, fractions=[0.5, 0.5], part=0),
        "filtered": partial(filtered.spec, rows),
        "mapped": partial(mapped.spec, rows, function=abs),
        "weighted": partial(weighted.spec, rows, num_samples=10),
        "mixture": partial(mixture.spec, [rows, rows], weights=[1, 1]),
    }


CHANGES = [
    ("bert", "masked_lm_prob", 0.15, 0.4),
    ("bert", "mask_whole_word", False, True),
    ("bert", "max_predictions_per_seq", 2, 3),
    ("bert", "features", "huggingface", "cerebras"),
    ("t5", "mean_span_length", 3, 3.01),
    ("t5", "extra_ids", 100, 50),
    ("classification", "label_col", "label", "other"),
    ("tokens", "features", "huggingface", "cerebras"),
    ("tokens", "dtype", "uint16", "int16"),
    ("tabular", "labels", "z", "y"),
    ("tabular", "transforms", [tabular.FillNull(0)], [tabular.FillNull(-1)]),
    ("tabular", "transforms", [tabular.Cast("int8", "y")], [tabular.Cast("int16", "y")]),
    ("tabular", "transforms", [tabular.Padding(2)], [tabular.Padding(3)]),
    ("cifar10", "augment", True, False),
    ("cifar10", "transform", transforms.RandomCrop(4), transforms.RandomCrop(5)),
    ("imagefolder", "resize_size", 8, 9),
    ("imagefolder", "mean", [0.5], [0.4]),
    ("hdf5_images", "images", "images", "more"),
    ("hdf5_images", "flip", False, True),
    ("bucketed", "pad_values", 0, -1),
    ("stream", "iterable", list(range(10)), list(range(30))),
    ("split", "seed", 0, 1),
    ("split", "part", 0, 1),
    ("filtered", "keep", [0, 1, 2], [0, 1, 3]),
    ("mapped", "function", abs, float),
    ("mapped", "function", lambda row: row + 1, lambda row: row + 2),
    ("mapped", "function", partial(pow, exp=2), partial(pow, exp=3)),
    ("weighted", "weights", range(20), range(1, 21)),
    ("weighted", "balance_by", [0, 1] * 10, [0, 0, 0, 1] * 5),
    ("weighted", "num_samples", 10, 12),
    ("mixture", "weights", [1, 1], [2, 1]),
    ("mixture", "stages", None, [{"start": 1, "weights": [1, 0]}]),
]


@pytest.mark.parametrize(("name", "option", "before", "after"), CHANGES, ids=[f"{c[0]} {c[1]}" for c in CHANGES])
def test_a_changed_option_is_refused(makers, name, option, before, after):
    resume(makers[name](**{option: before}), makers[name](**{option: before}))
    with pytest.raises(DataError, match="has changed since"):
        resume(makers[name](**{option: before}), makers[name](**{option: after}))


@pytest.mark.filterwarnings("ignore:torch's")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda spec: concat.spec([split.spec(spec, fractions=[0.5, 0.5], part=0)]),
        lambda spec: bucketed.spec(spec, lengths=[1] * len(spec.dataset)),
        lambda spec: mixture.spec([spec, stream.spec(spec.dataset[0] for _ in range(2000))], weights=[1, 0]),
        lambda spec: spec_of(Subset(ConcatDataset([mixture.spec([spec], weights=[1]).dataset]), range(8))),
    ],
    ids=["operations", "bucketed", "mixed stream", "torch"],
)
def test_options_are_compared_beneath_any_wrapper(makers, wrap):
    resume(wrap(makers["tokens"]()), wrap(makers["tokens"]()), step=0)
    with pytest.raises(DataError, match="features was 'huggingface' and is now 'cerebras'"):
        resume(wrap(makers["tokens"]()), wrap(makers["tokens"](features="cerebras")), step=0)


@pytest.mark.parametrize(
    ("name", "option", "before", "after"),
    [
        ("mixture", "weights", [7, 3], [0.7, 0.3]),
        ("mixture", "stages", None, [{"start": 2, "weights": [1, 0]}]),
        ("mixture", "stages", [{"start": 50, "weights": [1, 0]}], [{"start": 60, "weights": [0, 1]}]),
        ("weighted", "weights", np.arange(20), np.arange(20) * 0.1),
        ("filtered", "keep", [0, 1, 2], lambda row: row < 3),
        ("classification", "label_col", None, "label"),
        ("tabular", "labels", "y", ["y"]),
        ("tokens", "dtype", None, "uint16"),
        ("imagefolder", "resize_size", None, 8),
        ("cifar10", "augment", None, True),
        ("cifar10", "download", False, True),
        ("bert", "max_predictions_per_seq", None, 2),
        ("translation", "encoding", "utf-8", "UTF8"),
        ("cifar10", "transform", *(transforms.Compose([partial(augmented, names=set(s))]) for s in ([0, 8], [8, 0]))),
        ("translation", "drop_last", False, True),
    ],
)
def test_the_same_rows_written_differently_are_no_change(makers, name, option, before, after):
    resume(makers[name](**{option: before}), makers[name](**{option: after}))


def test_a_stage_is_in_the_future_only_until_rows_were_drawn_for_it(makers):
    def nested(start):
        stages = start and [{"start": start, "weights": [1, 0]}]
        return mixture.spec([makers["mixture"](stages=stages), spec_of(range(10))], weights=[1, 3])

    state = states_after_each_step(nested(None), 10, 2)[6]
    Loader(nested(15), 10).load_state_dict(state)
    with pytest.raises(DataError, match="in source 0, weights was"):
        Loader(nested(14), 10).load_state_dict(state)
    # Bucketing has already drawn the whole of its window.
    with pytest.raises(DataError, match="weights was"):
        resume(*(bucketed.spec(nested(start), lengths=[1] * 50) for start in (None, 10)))


def test_a_new_argument_is_compared_without_being_listed_and_older_states_still_load(makers):
    @compared_on_resume()
    def spec(level=1):
        return makers["tokens"]()

    assert list(inspect.signature(spec).parameters) == ["level"]
    resume(makers["tokens"](), spec(level=2))
    with pytest.raises(DataError, match="level was 1 and is now 2"):
        resume(spec(), spec(level=2))


def test_the_batch_size_of_a_bucketed_order_may_change_only_between_epochs(makers):
    states = states_after_each_step(makers["translation"](), 5, 1)
    for drop_kind in False, True:
        first, last = ({k: v for k, v in states[at].items() if not (drop_kind and k == "order_kind")} for at in (1, -1))
        Loader(makers["translation"](), 4).load_state_dict(last)
        with pytest.raises(DataError, match="the order was 'bucketed at a batch size of 5'"):
            Loader(makers["translation"](), 4).load_state_dict(first)
        with pytest.raises(DataError, match="the order was"):
            Loader(makers["translation"](max_tokens=40), 5).load_state_dict(last)


def test_a_users_fingerprint_may_hold_a_built_in_ones(makers):
    class Wrapper(list):
        def fingerprint(self):
            return {"inner": mixture.spec([makers["tokens"]()], weights=[1]).dataset.fingerprint()}

    assert "options" not in json.dumps(Loader(spec_of(Wrapper(range(4))), 2).state_dict())
