import numpy as np
import pytest
import torch
from cases import pairs_file
from support import global_batches, spec_of, write_h5

from loaderspec import DataError, Loader
from loaderspec.datasets import mixture, stream, synthetic, tokens, translation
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


def test_mixtures_nest_and_take_users_and_built_in_sources():
    inner = mixture.spec(numbered(9, 9), weights=[1, 1])
    rows = drawn(mixture.spec([inner, spec_of(range(2000, 2022))], weights=[1, 1]))
    assert np.bincount(rows // 1000).tolist() == [10, 10, 20]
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
