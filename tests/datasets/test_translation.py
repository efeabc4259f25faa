import json
import pickle
import random
from collections import Counter
from unicodedata import normalize

import numpy as np
import pytest
import sentencepiece
import torch
from cases import SENTENCES, pairs_file, write_lines
from support import no_warnings, on_ranks, whole

from loaderspec import DataError, DataWarning, Loader
from loaderspec.datasets import translation
from loaderspec.datasets._store import Store
from loaderspec.datasets.translation import BucketBatchSampler, Config, NMTDataset, collate_fn, create_dataloaders


@pytest.fixture(scope="module")
def ntrex(real_data):
    return [real_data / "ntrex" / f"newstest2019-{name}.txt" for name in ("src.eng", "ref.deu")]


def test_ids_follow_first_appearance_and_every_pair_arrives(ntrex):
    dataset = translation.spec(ntrex[0], tgt_path=ntrex[1]).dataset
    for side, path in enumerate(ntrex):
        lines = normalize("NFC", path.read_text(encoding="utf-8")).rstrip("\n").split("\n")
        frequent = [word for word, count in Counter(" ".join(lines).split()).items() if count >= 2]
        ids = {word: 4 + index for index, word in enumerate(frequent)}
        expected = [[2, *(ids.get(word, 1) for word in line.split()), 3] for line in lines]
        assert [dataset[index][side].tolist() for index in range(1997)] == expected


def test_bucketing_pads_little_balances_ranks_and_drops_nothing(ntrex):
    spec = translation.spec(ntrex[0], tgt_path=ntrex[1], drop_last=False)
    sides = [side for batch in Loader(spec, 16) for side in batch]
    assert sum(map(len, sides)) == 2 * 1997
    assert sum(int((side == 0).sum()) for side in sides) / sum(side.numel() for side in sides) < 0.1
    first, second = (
        sum(int((src != 0).sum()) for src, _ in Loader(spec, 64, rank=rank, world_size=2)) for rank in (0, 1)
    )
    assert abs(first - second) < 0.02 * first


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_token_budget_holds_with_the_same_steps_each_epoch(ntrex, shuffle):
    spec = translation.spec(ntrex[0], tgt_path=ntrex[1], max_tokens=500, shuffle=shuffle)
    loader = Loader(spec, 32)
    for _ in range(2):
        shapes = [(len(src), max(src.shape[1], tgt.shape[1])) for src, tgt in loader]
        assert (len(shapes), sum(rows for rows, _ in shapes)) == (len(loader), 1997)
        assert all(rows * width <= 500 and rows <= 32 for rows, width in shapes)
    Loader(spec, 16).load_state_dict(loader.state_dict())
    next(iter(loader))
    with pytest.raises(DataError, match="32 rows a batch"):
        Loader(spec, 16).load_state_dict(loader.state_dict())


def test_parallel_files_stay_aligned_or_fail(tmp_path):
    source = write_lines(tmp_path / "a.en", ["a\tb", "c\rd", "", "e\u2028f <pad>"])
    with pytest.warns(DataWarning, match="1 pairs with an empty side were skipped"):
        dataset = translation.spec(source, tgt_path=write_lines(tmp_path / "a.de", "1234"), min_freq=1).dataset
    assert [dataset.decode(dataset[index]) for index in range(3)] == ["a b → 1", "c d → 2", "e f → 4"]
    assert 0 not in dataset[2][0]
    with pytest.raises(DataError, match="a.en has 4 lines but .*b.de has 3"):
        translation.spec(source, tgt_path=write_lines(tmp_path / "b.de", "123"))


def test_truncation_keeps_eos_and_is_reported(tmp_path):
    with pytest.warns(DataWarning, match="23 pairs were truncated"):
        assert translation.spec(pairs_file(tmp_path), max_seq_len=4, min_freq=1).dataset[1][0].tolist() == [2, 5, 6, 3]


def test_sources_alone_keep_their_blank_lines_and_have_empty_targets(tmp_path):
    vocabularies = translation.spec(pairs_file(tmp_path), min_freq=1).dataset.learned
    path = write_lines(tmp_path / "a.en", ["w0 w1", ""] * 60)
    with no_warnings():
        sources, targets = whole(translation.spec(path, labelled=False, **vocabularies))
    assert (sources.tolist(), targets.tolist()) == ([[2, 4, 5, 3], [2, 3, 0, 0]] * 60, [[2, 3]] * 120)
    with pytest.raises(DataError, match="give the other as tgt_path"):
        translation.spec(path)


