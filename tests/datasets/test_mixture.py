import json
import warnings
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from cases import WORDS, pairs_file, write_lines
from support import (
    ROOT,
    ByEpoch,
    Counter,
    Noisy,
    evaluation_loader,
    global_batches,
    numbers,
    spec_of,
    states_after_each_step,
    write_h5,
)

from loaderspec import DataError, DataWarning, Loader
from loaderspec._formats import ParquetShard
from loaderspec.datasets import (
    bert,
    bucketed,
    classification,
    concat,
    filtered,
    huggingface,
    mapped,
    mixture,
    split,
    stream,
    synthetic,
    t5,
    tabular,
    tokens,
    translation,
    weighted,
)
from loaderspec.specs._runtime import cursor_of


def numbered(*sizes):
    return [spec_of(range(1000 * source, 1000 * source + size)) for source, size in enumerate(sizes)]


def drawn(spec, epochs=1, size=10):
    return torch.cat(list(Loader(spec, size).epochs(epochs))).numpy()


@pytest.mark.parametrize("weights", [[1, 1, 1], [0.7, 0.2, 0.1], [5, 0, 1], [0.001, 0.3141, 0.2718]])
def test_weights_hold_in_every_stretch_and_sources_keep_their_own_passes(weights):
    rows = drawn(mixture.spec(numbered(13, 50, 40), weights=weights), epochs=30)
    for source, size in enumerate([13, 50, 40]):
        excess = np.cumsum(rows // 1000 == source) - np.arange(1, len(rows) + 1) * weights[source] / sum(weights)
        assert np.abs(excess).max() <= 1
        own = rows[rows // 1000 == source] % 1000
        passes = own[: len(own) // size * size].reshape(-1, size)
        assert (np.sort(passes) == np.arange(size)).all()
        assert len(np.unique(passes, axis=0)) == len(passes)


def test_weights_change_by_stage_without_losing_a_row():
    stages = [{"start": 20, "weights": [0, 1]}, {"start": 30, "weights": [3, 1]}]
    rows = drawn(mixture.spec(numbered(25, 25), weights=[1, 1], stages=stages))
    assert [int((part >= 1000).sum()) for part in np.split(rows, [20, 30])] == [10, 10, 5]
    assert len(set(rows)) == 50


def staged():
    return mixture.spec(numbered(500, 500), weights=[9, 1], stages=[{"start": 600, "weights": [1, 3]}])


def beside_a_third(spec):
    return mixture.spec([spec, spec_of(range(2000, 3000))], weights=[1, 1])


WRAPPERS = {
    "mixture": beside_a_third,
    "two mixtures": lambda spec: beside_a_third(beside_a_third(spec)),
    "mixed stream": lambda spec: mixture.spec(
        [spec, stream.spec(lambda: range(2000, 3000))], weights=[1, 1], shuffle=False
    ),
    "bucketed": lambda spec: bucketed.spec(spec, lengths=[1] * 1000, shuffle=False),
    "split": lambda spec: split.spec(spec, fractions=[0.3, 0.7], part=0),
    "filtered": lambda spec: filtered.spec(spec, keep=range(450, 1000)),
    "mapped": lambda spec: mapped.spec(spec, function=int),
    "concat": lambda spec: concat.spec([spec, spec_of(range(2000, 2100))]),
    "weighted": lambda spec: weighted.spec(spec, weights=np.arange(1000) % 500),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_weights_and_stages_hold_beneath_any_wrapper(wrap):
    sources = torch.cat(list(islice(Loader(wrap(staged()), 10).epochs(99), 500))).numpy() // 1000
    inner = sources[sources < 2]
    assert np.bincount(inner[:600]).tolist() == [540, 60]
    assert np.bincount(inner[600:1000]).tolist() == [100, 300]


def test_a_source_that_a_filter_empties_is_named():
    with pytest.warns(DataWarning, match="No row is left to draw of source 0"):
        assert set(drawn(filtered.spec(staged(), keep=range(500, 600))) // 1000) == {1}


@pytest.mark.parametrize("name", ["nested mixture", "bucketed mixture"])
def test_a_released_state_of_a_corrected_order_resumes_at_its_position_with_a_warning(name):
    inner = mixture.spec(numbered(1000, 1000), weights=[9, 1])
    spec = beside_a_third(inner) if name == "nested mixture" else bucketed.spec(inner, lengths=np.arange(2000) % 7 + 1)
    state = json.loads((ROOT / "tests/release/corrected_states.json").read_text())[name]
    with pytest.warns(UserWarning, match="release 0.1.*from row 700 of epoch 0"):
        assert global_batches(spec, 100, state=state) == global_batches(spec, 100)[7:]
    with warnings.catch_warnings(action="error"):
        global_batches(spec, 100, state=states_after_each_step(spec, 100, 1)[7])


def test_users_and_built_in_sources_mix():
    pairs = [(torch.rand(3), torch.tensor(7))] * 10
    spec = mixture.spec([synthetic.spec(10, 3), spec_of(pairs)], weights=[1, 1])
    assert global_batches(spec, 4) == global_batches(spec, 4, 3, num_workers=1)
    assert sum(row[1] == 7 for row in global_batches(spec, 4)[0]) == 2


def test_a_stream_can_be_a_source():
    spec = mixture.spec([stream.spec(lambda: range(5)), *numbered(0, 7)[1:]], weights=[3, 1], shuffle=False)
    assert np.bincount(Loader(spec, 40).peek() // 1000).tolist() == [30, 10]


def test_built_in_sources_keep_the_batched_path_and_never_mix_conventions(tmp_path):
    path = write_h5(tmp_path / "a.h5", data=np.arange(99))
    ours, theirs = (tokens.spec(path, max_seq_len=4, features=name) for name in ("huggingface", "cerebras"))
    assert cursor_of(Loader(mixture.spec([ours, ours], weights=[1, 1]), 4)).reader.thread_safe
    with pytest.raises(DataError, match="differ in features"):
        mixture.spec([ours, theirs], weights=[1, 1])
    with pytest.raises(DataError, match="disagree on field"):
        Loader(mixture.spec([synthetic.spec(4, 2), synthetic.spec(4, 3)], weights=[1, 1]), 4).peek()


def test_sources_must_number_their_words_alike(tmp_path):
    pairs = [translation.spec(pairs_file(tmp_path), min_freq=count) for count in (1, 5)]
    with pytest.raises(DataError, match="differ in src_vocab"):
        mixture.spec(pairs, weights=[1, 1])


@pytest.mark.parametrize("weights", [[1], [0, 0], [1, -1], [1, float("nan")], ["a", "b"]])
def test_unsound_weights_are_refused(weights):
    with pytest.raises(DataError, match="weights must be"):
        mixture.spec(numbered(3, 3), weights=weights)


def test_a_mixed_stream_sets_each_passs_epoch():
    spec = mixture.spec([stream.spec(ByEpoch(3)), *numbered(0, 7)[1:]], weights=[1, 1], shuffle=False)
    assert [row for row in Loader(spec, 14).peek().tolist() if row < 1000] == [0, 1, 2, 100, 101, 102, 200]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_mixed_stream_resumes_from_its_streams_states_without_a_replay(shuffle, workers):
    rare = mixture.spec([stream.spec(ByEpoch(7, lambda row: -row)), *numbered(0, 0, 9)[2:]], weights=[1, 1])
    often = ByEpoch(900, lambda row: 10**6 + row)
    spec = mixture.spec([stream.spec(often), rare, *numbered(0, 700)[1:]], weights=[300, 1, 200], shuffle=shuffle)
    loader = Loader(spec, 250, seed=5, num_workers=workers)
    batches, states = zip(*[(batch.tolist(), json.dumps(loader.state_dict())) for batch in islice(loader, 20)])
    loader.stop()
    for step in 0, 4, 8, 13:
        with Loader(spec, 250, num_workers=workers) as resumed, warnings.catch_warnings():
            warnings.filterwarnings("error", "Replaying")
            resumed.load_state_dict(json.loads(states[step]))
            often.reads.clear()
            rest = iter(resumed)
            assert next(rest).tolist() == batches[step + 1]
            assert len(often.reads) <= 2 * 1024 * 0.6 + 1
            assert [(batch.tolist(), json.dumps(resumed.state_dict())) for batch in islice(rest, 4)] == list(
                zip(batches, states)
            )[step + 2 : step + 6]


def test_a_table_beside_a_stream_is_not_decoded_for_each_row(tmp_path, monkeypatch):
    pq.write_table(pa.table({"x": np.arange(200_000)}), tmp_path / "a.parquet", row_group_size=4000)
    table, decoded, take = tabular.spec(tmp_path), [], ParquetShard.take_block
    spec = mixture.spec([table, stream.spec([table.dataset[0]], collate_fn=table.collate_fn)], weights=[1, 1])
    monkeypatch.setattr(ParquetShard, "take_block", lambda *given: decoded.append(1) or take(*given))
    assert len(list(islice(Loader(spec, 256), 24))) == 24
    assert len(decoded) <= 50


@pytest.fixture
def text_specs(tmp_path):
    """Each kind of text dataset, by a function of its vocabulary's words."""
    from datasets import Dataset
    from transformers import BertTokenizerFast

    text, table = write_lines(tmp_path / "a.txt", WORDS), write_lines(tmp_path / "a.csv", ["text,label", "w1 w2,0"])

    def vocabulary(words):
        specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<pad>", "<unk>", "</s>"]
        return write_lines(tmp_path / f"{words[0]}-{len(words)}.txt", specials + words)

    def tokenizer(words):
        return BertTokenizerFast({word: at for at, word in enumerate(vocabulary(words).read_text().split())})

    rows = Dataset.from_dict({"input_ids": [[2, 9, 3]]})
    return {
        "bert": lambda words: bert.spec(text, vocab_file=vocabulary(words), max_seq_len=8),
        "t5": lambda words: t5.spec(text, vocab_file=vocabulary(words), max_seq_len=8),
        "classification": lambda words: classification.spec(table, tokenizer=vocabulary(words)),
        "huggingface": lambda words: huggingface.spec(rows, tokenizer=tokenizer(words)),
        "formatted": lambda words: huggingface.spec(rows.with_transform(dict), tokenizer=tokenizer(words)),
        "streamed": lambda words: huggingface.spec(rows.to_iterable_dataset(), tokenizer=tokenizer(words)),
        "nested": lambda words: mapped.spec(
            concat.spec([bert.spec(text, vocab_file=vocabulary(words))]), function=dict
        ),
    }


@pytest.mark.parametrize("kind", ["bert", "t5", "classification", "huggingface", "formatted", "streamed", "nested"])
def test_sources_with_different_vocabularies_are_refused(text_specs, kind):
    make = text_specs[kind]
    assert mixture.spec([make(WORDS), make(WORDS)], weights=[1, 1])
    with pytest.raises(DataError, match="Sources 0 and 2 differ in vocabulary"):
        mixture.spec([make(WORDS), make(WORDS), make(WORDS[::-1])], weights=[1, 1, 1])


def test_a_vocabulary_agrees_with_one_that_adds_to_it_unless_that_moves_the_sentinels(text_specs):
    assert (
        concat.spec([text_specs["bert"](WORDS[:30]), text_specs["bert"](WORDS)]).dataset.traits.model_options()[
            "vocab_size"
        ]
        == 48
    )
    with pytest.raises(DataError, match="differ in extra_ids"):
        concat.spec([text_specs["t5"](WORDS[:30]), text_specs["t5"](WORDS)])


def test_classes_in_another_order_are_refused():
    from datasets import ClassLabel, Dataset

    def labelled(names, **options):
        return huggingface.spec(
            Dataset.from_dict({"label": [0]}).cast_column("label", ClassLabel(names=names)), **options
        )

    with pytest.raises(DataError, match="differ in label_names"):
        concat.spec([labelled(["bad", "good"]), labelled(["good", "bad"])])
    both = concat.spec(
        [labelled(["bad", "good"]), labelled(["good", "bad"], label_names=["bad", "good"])], shuffle=False
    )
    assert Loader(both, 2).peek()["labels"].tolist() == [0, 1]


def test_sources_that_pad_on_the_left_are_joined_on_the_left():
    from types import SimpleNamespace

    from datasets import Dataset

    tokenizer = SimpleNamespace(pad_token_id=0, padding_side="left")
    sources = [huggingface.spec(Dataset.from_dict({"input_ids": [ids]}), tokenizer=tokenizer) for ids in ([5], [6, 7])]
    assert Loader(mixture.spec(sources, weights=[1, 1]), 2).peek()["input_ids"].tolist() == [[0, 5], [6, 7]]


@pytest.mark.filterwarnings("ignore:Row")
def test_a_replacement_obeys_weights_classes_and_token_budgets():
    def indices(spec):
        return np.array(numbers(batch[0] for batch in Loader(spec, 10, max_bad_rows=999)))

    damaged = spec_of(Noisy(100, broken=range(0, 100, 2)))
    other = spec_of([(1000, torch.zeros(3))] * 900)
    assert (indices(mixture.spec([damaged, other], weights=[9, 1])) == 1000).sum() == 100
    assert indices(weighted.spec(damaged, weights=np.arange(100) < 20)).max() < 20
    assert (indices(weighted.spec(damaged, balance_by=np.arange(100) < 20)) < 20).sum() == 50
    lengths = np.where(np.arange(100) < 50, 2, 20)
    batches = Loader(bucketed.spec(damaged, lengths=lengths, max_tokens=40), 16, max_bad_rows=99)
    assert max(len(rows) * lengths[rows.numpy()].max() for rows, _ in batches) == 40


def test_evaluation_sees_each_row_once_whatever_resizes_an_epoch(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(41))
    for num_samples in 3, 25:
        resized = tokens.spec(tmp_path, max_seq_len=4, num_samples=num_samples, drop_last=False)
        for spec in resized, concat.spec([resized]), bucketed.spec(resized, lengths=[4] * 10, drop_last=False):
            assert len(list(Loader(spec, 2).sampler)) == num_samples
            assert sorted(numbers(batch["input_ids"][:, 0] for batch in evaluation_loader(spec, 3))) == [
                *range(0, 40, 4)
            ]


class Reshuffling(ByEpoch):
    """Starts again by itself, and counts its own passes."""

    def __iter__(self):
        yield from super().__iter__()
        self.at, self.epoch = 0, self.epoch + 1

    @property
    def set_epoch(self):
        raise AttributeError


class Skipping(Counter):
    """Starts every pass where the last state that it was given says."""

    start = 0

    def __iter__(self):
        self.at = self.start
        return super().__iter__()

    def load_state_dict(self, state):
        self.start = self.at = state["at"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [(Reshuffling(3), [0, 1, 2, 100, 101, 102, 200, 201]), (Skipping(3), [0, 1, 2] * 2 + [0, 1])],
)
def test_a_stream_that_starts_again_by_itself_is_left_to_and_still_resumes(source, expected):
    spec = mixture.spec([stream.spec(source)], weights=[1], shuffle=False)
    with Loader(spec, 2) as loader:
        batches = iter(loader)
        first = next(batches).tolist()
        assert loader.output_schema
        second, state = next(batches).tolist(), loader.state_dict()
        assert first + second + numbers(islice(batches, 2)) == expected
    loader.load_state_dict(state)
    assert numbers(islice(loader, 2)) == expected[4:]


def test_a_mixture_keeps_the_smallest_token_budget_or_says_why_not(tmp_path):
    tight, loose = (translation.spec(pairs_file(tmp_path), max_tokens=budget) for budget in (40, 400))
    both = mixture.spec([loose, tight], weights=[1, 1])
    assert 30 < max(side.numel() for batch in Loader(both, 16) for side in batch) <= 40
    unmeasured = tight._replace(dataset=list(tight.dataset))
    with pytest.raises(DataError, match="lengths of others are not known"):
        len(Loader(mixture.spec([tight, unmeasured], weights=[1, 1]), 16))
    with pytest.raises(DataError, match="a mixture with a stream cannot keep"):
        mixture.spec([tight, tight._replace(dataset=stream.spec([]).dataset)], weights=[1, 1])
    assert max(side.numel() for batch in Loader(bucketed.spec(both, max_tokens=40), 16) for side in batch) <= 40


@pytest.mark.parametrize("wrap", [lambda spec: spec, bucketed.spec, lambda spec: mixture.spec([spec], weights=[1])])
def test_a_token_budget_keeps_stages_in_their_order(wrap):
    lengths = [1 + row % 9 for row in range(200)]
    sources = [
        bucketed.spec([torch.full((length,), mark) for length in lengths], lengths=lengths, max_tokens=40, pad_values=0)
        for mark in (1, 2)
    ]
    spec = wrap(mixture.spec(sources, weights=[1, 0], stages=[{"start": 288, "weights": [0, 1]}]))
    batches = list(Loader(spec, 16))
    marks = [int(mark) for batch in batches for mark in batch[:, 0].sort().values]
    assert marks == [1] * 288 + [2] * 112
    assert max(batch.numel() for batch in batches) <= 40
