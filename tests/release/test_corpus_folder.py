"""A folder of shards, as version 2 of the corpus was first written."""

from pathlib import Path

from support import whole

from loaderspec.datasets import tokens


def test_it_gives_its_tokens_and_their_records():
    spec = tokens.spec(Path(__file__).parent / "data/corpus_folder", max_seq_len=5, document_mask=True)
    assert bytes(whole(spec)["input_ids"].ravel().tolist()) == b"one\0three\0A whole file\0"[:20]
    records = [spec.dataset.locate(row).partition(", from ")[2] for row in range(3)]
    assert records == ["a.jsonl, lines 1 to 3", "a.jsonl, line 3", "b.txt"]
