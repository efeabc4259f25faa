"""BERT's masking and T5's span corruption."""

import csv

import numpy as np
import pytest
import torch
from cases import WORDS, wordpiece_file, write_lines
from chatting import tiny_tokenizer
from scipy import stats

from loaderspec import DataError, Loader
from loaderspec.datasets import bert, t5


def whole(spec):
    [batch] = Loader(spec._replace(shuffle=False, drop_last=False), 10**6)
    return batch


def random_words(count, choices=WORDS):
    return np.random.default_rng(0).choice(choices, count).tolist()


def test_masking_matches_its_definition(tmp_path):
    words = random_words(98 * 1000)
    batch = whole(
        bert.spec(write_lines(tmp_path / "a.txt", words), vocab_file=wordpiece_file(tmp_path), max_seq_len=100)
    )
    chosen = batch["labels"] != -100
    assert chosen.sum(dim=1).tolist() == [15] * 1000
    original = torch.where(chosen, batch["labels"], batch["input_ids"])
    assert original[:, 1:-1].ravel().tolist() == [WORDS.index(word) + 5 for word in words]
    assert stats.chisquare(chosen[:, 1:-1].sum(dim=0)).pvalue > 1e-3
    shown, truth = batch["input_ids"][chosen], batch["labels"][chosen]
    other = shown[(shown != 4) & (shown != truth)]
    counts = [int((shown == 4).sum()), int((shown == truth).sum()), len(other)]
    # A random replacement is the original once in 43.
    assert stats.chisquare(counts, np.array([0.8, 0.1 * 44 / 43, 0.1 * 42 / 43]) * 15_000).pvalue > 1e-3
    assert set(other.tolist()) == {1, *range(5, 47)}


def test_whole_words_are_masked_together_within_the_cap(tmp_path):
    path = write_lines(tmp_path / "a.txt", random_words(9000, ["w1", "w2s", "w3ss"]))
    options = {"max_seq_len": 60, "mask_whole_word": True, "max_predictions_per_seq": 9}
    batch = whole(bert.spec(path, vocab_file=wordpiece_file(tmp_path), **options))
    chosen = batch["labels"] != -100
    continues = torch.where(chosen, batch["labels"], batch["input_ids"])[:, 2:] == 45
    assert torch.equal(chosen[:, 2:][continues], chosen[:, 1:-1][continues])
    assert set(chosen[:-1].sum(dim=1).tolist()) == {9}