def test_a_long_pair_is_cut_only_if_that_is_asked_for(tmp_path):
    path = write_lines(tmp_path / "a.tsv", ["src\ttgt", "a " * 600 + "\tb b"])
    with pytest.raises(DataError, match="Set max_seq_len to 602 to keep them whole"):
        translation.spec(path)
    assert len(translation.spec(path, max_seq_len=602).dataset[0][0]) == 602


def test_a_word_is_the_same_in_either_unicode_form(tmp_path):
    composed, decomposed = "Việt", normalize("NFD", "Việt")
    forms = [decomposed, composed, "Viê\u0323t"]
    path = write_lines(tmp_path / "a.tsv", ["src\ttgt", *(f"{word}\t{word}" for word in forms)])

    def ids(dataset):
        return [int(source[1]) for source, _ in dataset]

    learned = translation.spec(path).dataset
    assert ids(learned) == ids(NMTDataset(path)) == [4, 4, 4]
    assert (len(learned.src_vocab), learned.src_vocab.encode(composed)) == (5, [2, 4, 3])
    built = translation.SimpleVocab()
    built.build_vocab(forms[1:])
    assert pickle.loads(pickle.dumps(built)).encode(decomposed) == [2, 4, 3]
    # A vocabulary that has both forms was trained with both.
    for words, expected in ([composed], [4, 4, 4]), ([composed, decomposed], [5, 4, 4]):
        (tmp_path / "old.json").write_text(json.dumps({"version": 1, "specials": {}, "words": words}))
        assert ids(translation.spec(path, src_vocab=tmp_path / "old.json").dataset) == expected


def test_vocabularies_are_learned_from_the_given_rows_alone(ntrex, monkeypatch):
    monkeypatch.setattr("loaderspec.datasets._text.pairs._ROWS_COUNTED_AT_ONCE", 100)
    dataset = translation.spec(ntrex[0], tgt_path=ntrex[1]).dataset
    for name, vocab in dataset.learn(np.arange(1997)).items():
        assert vocab.to_json() == dataset.learned[name].to_json()
    given = translation.spec(ntrex[0], tgt_path=ntrex[1], src_vocab=dataset.src_vocab, min_freq=3).dataset
    [(name, vocab)] = given.learn(np.arange(1, 1997, 2)).items()
    counts = Counter(normalize("NFC", " ".join(ntrex[1].read_text(encoding="utf-8").split("\n")[1::2])).split())
    words = [normalize("NFC", word) for word in vocab.to_json()["words"]]
    assert (name, words) == ("tgt_vocab", [word for word in counts if counts[word] >= 3])


def test_vocabularies_are_saved_and_a_version_1_file_loads(tmp_path):
    vocab = translation.spec(pairs_file(tmp_path)).dataset.src_vocab
    vocab.save(tmp_path / "saved.json")
    assert translation.load_vocab(tmp_path / "saved.json").token2idx == vocab.token2idx
    (tmp_path / "old.json").write_text(json.dumps({"version": 1, "specials": {}, "words": ["w2", "w1"]}))
    assert translation.spec(tmp_path / "pairs.tsv", src_vocab=tmp_path / "old.json").dataset[0][0].tolist() == [
        2,
        1,
        5,
        4,
        3,
    ]


def test_sentencepiece_gives_the_models_own_ids(tmp_path):
    def model(name, **ids):
        options = {"model_prefix": str(tmp_path / name), "vocab_size": 18, "minloglevel": 2, "model_type": "bpe"}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(SENTENCES), **options, **ids)
        return tmp_path / f"{name}.model"

    path = model("good", pad_id=0, unk_id=1, bos_id=2, eos_id=3)
    train, _, source, target = create_dataloaders(pairs_file(tmp_path), use_sentencepiece=True, sp_model_path=path)
    assert source is target
    assert train.dataset[4][0].tolist() == [2, *sentencepiece.SentencePieceProcessor(str(path)).encode(SENTENCES[4]), 3]
    source.save(tmp_path / "saved.json")
    assert translation.load_vocab(tmp_path / "saved.json").decode(train.dataset[4][0]) == SENTENCES[4]
    with pytest.raises(DataError, match="pad_id=0"):
        translation.spec(tmp_path / "pairs.tsv", src_vocab=model("default"))


