"""`finetuning`, and `tokens` with a tokenizer. benchmarks/suite_foundry.py holds them against LLM Foundry itself."""

import numpy as np
import pytest
from chatting import tiny_tokenizer, turns, write_chats, write_jsonl
from support import whole
from writers import write_mds, write_mds_tokens

from loaderspec import DataError, DataWarning
from loaderspec.datasets import finetuning, tokens

TOKENIZER = tiny_tokenizer(starts=True)


def texts(path, field="labels", **options):
    batch = whole(finetuning.spec(path, **{"tokenizer": TOKENIZER, "max_seq_len": 99, **options}))
    rows = batch[field] if field == "labels" else batch[field].masked_fill(batch["attention_mask"] == 0, -100)
    return [TOKENIZER.decode(row[row != -100]) for row in rows]


def test_the_target_options_choose_the_loss(tmp_path):
    path = write_chats(tmp_path / "a.jsonl", [turns("q", "one", "longer", "two")])
    second_prompt = "<|im_start|>user\nlonger<|im_end|>\n<|im_start|>assistant\n"
    assert texts(path) == ["two<|im_end|>\n</s>"]
    assert texts(path, target_responses="all") == ["one<|im_end|>\ntwo<|im_end|>\n</s>"]
    assert texts(path, target_responses="all", target_prompts="all") == texts(path, "input_ids")
    length = len(TOKENIZER.encode(second_prompt, add_special_tokens=False))
    assert texts(path, target_prompts=f"length>={length}") == [f"{second_prompt}two<|im_end|>\n</s>"]
    assert texts(path, "input_ids", labelled=False)[0].endswith(f"one<|im_end|>\n{second_prompt}")


def test_each_source_gives_one_start_token_and_an_end(tmp_path):
    rows = [{"prompt": "2+2=", "response": "4"}]
    tokenised = {"input_ids": TOKENIZER.encode("2+2="), "labels": TOKENIZER.encode("4")[1:]}
    for path in (
        write_jsonl(tmp_path / "a.jsonl", rows),
        write_mds(tmp_path / "text", {"prompt": "str", "response": "str"}, rows),
        write_mds(tmp_path / "turns", {"turns": "json"}, [{"turns": [tokenised]}]),
    ):
        assert (texts(path, "input_ids"), texts(path)) == (["<s>2+2=4</s>"], ["4</s>"])


def test_stored_labels_for_each_token_are_kept(tmp_path):
    ids = TOKENIZER.encode("2+2=4</s>")
    row = {"input_ids": [*ids, 1], "labels": [-100] * 5 + [*ids[5:], -100], "attention_mask": [1] * 7 + [0]}
    path = write_jsonl(tmp_path / "a.jsonl", [row])
    assert (texts(path, "input_ids"), texts(path)) == (["<s>2+2=4</s>"], ["4</s>"])
    assert texts(path, "input_ids", labelled=False) == ["<s>2+2="]


def test_evaluation_reads_a_folders_validation_file(tmp_path):
    for name in "train", "validation":
        write_jsonl(tmp_path / f"{name}.jsonl", [{"prompt": "Which?", "response": name}])
    assert texts(tmp_path) + texts(tmp_path, train=False) == ["train</s>", "validation</s>"]
    with pytest.raises(DataError, match="row 0, as preprocessing_fn gives it"):
        texts(tmp_path, preprocessing_fn=lambda row: {"prompt": 1, "response": "a"})


def test_an_encoder_decoders_cut_sides_end_in_eos(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "123456", "completion": "7890123"}])
    with pytest.warns(DataWarning, match="1 rows were truncated"):
        sides = [texts(path, field, max_seq_len=4, encoder_decoder=True) for field in ("input_ids", "labels")]
    assert sides == [["<s>12</s>"], ["789</s>"]]


def test_a_function_that_has_changed_for_one_late_row_is_run_again(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"n": n} for n in range(40)])
    for word in "yes", "no":
        answers = {39: word}
        found = texts(
            path, preprocessing_fn=lambda row, own=answers: {"prompt": "q", "response": own.get(row["n"], "a")}
        )
        assert found[-1] == f"{word}</s>"
    with pytest.raises(DataError, match="row 0: it has n, not messages.*preprocessing_fn"):
        texts(path)
    with pytest.raises(DataError, match="row 0: preprocessing_fn fails.*KeyError"):
        texts(path, preprocessing_fn="tatsu-lab/alpaca")


def test_mds_text_is_cut_and_padded_and_the_pad_token_carries_no_loss(tmp_path):
    tokenizer, rows = tiny_tokenizer(starts=True), ["é", "one two three four"]
    tokenizer.pad_token = "<|im_start|>"
    write_mds(tmp_path / "text", {"text": "str"}, [{"text": text} for text in rows])
    expected = tokenizer(rows, truncation=True, padding="max_length", max_length=6, return_tensors="np")
    write_mds_tokens(tmp_path / "ids", expected["input_ids"].astype(np.int32))
    for name in "text", "ids":
        batch = whole(tokens.spec(tmp_path / name, tokenizer=tokenizer, max_seq_len=6, truncate=True))
        assert batch["input_ids"].tolist() == expected["input_ids"].tolist()
        assert batch["labels"].tolist() == np.where(expected["attention_mask"], expected["input_ids"], -100).tolist()