def cerebras_folder(folder, *rows):
    with open(folder / "part.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    write_lines(folder / "meta.dat", [f"/moved/away/part.csv {len(rows) - 1}"])
    return folder


def test_premasked_csv_in_both_conventions(tmp_path):
    header = "input_ids attention_mask labels masked_lm_positions masked_lm_weights token_type_ids next_sentence_label"
    row = [
        "[np.int32(2), np.int32(4), np.int32(3), np.int32(0)]",
        [1, 1, 1, 0],
        [7, 0],
        [1, 0],
        [1.0, 0.0],
        [0, 0, 1, 0],
        1,
    ]
    folder = cerebras_folder(tmp_path, header.split(), row)
    assert {name: value[0].tolist() for name, value in whole(bert.spec(folder, features="cerebras")).items()} == {
        **{"input_ids": [2, 4, 3, 0], "attention_mask": [1, 1, 1, 0], "token_type_ids": [0, 0, 1, 0]},
        **{"labels": [7, 0], "masked_lm_positions": [1, 0], "masked_lm_mask": [1, 0], "next_sentence_label": 1},
    }
    assert whole(bert.spec(folder))["labels"].tolist() == [[-100, 7, -100]]
    write_lines(folder / "meta.dat", ["part.csv 2"])
    with pytest.raises(DataError, match="has 1 rows, but meta.dat says 2"):
        bert.spec(folder)


def test_dynamic_csv_is_parsed_and_never_run(tmp_path):
    header, vocabulary = ["tokens", "segment_ids", "is_random_next"], wordpiece_file(tmp_path)
    folder = cerebras_folder(tmp_path, header, [["[CLS]", "it's", "[SEP]", "[SEP]"], [0, 0, 0, 1], 1])
    batch = whole(
        bert.spec(folder, vocab_file=vocabulary, max_seq_len=6, max_predictions_per_seq=2, features="cerebras")
    )
    assert [batch[name].tolist() for name in ("labels", "masked_lm_positions", "next_sentence_label")] == [
        [[46, 0]],
        [[1, 0]],
        [[1]],
    ]
    assert batch["token_type_ids"].tolist() == [[0, 0, 0, 1, 0, 0]]
    cerebras_folder(tmp_path, header, ["[open('ran', 'w')]", [0], 0])
    with pytest.raises(DataError, match="line 2: tokens must be a list"):
        bert.spec(folder, vocab_file=vocabulary)


def test_a_long_row_of_tokens_keeps_its_end(tmp_path):
    folder = cerebras_folder(tmp_path, ["tokens"], [["[CLS]", *WORDS[:7], "[SEP]"]])
    batch = whole(bert.spec(folder, vocab_file=wordpiece_file(tmp_path), max_seq_len=5, disable_nsp=True))
    original = torch.where(batch["labels"] != -100, batch["labels"], batch["input_ids"])
    assert original.tolist() == [[2, 5, 6, 7, 3], [2, 8, 9, 10, 3], [2, 11, 3, 0, 0]]


def test_a_stored_mask_says_which_labels_count(tmp_path):
    header = ["input_ids", "attention_mask", "labels", "masked_lm_mask"]
    folder = cerebras_folder(tmp_path, header, [[2, 4, 3], [1, 1, 1], [2, 7, 3], [0, 1, 0]])
    assert whole(bert.spec(folder))["labels"].tolist() == [[-100, 7, -100]]


def rebuilt(inputs, targets, first_sentinel):
    spans = {}
    for token in targets:
        if token >= first_sentinel:
            span = spans[token] = []
        else:
            span.append(token)
    return [piece for token in inputs for piece in spans.get(token, [token])], list(spans.values())


@pytest.fixture
def pieces(tmp_path):
    return write_lines(tmp_path / "pieces.vocab", ["<pad>", "<unk>", "<s>", "</s>", *WORDS])


def test_t5_rebuilds_its_text_with_spans_of_the_defined_lengths(tmp_path, pieces):
    words = random_words(141 * 500)
    batch = whole(
        t5.spec(write_lines(tmp_path / "a.txt", words), vocab_file=pieces, max_seq_len=128, pack_sequences=True)
    )
    assert (batch["input_ids"].shape, batch["labels"].shape) == ((500, 128), (500, 29))
    rows = [rebuilt(a[:-1], b[:-1], 44) for a, b in zip(batch["input_ids"].tolist(), batch["labels"].tolist())]
    assert [token for text, _ in rows for token in text] == [WORDS.index(word) + 4 for word in words]
    assert (batch["labels"][:, 0] == 143).all()
    assert (batch["input_ids"][:, -2:] == torch.tensor([137, 3])).all()
    # Of 21 tokens cut uniformly into 7 runs, one run's length less 1 is beta-binomial.
    lengths = np.minimum([len(span) - 1 for _, spans in rows for span in spans], 7)
    shares = stats.betabinom(14, 1, 6).pmf(range(7))
    assert stats.chisquare(np.bincount(lengths), np.append(shares, 1 - shares.sum()) * 3500).pvalue > 1e-3


def test_t5_inputs_begin_with_the_tokenizers_start_token(tmp_path):
    tokenizer, text = tiny_tokenizer(starts=True), "0123456789" * 9
    tokenizer.pad_token = "<|im_end|>"
    batch = whole(t5.spec(write_lines(tmp_path / "a.txt", [text]), tokenizer=tokenizer, max_seq_len=20))
    assert (batch["input_ids"].shape[1], set(batch["input_ids"][:, 0].tolist())) == (20, {tokenizer.bos_token_id})
    rows = zip(batch["input_ids"], batch["attention_mask"], batch["labels"])
    sides = [(ids[mask == 1][1:-1].tolist(), labels[labels != -100][:-1].tolist()) for ids, mask, labels in rows]
    assert "".join(tokenizer.decode(rebuilt(*pair, len(tokenizer))[0]) for pair in sides) == text


def test_t5_keeps_every_short_document_in_cerebras_features(tmp_path, pieces):
    documents = [WORDS[:count] for count in range(1, 41)]
    path = write_lines(tmp_path / "a.txt", ["", *map(" ".join, documents)])
    batch = whole(t5.spec(path, vocab_file=pieces, max_seq_len=512, features="cerebras"))
    assert batch["labels"].shape == (40, 114)
    for row, document in enumerate(documents):
        count = int(batch["decoder_input_length"][row])
        inputs, labels = (
            batch["input_ids"][row][batch["attention_mask"][row] == 1],
            batch["labels"][row, :count].tolist(),
        )
        assert (batch["decoder_input_ids"][row, :count].tolist(), labels[-1]) == ([2, *labels[:-1]], 3)
        assert rebuilt(inputs.tolist(), labels[:-1], 44)[0] == list(range(4, 4 + len(document)))