def test_ranks_that_race_tokenise_once(tmp_path, monkeypatch):
    path, build = write_lines(tmp_path / "race.tsv", ["src\ttgt", "racing\tranks"]), Store._build
    calls = []
    monkeypatch.setattr(Store, "_build", lambda *arguments: calls.append(1) or build(*arguments))
    assert sorted(on_ranks(3, lambda: (len(translation.spec(path).dataset), len(calls)))) == [(1, 0), (1, 0), (1, 1)]


def test_torchlingos_interface(tmp_path):
    path = pairs_file(tmp_path)
    held_out = NMTDataset(write_lines(tmp_path / "val.csv", ["src,tgt", "w1 new,w2"]))
    train, val, source, target = create_dataloaders(
        path, held_out, num_workers=0, config=Config(batch_size=5, min_freq=1, d_model=8)
    )
    assert [len(src) for src, _ in train] == [5, 5, 5, 5, 3]
    assert held_out.src_vocab is source
    assert [side.tolist() for side in next(iter(val))] == [[[2, 5, 1, 3]], [[2, target.token2idx["w2"], 3]]]
    assert [side.tolist() for side in collate_fn([(torch.tensor([2]),) * 2, (torch.tensor([2, 3]),) * 2], 9)] == [
        [[2, 9], [2, 3]]
    ] * 2
    with pytest.raises(ValueError, match="0 batches.*23 examples, batch_size=20"):
        create_dataloaders(path, batch_size=20, use_bucketing=True)
    with pytest.raises(AssertionError):
        create_dataloaders(path, use_sentencepiece=True)
    with pytest.raises(ValueError, match="unsupported"):
        NMTDataset(tmp_path / "a.txt")
    with pytest.raises(DataError, match="no column 'pieces'"):
        NMTDataset(path, src_tok_col="pieces")


def test_torchlingos_buckets_are_inclusive_and_follow_pythons_generator(tmp_path):
    dataset = NMTDataset(pairs_file(tmp_path))
    lengths = [len(sentence.split()) + 2 for sentence in SENTENCES]
    sampler = BucketBatchSampler(dataset, 2, [12, 7])
    assert sampler.buckets == [[i for i, n in enumerate(lengths) if a < n <= b] for a, b in ((0, 7), (7, 12), (12, 99))]
    random.seed(0)
    batches = list(sampler)
    random.seed(0)
    assert batches == list(sampler) != list(sampler)
    assert len(batches) == len(sampler) == sum(len(bucket) // 2 for bucket in sampler.buckets)
    assert BucketBatchSampler(dataset, 2).bucket_boundaries == [sorted(lengths)[at] for at in (4, 8, 13, 17, 20)]


def test_special_ids_may_be_any_four(tmp_path):
    path, config = pairs_file(tmp_path), translation.Config(pad_idx=50, eos_idx=5, min_freq=1)
    loader, _, vocab, _ = translation.create_dataloaders(path, batch_size=23, num_workers=0, config=config)
    [(sources, _)] = loader
    assert sorted(vocab.decode(sources)) == sorted(SENTENCES)
    assert (vocab.encode("w0 w1"), int(sources.max()), len(vocab)) == ([2, 4, 6, 5], 50, 51)
    vocab.save(tmp_path / "vocab.json")
    assert translation.load_vocab(tmp_path / "vocab.json").token2idx == vocab.token2idx
    with pytest.raises(DataError, match="ids of their own"):
        translation.SimpleVocab(pad_idx=1)


def test_a_model_prefix_names_the_model_files():
    config = translation.Config(sentencepiece_model_prefix="both", sentencepiece_tgt_model_prefix="german")
    names = [config.sentencepiece_model, config.sentencepiece_src_model, config.sentencepiece_tgt_vocab]
    assert names == ["both.model", "both.model", "german.vocab"]
    with pytest.raises(DataError, match="both.model: no such SentencePiece model"):
        translation.create_dataloaders("a.tsv", use_sentencepiece=True, config=config)


@pytest.mark.parametrize(
    "options",
    [{"sp_model_path": "a.model"}, {"bucket_boundaries": [5]}, {"config": translation.Config(use_bucketing=True)}],
)
def test_torchlingos_options_that_need_another_are_refused(tmp_path, options):
    with pytest.raises(DataError, match="does nothing unless create_dataloaders is given use_"):
        translation.create_dataloaders(pairs_file(tmp_path), **options)
